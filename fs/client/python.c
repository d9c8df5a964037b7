/*
 * What the Python package cannot do through ctypes: the buffer protocol, which must be able to
 * refuse, and DLPack's destructors, which run where no Python code may. Not for other callers.
 *
 * It uses only CPython's stable ABI, found at run time, so it needs neither headers nor libpython.
 */
#include "fs/client/error.h"
#include "fs/client/retry.h"
#include "fs/client/view.h"

#include <dlfcn.h>
#include <stdlib.h>

struct py_buffer {
    void *bytes, *owner;
    ssize_t length, item_size;
    int read_only, dimensions;
    char *format;
    ssize_t *shape, *strides, *suboffsets;
    void *internal;
};

static struct {
    void *(*get_attribute)(void *object, const char *name);
    void *(*to_pointer)(void *number);
    void (*drop)(void *object);
    int (*fill_buffer)(struct py_buffer *, void *owner, void *bytes, ssize_t length, int read_only,
                       int flags);
    void (*raise)(void *type, const char *message);
    void *(*new_capsule)(void *pointer, const char *name, void (*destroy)(void *capsule));
    int (*capsule_is)(void *capsule, const char *name);
    void *(*capsule_pointer)(void *capsule, const char *name);
    void **value_error, **buffer_error, **memory_error;
} python;

SPILLFS_API int spillfs_python_bind(void)
{
    const struct {
        void **place;
        const char *name;
    } symbols[] = {
        {(void **)&python.get_attribute, "PyObject_GetAttrString"},
        {(void **)&python.to_pointer, "PyLong_AsVoidPtr"},
        {(void **)&python.drop, "Py_DecRef"},
        {(void **)&python.fill_buffer, "PyBuffer_FillInfo"},
        {(void **)&python.raise, "PyErr_SetString"},
        {(void **)&python.new_capsule, "PyCapsule_New"},
        {(void **)&python.capsule_is, "PyCapsule_IsValid"},
        {(void **)&python.capsule_pointer, "PyCapsule_GetPointer"},
        {(void **)&python.value_error, "PyExc_ValueError"},
        {(void **)&python.buffer_error, "PyExc_BufferError"},
        {(void **)&python.memory_error, "PyExc_MemoryError"},
    };
    for (size_t i = 0; i < sizeof symbols / sizeof *symbols; i++)
        if (!(*symbols[i].place = dlsym(RTLD_DEFAULT, symbols[i].name)))
            return client_fail(-ENOSYS, "this Python has no %s; views need CPython",
                               symbols[i].name);
    return 0;
}

/* Python runs the loop itself, since ctypes swallows a KeyboardInterrupt in a callback. */
SPILLFS_API int spillfs_python_retry(struct retry_loop *loop, int result)
{
    return retry_advance(loop, result);
}

SPILLFS_API int spillfs_python_is_live(struct spillfs_view *view)
{
    library_lock();
    bool live = !view->ended && !session_is_inherited(view->session);
    library_unlock();
    return live;
}

static bool borrow(struct spillfs_view *view, bool expose)
{
    if (view && !session_is_inherited(view->session) && view_try_lend(view, expose))
        return true;
    python.raise(*python.value_error, "the view has been released");
    return false;
}

/* The Python object keeps its handle after a release, until it is collected. */
SPILLFS_API int spillfs_python_end(struct spillfs_view *const *views, size_t count, void *stream)
{
    return views_end(views, count, stream, SETTLE_DEVICE);
}

/* For consumers that keep the Python object, and never say when they are done with the memory. */
SPILLFS_API void *spillfs_python_expose(struct spillfs_view *view)
{
    if (!borrow(view, true))
        return NULL;
    spillfs_view_return(view);
    return view->data;
}

SPILLFS_API int spillfs_python_get_buffer(void *owner, struct py_buffer *buffer, int flags)
{
    static char nothing;
    buffer->owner = NULL;
    void *handle = python.get_attribute(owner, "_handle");
    if (!handle)
        return -1;
    struct spillfs_view *view = python.to_pointer(handle);
    python.drop(handle);
    if (view && view->tier != SPILLFS_HOST) {
        python.raise(*python.buffer_error, "the view is in device memory; use DLPack");
        return -1;
    }
    /* Exposed, since numpy.ndarray(buffer=…) gives the buffer back at once and goes on using it. */
    if (!borrow(view, true))
        return -1;
    if (python.fill_buffer(buffer, owner, view->data ?: &nothing, (ssize_t)view->size,
                           !view->writable, flags)) {
        spillfs_view_return(view);
        return -1;
    }
    buffer->internal = view;
    return 0;
}

SPILLFS_API void spillfs_python_release_buffer(void *owner, struct py_buffer *buffer)
{
    (void)owner;
    spillfs_view_return(buffer->internal);
}

/* DLPack's layouts, before and since its version 1.0. */

enum {
    DL_CPU = 1,
    DL_CUDA = 2,
    DL_UNSIGNED = 1,
    DL_READ_ONLY = 1
};

struct dl_tensor {
    void *data;
    int32_t device_type, device_id, dimensions;
    uint8_t type, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
};

struct dl_legacy {
    struct dl_tensor tensor;
    void *context;
    void (*destroy)(struct dl_legacy *self);
};

struct dl_versioned {
    uint32_t major, minor;
    void *context;
    void (*destroy)(struct dl_versioned *self);
    uint64_t flags;
    struct dl_tensor tensor;
};

struct dl_export {
    union {
        struct dl_legacy legacy;
        struct dl_versioned versioned;
    };
    struct spillfs_view *view;
    int64_t shape, stride;
};

static const char *const capsule_names[] = {"dltensor", "dltensor_versioned"};

static void end_export(struct dl_export *export)
{
    spillfs_view_return(export->view);
    free(export);
}

static void destroy_legacy(struct dl_legacy *self)
{
    end_export(self->context);
}

static void destroy_versioned(struct dl_versioned *self)
{
    end_export(self->context);
}

/* A consumer renames the capsule, and then owns the tensor. */
static void destroy_capsule(void *capsule)
{
    for (size_t i = 0; i < 2; i++)
        if (python.capsule_is(capsule, capsule_names[i]))
            end_export(python.capsule_pointer(capsule, capsule_names[i]));
}

SPILLFS_API int spillfs_python_device(const struct spillfs_view *view)
{
    return view->gpu ? gpu_describe(view->gpu)->ordinal : 0;
}

SPILLFS_API void *spillfs_python_dlpack(struct spillfs_view *view, int versioned)
{
    if (!borrow(view, false))
        return NULL;
    struct dl_export *export = malloc(sizeof *export);
    if (!export) {
        spillfs_view_return(view);
        python.raise(*python.memory_error, "cannot export the view");
        return NULL;
    }
    *export = (struct dl_export){.view = view, .shape = (int64_t)view->size, .stride = 1};
    struct dl_tensor tensor = {.data = view->data,
                               .device_type = view->tier == SPILLFS_HOST ? DL_CPU : DL_CUDA,
                               .device_id = spillfs_python_device(view),
                               .dimensions = 1,
                               .type = DL_UNSIGNED,
                               .bits = 8,
                               .lanes = 1,
                               .shape = &export->shape,
                               .strides = &export->stride};
    if (versioned)
        export->versioned = (struct dl_versioned){
            1, 0, export, destroy_versioned, view->writable ? 0 : DL_READ_ONLY, tensor};
    else
        export->legacy = (struct dl_legacy){tensor, export, destroy_legacy};
    void *capsule = python.new_capsule(export, capsule_names[versioned != 0], destroy_capsule);
    if (!capsule)
        end_export(export);
    return capsule;
}
