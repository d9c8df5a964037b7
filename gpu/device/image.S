/* Defines `const struct gpu_image IMAGE` over the file FATBIN, which may be empty. */
    .section .rodata
    .balign 16
.Lstart:
    .incbin FATBIN
.Lend:

    .section .data.rel.ro, "aw"
    .balign 8
    .globl IMAGE
    .hidden IMAGE
    .type IMAGE, %object
    .size IMAGE, 16
IMAGE:
    .quad .Lstart
    .quad .Lend - .Lstart

    .section .note.GNU-stack, "", %progbits
