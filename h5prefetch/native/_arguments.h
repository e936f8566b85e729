/* What the functions that Python calls share. */
#pragma once
#define _FILE_OFFSET_BITS 64
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "_place.h"

static inline int64_t count_of(const Py_buffer *array) { return array->len / 8; }
static inline Bytes bytes_of(const Py_buffer *buffer) { return (Bytes){buffer->buf, buffer->len}; }
static inline Numbers numbers_of(const Py_buffer *array) {
    return (Numbers){array->buf, count_of(array)};
}

static inline bool inside(const Py_buffer *buffer, int64_t start, int64_t length) {
    return start >= 0 && length >= 0 && length <= buffer->len && start <= buffer->len - length;
}

static inline void release(Py_buffer *buffers, Py_ssize_t count) {
    while (count--) PyBuffer_Release(&buffers[count]);
}

/* For a function that has `done` its work, or else has refused it. */
static inline PyObject *outcome(bool done, const char *refusal) {
    if (done) Py_RETURN_NONE;
    return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "%s", refusal);
}

PyObject *kernel_locate_blocks(PyObject *self, PyObject *args);
PyObject *kernel_read_blocks(PyObject *self, PyObject *args);
PyObject *kernel_write_blocks(PyObject *self, PyObject *args);
PyObject *kernel_write_slab(PyObject *self, PyObject *args);
PyObject *kernel_arrange(PyObject *self, PyObject *args);
PyObject *kernel_claim(PyObject *self, PyObject *args);
PyObject *kernel_decode(PyObject *self, PyObject *args);
PyObject *kernel_pack(PyObject *self, PyObject *args);
PyObject *kernel_set_decoders(PyObject *self, PyObject *args);
