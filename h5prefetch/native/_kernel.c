/* Loops that Python and NumPy cannot run without taking the GIL for every file or row.
 *
 * h5prefetch works without this module, and each function has an equal in Python that the tests
 * compare it with. Index arguments are C-contiguous int64 arrays. Every access is checked against
 * its buffer.
 */
#define _FILE_OFFSET_BITS 64
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include "_bits.h"
#include "_checksum.h"
#include "_heaps.h"
#include "_inflate.h"
#include "_read.h"

#define MAX_RANK 64
#define INLINE static inline __attribute__((always_inline))

static int64_t count_of(const Py_buffer *array) { return array->len / 8; }

static bool inside(const Py_buffer *buffer, int64_t start, int64_t length) {
    return start >= 0 && length >= 0 && length <= buffer->len && start <= buffer->len - length;
}

static bool each_inside(const Py_buffer *buffer, const Py_buffer *starts, const Py_buffer *sizes) {
    if (starts->len != sizes->len) return false;
    for (int64_t i = 0; i < count_of(starts); i++)
        if (!inside(buffer, ((const int64_t *)starts->buf)[i], ((const int64_t *)sizes->buf)[i]))
            return false;
    return true;
}

static void release(Py_buffer *buffers, Py_ssize_t count) {
    while (count--) PyBuffer_Release(&buffers[count]);
}

/* ---- open ---- */

static int open_one(const char *path) {
    /* Without O_NONBLOCK, a FIFO put in the file's place would hold this thread for ever. */
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    struct stat now;
    if (fd < 0) return -1;
    if (!fstat(fd, &now) && S_ISREG(now.st_mode) && !fcntl(fd, F_SETFL, 0)) return fd;
    close(fd);
    return -1;
}

static PyObject *kernel_open(PyObject *self, PyObject *args) {
    Py_buffer b[2];
    if (!PyArg_ParseTuple(args, "y*w*", b, b + 1)) return NULL;
    const char *path = b[0].buf, *end = path + b[0].len;
    int64_t *fds = b[1].buf;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t i = 0; i < count_of(&b[1]); i++) {
        const char *stop = memchr(path, 0, end - path);
        fds[i] = stop ? open_one(path) : -1;
        path = stop ? stop + 1 : end;
    }
    Py_END_ALLOW_THREADS
    release(b, 2);
    Py_RETURN_NONE;
}

/* ---- read ---- */

/* A size of -1 asks for no check. */
static bool is_unchanged(const File *file) {
    struct stat now;
    if (file->size == -1) return true;
    return !fstat(file->fd, &now) && now.st_nlink && now.st_size == file->size &&
           now.st_ctim.tv_sec * (int64_t)1000000000 + now.st_ctim.tv_nsec == file->ctime_ns;
}

static bool read_all(const Py_buffer *b) {
    const File *files = b[0].buf, *end = files + b[0].len / sizeof(File);
    Runs runs = {files, b[1].buf, b[2].buf, b[3].buf, count_of(&b[1]), b[4].buf};
    int64_t left = runs.count;
    for (const File *file = files; file < end; left -= file++->reads)
        if (file->reads < 0 || file->reads > left) return false;
    if (left || b[2].len != b[1].len || !each_inside(&b[4], &b[3], &b[2]) || !read_runs(&runs))
        return false;
    for (const File *file = files; file < end; file++)
        if (!is_unchanged(file)) return false;
    return true;
}

static PyObject *kernel_read(PyObject *self, PyObject *args) {
    Py_buffer b[5];
    bool done;
    if (!PyArg_ParseTuple(args, "y*y*y*y*w*", b, b + 1, b + 2, b + 3, b + 4)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    done = read_all(b);
    Py_END_ALLOW_THREADS
    release(b, 5);
    return PyBool_FromLong(done);
}

static PyObject *kernel_set_depth(PyObject *self, PyObject *args) {
    int depth;
    if (!PyArg_ParseTuple(args, "i", &depth)) return NULL;
    set_read_depth(depth);
    Py_RETURN_NONE;
}

/* ---- write ---- */

#define RUNS_AT_ONCE 256

static int write_fully(int fd, struct iovec *runs, int count, int64_t offset) {
    while (count) {
        ssize_t done = pwritev(fd, runs, count, offset);
        if (done < 0 && errno == EINTR) continue;
        if (done < 0) return errno;
        if (!done && runs->iov_len) return EIO;
        offset += done;
        for (; count && (size_t)done >= runs->iov_len; count--) done -= runs++->iov_len;
        if (count) runs->iov_base = (char *)runs->iov_base + done, runs->iov_len -= done;
    }
    return 0;
}

static int write_all(int fd, const Py_buffer *b) {
    const int64_t *offsets = b[0].buf, *sizes = b[1].buf, *places = b[2].buf;
    if (b[1].len != b[0].len || b[2].len != b[0].len) return EINVAL;
    for (int64_t i = 0, end = count_of(b); i < end;) {
        struct iovec runs[RUNS_AT_ONCE];
        int64_t offset = offsets[i], size = 0;
        int count = 0;
        /* Runs that follow each other in the file are one call. */
        do {
            if (!inside(&b[3], places[i], sizes[i])) return EINVAL;
            runs[count++] = (struct iovec){(char *)b[3].buf + places[i], sizes[i]};
            size += sizes[i++];
        } while (i < end && count < RUNS_AT_ONCE && offsets[i] >= size &&
                 offsets[i] - size == offset);
        int error = write_fully(fd, runs, count, offset);
        if (error) return error;
    }
    return 0;
}

static PyObject *kernel_write(PyObject *self, PyObject *args) {
    Py_buffer b[4];
    int fd, error;
    if (!PyArg_ParseTuple(args, "iy*y*y*y*", &fd, b, b + 1, b + 2, b + 3)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    error = write_all(fd, b);
    Py_END_ALLOW_THREADS
    release(b, 4);
    if (!error) Py_RETURN_NONE;
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

/* ---- scatter ---- */

typedef struct { int64_t from, to, count, from_step, to_step; } Axis;

/* One row's share of one chunk: elements of `size` bytes along `rank` axes, the last outermost. */
typedef struct {
    int64_t from, to, from_reach, to_reach, size;
    int rank;
    Axis axes[MAX_RANK];
} Piece;

/* Adds `count` steps to `sum`. False if that overflows. */
static bool add(int64_t *sum, int64_t count, int64_t step) {
    return !__builtin_mul_overflow(count, step, &step) && !__builtin_add_overflow(*sum, step, sum);
}

static bool describe(Piece *piece, int64_t column, const int64_t *lengths, int rank,
                     const Axis *end, int64_t size) {
    piece->from = piece->to = piece->rank = 0;
    piece->from_reach = piece->to_reach = piece->size = size;
    while (rank--) {
        end -= lengths[rank];
        Axis axis = end[column % lengths[rank]];
        column /= lengths[rank];
        if (!add(&piece->from, 1, axis.from) || !add(&piece->to, 1, axis.to) ||
            !add(&piece->from_reach, axis.count - 1, axis.from_step) ||
            !add(&piece->to_reach, axis.count - 1, axis.to_step))
            return false;
        if (!piece->rank && axis.from_step == piece->size && axis.to_step == piece->size)
            piece->size *= axis.count;
        else if (axis.count > 1)
            piece->axes[piece->rank++] = axis;
    }
    return true;
}

/* Calls `loop` with its size as a constant where it is a common one, so that memcpy is inlined. */
#define BY_SIZE(size, loop, ...)                 \
    switch (size) {                              \
    case 1: loop(1, __VA_ARGS__); break;         \
    case 2: loop(2, __VA_ARGS__); break;         \
    case 4: loop(4, __VA_ARGS__); break;         \
    case 8: loop(8, __VA_ARGS__); break;         \
    case 16: loop(16, __VA_ARGS__); break;       \
    default: loop(size, __VA_ARGS__);            \
    }

/* Destinations are all over the window, so those of a later row are fetched `ahead` of time. */
INLINE void copy_plane(int64_t size, char *to, const char *from, Axis outer, Axis inner,
                       int64_t ahead) {
    for (int64_t j = 0; j < outer.count; j++, to += outer.to_step, from += outer.from_step) {
        __builtin_prefetch(to + ahead, 1);
        __builtin_prefetch(to + ahead + (inner.count - 1) * inner.to_step, 1);
        for (int64_t i = 0; i < inner.count; i++)
            memcpy(to + i * inner.to_step, from + i * inner.from_step, size);
    }
}

static void copy_piece(const Piece *piece, int rank, char *to, const char *from, int64_t ahead) {
    if (rank <= 2) {
        Axis outer = rank == 2 ? piece->axes[1] : (Axis){.count = 1};
        BY_SIZE(piece->size, copy_plane, to, from, outer, piece->axes[0], ahead)
        return;
    }
    Axis axis = piece->axes[rank - 1];
    for (int64_t i = 0; i < axis.count; i++)
        copy_piece(piece, rank - 1, to + i * axis.to_step, from + i * axis.from_step, ahead);
}

INLINE void copy_runs(int64_t size, char *to, const char *from, const int64_t *places,
                      const int64_t *starts, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        if (i + 16 < count) {
            __builtin_prefetch(to + places[i + 16], 1);
            __builtin_prefetch(from + starts[i + 16]);
        }
        memcpy(to + places[i], from + starts[i], size);
    }
}

static bool all_inside(const Py_buffer *buffer, const Py_buffer *offsets, int64_t first,
                       int64_t reach) {
    if (!inside(buffer, first, reach)) return false;
    const uint64_t *values = offsets->buf, most = buffer->len - first - reach;
    bool outside = false;
    for (int64_t i = 0, count = count_of(offsets); i < count; i++) outside |= values[i] > most;
    return !outside;
}

static bool is_sound(const Py_buffer *lengths, const Py_buffer *table) {
    int64_t left = table->len / sizeof(Axis);
    for (const Axis *axis = table->buf; axis < (const Axis *)table->buf + left; axis++)
        if (axis->count < 1 || axis->from_step < 0 || axis->to_step < 0) return false;
    for (int64_t i = 0; i < count_of(lengths); i++) {
        int64_t length = ((const int64_t *)lengths->buf)[i];
        if (length < 1 || (left -= length) < 0) return false;
    }
    return !left && count_of(lengths) <= MAX_RANK;
}

static bool scatter_all(const Py_buffer *b, int64_t size, int64_t first, int64_t columns,
                        int64_t chunk_bytes) {
    const int64_t *starts = b[1].buf, *places = b[3].buf;
    int64_t count = count_of(&b[1]);
    const Axis *end = (const Axis *)b[5].buf + b[5].len / sizeof(Axis);
    if (b[3].len != b[1].len || size < 1 || first < 0 || !is_sound(&b[4], &b[5])) return false;
    for (int64_t column = 0; column < columns; column++) {
        Piece piece;
        if (column > INT64_MAX - first ||
            !describe(&piece, first + column, b[4].buf, count_of(&b[4]), end, size) ||
            !add(&piece.from, column, chunk_bytes) ||
            !all_inside(&b[0], &b[1], piece.from, piece.from_reach) ||
            !all_inside(&b[2], &b[3], piece.to, piece.to_reach))
            return false;
        const char *from = (const char *)b[0].buf + piece.from;
        char *to = (char *)b[2].buf + piece.to;
        if (!piece.rank) {
            BY_SIZE(piece.size, copy_runs, to, from, places, starts, count)
            continue;
        }
        for (int64_t i = 0; i < count; i++) {
            int64_t ahead = i + 2 < count ? places[i + 2] - places[i] : 0;
            copy_piece(&piece, piece.rank, to + places[i], from + starts[i], ahead);
        }
    }
    return true;
}

static PyObject *kernel_scatter(PyObject *self, PyObject *args) {
    Py_buffer b[6];
    long long size, first, columns, chunk_bytes;
    bool done;
    if (!PyArg_ParseTuple(args, "y*y*w*y*y*y*LLLL", b, b + 1, b + 2, b + 3, b + 4, b + 5, &size,
                          &first, &columns, &chunk_bytes))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    done = scatter_all(b, size, first, columns, chunk_bytes);
    Py_END_ALLOW_THREADS
    release(b, 6);
    if (done) Py_RETURN_NONE;
    return PyErr_Format(PyExc_ValueError, "a copy would leave its buffer");
}

/* ---- copy ---- */

static PyObject *kernel_copy(PyObject *self, PyObject *args) {
    Py_buffer b[5];
    bool sound;
    if (!PyArg_ParseTuple(args, "y*y*w*y*y*", b, b + 1, b + 2, b + 3, b + 4)) return NULL;
    const int64_t *starts = b[1].buf, *places = b[3].buf, *sizes = b[4].buf;
    Py_BEGIN_ALLOW_THREADS
    sound = each_inside(&b[0], &b[1], &b[4]) && each_inside(&b[2], &b[3], &b[4]);
    for (int64_t i = 0; sound && i < count_of(&b[4]); i++)
        memmove((char *)b[2].buf + places[i], (char *)b[0].buf + starts[i], sizes[i]);
    Py_END_ALLOW_THREADS
    release(b, 5);
    if (sound) Py_RETURN_NONE;
    return PyErr_Format(PyExc_ValueError, "a copy would leave its buffer");
}

/* ---- checksums ---- */

static PyObject *kernel_checksums(PyObject *self, PyObject *args) {
    Py_buffer b[4];
    bool sound;
    if (!PyArg_ParseTuple(args, "y*y*y*w*", b, b + 1, b + 2, b + 3)) return NULL;
    const int64_t *places = b[1].buf, *sizes = b[2].buf;
    uint64_t *sums = b[3].buf;
    Py_BEGIN_ALLOW_THREADS
    sound = b[3].len == b[1].len && each_inside(&b[0], &b[1], &b[2]);
    for (int64_t i = 0; sound && i < count_of(&b[1]); i++)
        sums[i] = checksum((char *)b[0].buf + places[i], sizes[i], sums[i]);
    Py_END_ALLOW_THREADS
    release(b, 4);
    if (sound) Py_RETURN_NONE;
    return PyErr_Format(PyExc_ValueError, "a checksum would leave its buffer");
}

/* ---- list_runs ---- */

/* Unsigned, so that sums may wrap: whoever uses the runs checks them. */
typedef struct { uint64_t count, start_step, place_step; } Repeat;
typedef struct { uint64_t start, place, size; Repeat axes[]; } Box;

/* Lists a box's runs after the first `skip`, into `out` from `at`. Gives where they end. */
static int64_t list_box(const Box *box, int rank, uint64_t skip, uint64_t *out, int64_t at,
                        int64_t room) {
    uint64_t index[MAX_RANK], start = box->start, place = box->place;
    for (int axis = rank; axis--;) {
        const Repeat *each = &box->axes[axis];
        if (!each->count) return at;
        index[axis] = skip % each->count, skip /= each->count;
        start += index[axis] * each->start_step, place += index[axis] * each->place_step;
    }
    while (at < room) {
        out[at] = start, out[room + at] = box->size, out[2 * room + at] = place;
        at++;
        for (int axis = rank;;) {
            if (!axis--) return at;
            const Repeat *each = &box->axes[axis];
            start += each->start_step, place += each->place_step;
            if (++index[axis] < each->count) break;
            start -= each->count * each->start_step, place -= each->count * each->place_step;
            index[axis] = 0;
        }
    }
    return at;
}

static PyObject *kernel_list_runs(PyObject *self, PyObject *args) {
    Py_buffer b[2];
    int rank;
    long long skip;
    if (!PyArg_ParseTuple(args, "y*iLw*", b, &rank, &skip, b + 1)) return NULL;
    int64_t at = 0, room = count_of(&b[1]) / 3;
    bool sound = 0 <= rank && rank <= MAX_RANK && skip >= 0;
    int64_t step = sizeof(Box) + (sound ? rank : 0) * sizeof(Repeat);
    Py_BEGIN_ALLOW_THREADS
    for (int64_t i = 0; sound && at < room && i + step <= b[0].len; i += step, skip = 0)
        at = list_box((const Box *)((char *)b[0].buf + i), rank, skip, b[1].buf, at, room);
    Py_END_ALLOW_THREADS
    release(b, 2);
    if (sound && at == room) Py_RETURN_NONE;
    return PyErr_Format(PyExc_ValueError, "the boxes do not have that many runs");
}

/* ---- unshuffle ---- */

INLINE void interleave(int64_t size, char *restrict to, const char *restrict from, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        for (int64_t byte = 0; byte < size; byte++) to[i * size + byte] = from[byte * count + i];
}

static PyObject *kernel_unshuffle(PyObject *self, PyObject *args) {
    Py_buffer b[2];
    long long chunk_bytes, size;
    if (!PyArg_ParseTuple(args, "y*w*LL", b, b + 1, &chunk_bytes, &size)) return NULL;
    bool sound = b[0].len == b[1].len && size > 0 && chunk_bytes > 0 && !(chunk_bytes % size) &&
                 !(b[0].len % chunk_bytes);
    Py_BEGIN_ALLOW_THREADS
    for (int64_t at = 0; sound && at < b[0].len; at += chunk_bytes) {
        BY_SIZE(size, interleave, (char *)b[1].buf + at, (char *)b[0].buf + at, chunk_bytes / size)
    }
    Py_END_ALLOW_THREADS
    release(b, 2);
    if (sound) Py_RETURN_NONE;
    return PyErr_Format(PyExc_ValueError, "the buffers do not hold whole chunks");
}

static PyObject *kernel_unshuffle_bits(PyObject *self, PyObject *args) {
    Py_buffer b[2];
    long long count, size;
    if (!PyArg_ParseTuple(args, "y*w*LL", b, b + 1, &count, &size)) return NULL;
    bool sound = b[0].len == b[1].len && count > 0 && !(count % 8) && size > 0 &&
                 size <= b[0].len / count && !(b[0].len % (8 * size));
    char *planes = sound ? malloc(count * size) : NULL;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t at = 0; planes && at < b[0].len; at += count * size) {
        if (count * size > b[0].len - at) count = (b[0].len - at) / size;
        char *from = (char *)b[0].buf + at, *to = (char *)b[1].buf + at;
        for (int64_t byte = 0; byte < count * size; byte += count)
            join_bits((size > 1 ? planes : to) + byte, from + byte, count / 8);
        if (size > 1) BY_SIZE(size, interleave, to, planes, count)
    }
    Py_END_ALLOW_THREADS
    release(b, 2);
    if (!sound) return PyErr_Format(PyExc_ValueError, "the buffers do not hold whole groups");
    if (!planes) return PyErr_NoMemory();
    free(planes);
    Py_RETURN_NONE;
}

/* ---- inflate ---- */

static bool get_buffer(PyObject *sequence, Py_ssize_t index, Py_buffer *buffer, int flags) {
    PyObject *item = PySequence_GetItem(sequence, index);
    bool got = item && !PyObject_GetBuffer(item, buffer, flags);
    Py_XDECREF(item);
    return got;
}

static PyObject *kernel_inflate(PyObject *self, PyObject *args) {
    PyObject *sides[2], *result = NULL;
    int few_matches;
    if (!PyArg_ParseTuple(args, "OOp", sides, sides + 1, &few_matches)) return NULL;
    Py_ssize_t count = PySequence_Size(sides[0]), held = 0;
    if (count < 0) return NULL;
    Py_buffer *b = PyMem_Calloc(count, 2 * sizeof *b);
    Stream *streams = PyMem_Calloc(count, sizeof *streams);
    if (!b || !streams) {
        PyErr_NoMemory();
        goto end;
    }
    for (; held < 2 * count; held++)
        if (!get_buffer(sides[held % 2], held / 2, b + held, held % 2 * PyBUF_WRITABLE)) goto end;
    for (Py_ssize_t i = 0; i < count; i++)
        streams[i] = (Stream){b[2 * i].buf, b[2 * i + 1].buf, b[2 * i].len, b[2 * i + 1].len};
    Py_BEGIN_ALLOW_THREADS
    inflate_together(streams, count, few_matches);
    Py_END_ALLOW_THREADS
    result = PyList_New(count);
    for (Py_ssize_t i = 0; result && i < count; i++)
        PyList_SetItem(result, i, PyBool_FromLong(streams[i].done));
end:
    release(b, held);
    PyMem_Free(b);
    PyMem_Free(streams);
    return result;
}

/* ---- walk_heaps ---- */

static bool is_walkable(const Stretch *s, const Py_buffer *data, int64_t objects) {
    return inside(data, s->place, s->length) && s->offset >= 0 && s->offset <= 2 * LARGEST_OBJECT &&
           s->first >= 0 && s->first <= s->stop && s->stop <= objects;
}

static PyObject *kernel_walk_heaps(PyObject *self, PyObject *args) {
    Py_buffer b[5];
    if (!PyArg_ParseTuple(args, "y*w*y*w*w*", b, b + 1, b + 2, b + 3, b + 4)) return NULL;
    Stretch *stretches = b[1].buf;
    bool sound = b[1].len % sizeof(Stretch) == 0 && b[3].len == b[2].len && b[4].len == b[2].len;
    Py_BEGIN_ALLOW_THREADS
    for (size_t i = 0; sound && i < b[1].len / sizeof(Stretch); i++)
        if ((sound = is_walkable(&stretches[i], &b[0], count_of(&b[2]))))
            walk_heap(b[0].buf, &stretches[i], b[2].buf, b[3].buf, b[4].buf);
    Py_END_ALLOW_THREADS
    release(b, 5);
    if (sound) Py_RETURN_NONE;
    return PyErr_Format(PyExc_ValueError, "a walk would leave its buffer");
}

static PyMethodDef methods[] = {
    {"open", kernel_open, METH_VARARGS, NULL},
    {"read", kernel_read, METH_VARARGS, NULL},
    {"set_depth", kernel_set_depth, METH_VARARGS, NULL},
    {"copy", kernel_copy, METH_VARARGS, NULL},
    {"checksums", kernel_checksums, METH_VARARGS, NULL},
    {"list_runs", kernel_list_runs, METH_VARARGS, NULL},
    {"write", kernel_write, METH_VARARGS, NULL},
    {"scatter", kernel_scatter, METH_VARARGS, NULL},
    {"unshuffle", kernel_unshuffle, METH_VARARGS, NULL},
    {"unshuffle_bits", kernel_unshuffle_bits, METH_VARARGS, NULL},
    {"inflate", kernel_inflate, METH_VARARGS, NULL},
    {"walk_heaps", kernel_walk_heaps, METH_VARARGS, NULL},
    {0},
};

PyMODINIT_FUNC PyInit__kernel(void) {
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = methods};
    return PyModuleDef_Init(&module);
}
