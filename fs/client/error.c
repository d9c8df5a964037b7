#include "fs/client/error.h"

#include <spillfs.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum {
    MESSAGE_BYTES = 1024
};

static _Thread_local char message[MESSAGE_BYTES];

static void set_message(const char *cause, const char *format, va_list arguments)
{
    char text[MESSAGE_BYTES - 128]; /* a long path must not crowd out the cause */
    vsnprintf(text, sizeof text, format, arguments);
    /* File names may hold newlines and terminal escapes; the message is one line of text. */
    for (char *c = text; *c; c++)
        if ((unsigned char)*c < ' ' || *c == '\x7f')
            *c = '?';
    snprintf(message, sizeof message, "%s%s%.100s", text, cause ? ": " : "", cause ? cause : "");
}

int(client_fail)(int err, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    set_message(NULL, format, arguments);
    va_end(arguments);
    return err;
}

int(client_fail_errno)(int err, const char *format, ...)
{
    char cause[100];
    va_list arguments;
    va_start(arguments, format);
    set_message(strerror_r(-err, cause, sizeof cause), format, arguments);
    va_end(arguments);
    return err;
}

const char *spillfs_error(void)
{
    return message;
}

const char *spillfs_version(void)
{
    return SPILLFS_VERSION;
}
