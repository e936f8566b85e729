/* The module, and the loops that are short. `kernel.py` says what each function does.
 *
 * Index arguments are C-contiguous int64 arrays. Every access is checked against its buffer.
 */
#include "_arguments.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "_bits.h"
#include "_heaps.h"
#include "_inflate.h"
#include "_read.h"

static bool each_inside(const Py_buffer *buffer, const Py_buffer *starts, const Py_buffer *sizes) {
    if (starts->len != sizes->len) return false;
    for (int64_t i = 0; i < count_of(starts); i++)
        if (!inside(buffer, ((const int64_t *)starts->buf)[i], ((const int64_t *)sizes->buf)[i]))
            return false;
    return true;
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

/* `b` is the files, offsets, sizes, places and memory. */
static bool read_all(const Py_buffer *b, int64_t cast) {
    const File *files = b[0].buf, *end = files + b[0].len / sizeof(File);
    Runs runs = {files, b[1].buf, b[2].buf, b[3].buf, count_of(&b[1]), b[4].buf};
    int64_t left = runs.count;
    for (const File *file = files; file < end; left -= file++->reads)
        if (file->reads < 0 || file->reads > left) return false;
    if (left || b[2].len != b[1].len || b[3].len != b[1].len || !find_cast(cast, &runs.cast))
        return false;
    for (int64_t i = 0; i < runs.count; i++) {
        int64_t size = runs.sizes[i];
        if (cast && (size % runs.cast.from_size ||
                     __builtin_mul_overflow(size / runs.cast.from_size, runs.cast.to_size, &size)))
            return false;
        if (!inside(&b[4], runs.places[i], size)) return false;
    }
    return read_runs(&runs) && are_unchanged(files, end - files);
}

static PyObject *kernel_read(PyObject *self, PyObject *args) {
    Py_buffer b[5];
    long long cast = 0;
    bool done;
    if (!PyArg_ParseTuple(args, "y*y*y*y*w*|L", b, b + 1, b + 2, b + 3, b + 4, &cast)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    done = read_all(b, cast);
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

/* ---- place ---- */

typedef struct { Listing listing; PyObject *flush; PyThreadState *thread; } Lister;

static bool flush_runs(Listing *listing) {
    Lister *lister = (Lister *)listing;
    PyEval_RestoreThread(lister->thread);
    PyObject *result = PyObject_CallFunction(lister->flush, "L", (long long)listing->count);
    Py_XDECREF(result);
    lister->thread = PyEval_SaveThread();
    listing->count = 0;
    return result;
}

/* With `flush`, the source is a file, and `b[5]` takes the runs. */
static PyObject *place_all(Py_buffer *b, PyObject *flush) {
    Lister lister = {{b[5].buf, count_of(&b[5]) / 4, 0, 0, flush_runs}, flush, PyEval_SaveThread()};
    Listing *listing = &lister.listing;
    Target target = {numbers_of(b), numbers_of(b + 2), numbers_of(b + 3), bytes_of(b + 4),
                     flush ? listing : NULL};
    Bytes source = flush ? (Bytes){NULL, INT64_MAX} : bytes_of(b + 5);
    bool done = !flush || listing->room;
    for (; done && listing->link < b[1].len / (int64_t)sizeof(Link); listing->link++)
        done = place_link((Link *)b[1].buf + listing->link, source, &target);
    done = done && (!listing->count || flush_runs(listing));
    PyEval_RestoreThread(lister.thread);
    release(b, 6);
    return outcome(done, "a copy would leave its buffer");
}

static PyObject *kernel_place(PyObject *self, PyObject *args) {
    Py_buffer b[6];
    if (!PyArg_ParseTuple(args, "y*y*y*y*w*y*", b, b + 1, b + 2, b + 3, b + 4, b + 5)) return NULL;
    return place_all(b, NULL);
}

static PyObject *kernel_list_runs(PyObject *self, PyObject *args) {
    Py_buffer b[6];
    PyObject *flush;
    if (!PyArg_ParseTuple(args, "y*y*y*y*w*w*O", b, b + 1, b + 2, b + 3, b + 4, b + 5, &flush))
        return NULL;
    return place_all(b, flush);
}

static PyObject *kernel_can_cast(PyObject *self, PyObject *args) {
    long long code;
    Cast cast;
    return PyArg_ParseTuple(args, "L", &code) ? PyBool_FromLong(find_cast(code, &cast)) : NULL;
}

/* ---- copy ---- */

static PyObject *kernel_copy(PyObject *self, PyObject *args) {
    Py_buffer b[5];
    bool sound;
    if (!PyArg_ParseTuple(args, "y*y*w*y*y*", b, b + 1, b + 2, b + 3, b + 4)) return NULL;
    const int64_t *starts = b[1].buf, *places = b[3].buf, *sizes = b[4].buf;
    Py_BEGIN_ALLOW_THREADS
    if (count_of(&b[4]) == 1) {
        sound = b[1].len == b[3].len &&
                copy_alike(bytes_of(b), numbers_of(b + 1), bytes_of(b + 2), places, *sizes);
    } else {
        sound = each_inside(&b[0], &b[1], &b[4]) && each_inside(&b[2], &b[3], &b[4]);
        for (int64_t i = 0; sound && i < count_of(&b[4]); i++)
            memcpy((char *)b[2].buf + places[i], (char *)b[0].buf + starts[i], sizes[i]);
    }
    Py_END_ALLOW_THREADS
    release(b, 5);
    return outcome(sound, "a copy would leave its buffer");
}

/* ---- unshuffle ---- */

static PyObject *kernel_unshuffle(PyObject *self, PyObject *args) {
    Py_buffer b[2];
    long long chunk_bytes, size;
    if (!PyArg_ParseTuple(args, "y*w*LL", b, b + 1, &chunk_bytes, &size)) return NULL;
    bool sound = b[0].len == b[1].len && size > 0 && chunk_bytes > 0 && !(chunk_bytes % size) &&
                 !(b[0].len % chunk_bytes);
    Py_BEGIN_ALLOW_THREADS
    for (int64_t at = 0; sound && at < b[0].len; at += chunk_bytes)
        join_bytes((char *)b[1].buf + at, (char *)b[0].buf + at, chunk_bytes / size, size);
    Py_END_ALLOW_THREADS
    release(b, 2);
    return outcome(sound, "the buffers do not hold whole chunks");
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
        if (size > 1) join_bytes(to, planes, count, size);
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
    return outcome(sound, "a walk would leave its buffer");
}

/* ---- permute ---- */

#define VALUES_AT_ONCE 256

typedef struct {
    const uint32_t *tables;
    uint64_t pairs, bits, highs;
} Feistel;

/* Round by round, so that the look-ups of many values overlap. Any tables give a bijection. */
static void encrypt_values(Feistel f, uint64_t *values, int count) {
    uint64_t lows = 1ull << f.bits;
    uint32_t high[VALUES_AT_ONCE], low[VALUES_AT_ONCE], highs = f.highs, mask = lows - 1;
    for (int i = 0; i < count; i++) high[i] = values[i] >> f.bits, low[i] = values[i] & mask;
    for (; f.pairs--; f.tables += lows + highs)
        for (int i = 0; i < count; i++) {
            uint32_t step = f.tables[low[i]], sum = high[i] + (step < highs ? step : 0);
            high[i] = sum < sum - highs ? sum : sum - highs;
            low[i] ^= f.tables[lows + high[i]] & mask;
        }
    for (int i = 0; i < count; i++) values[i] = (uint64_t)high[i] << f.bits | low[i];
}

static bool permute_all(Feistel f, uint64_t length, uint64_t *values, int64_t left) {
    for (; left > 0; left -= VALUES_AT_ONCE, values += VALUES_AT_ONCE) {
        int count = left < VALUES_AT_ONCE ? left : VALUES_AT_ONCE;
        for (int i = 0; i < count; i++)
            if (values[i] >= length) return false;
        encrypt_values(f, values, count);
        for (int i = 0; i < count; i++)
            while (values[i] >= length) encrypt_values(f, values + i, 1);
    }
    return true;
}

static PyObject *kernel_permute(PyObject *self, PyObject *args) {
    Py_buffer b[2];
    long long length, bits;
    if (!PyArg_ParseTuple(args, "w*y*LL", b, b + 1, &length, &bits)) return NULL;
    bool done = length > 0 && bits >= 0 && bits <= 31 && (length - 1) >> bits < INT32_MAX;
    if (done) {
        Feistel f = {b[1].buf, 0, bits, ((length - 1) >> bits) + 1};
        f.pairs = b[1].len / sizeof *f.tables / ((1ull << bits) + f.highs);
        Py_BEGIN_ALLOW_THREADS
        done = permute_all(f, length, b[0].buf, count_of(&b[0]));
        Py_END_ALLOW_THREADS
    }
    release(b, 2);
    return outcome(done, "a position is outside the permutation");
}

static PyMethodDef methods[] = {
    {"open", kernel_open, METH_VARARGS, NULL},
    {"read", kernel_read, METH_VARARGS, NULL},
    {"set_depth", kernel_set_depth, METH_VARARGS, NULL},
    {"copy", kernel_copy, METH_VARARGS, NULL},
    {"list_runs", kernel_list_runs, METH_VARARGS, NULL},
    {"locate_blocks", kernel_locate_blocks, METH_VARARGS, NULL},
    {"read_blocks", kernel_read_blocks, METH_VARARGS, NULL},
    {"write_blocks", kernel_write_blocks, METH_VARARGS, NULL},
    {"write_slab", kernel_write_slab, METH_VARARGS, NULL},
    {"arrange", kernel_arrange, METH_VARARGS, NULL},
    {"place", kernel_place, METH_VARARGS, NULL},
    {"can_cast", kernel_can_cast, METH_VARARGS, NULL},
    {"pack", kernel_pack, METH_VARARGS, NULL},
    {"claim", kernel_claim, METH_VARARGS, NULL},
    {"decode", kernel_decode, METH_VARARGS, NULL},
    {"set_decoders", kernel_set_decoders, METH_VARARGS, NULL},
    {"unshuffle", kernel_unshuffle, METH_VARARGS, NULL},
    {"unshuffle_bits", kernel_unshuffle_bits, METH_VARARGS, NULL},
    {"inflate", kernel_inflate, METH_VARARGS, NULL},
    {"walk_heaps", kernel_walk_heaps, METH_VARARGS, NULL},
    {"permute", kernel_permute, METH_VARARGS, NULL},
    {0},
};

PyMODINIT_FUNC PyInit__kernel(void) {
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = methods};
    return PyModuleDef_Init(&module);
}
