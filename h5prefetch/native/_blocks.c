/* The disk cache's reads and writes, each with its checksums. `kernel.py` says what they do. */
#include "_arguments.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "_checksum.h"
#include "_read.h"

/* `runs.py` explains these. */
typedef struct { int64_t fd, offset, marks, seed, step, size, place; } Blocks;
enum { MARK_BYTES = 8, STRIP_SEEDS = 1 << 28 }; /* As in `model/strips.py`. */

/* Slabs are read back so much at a time, which stays in a core's cache. */
#define SLAB_BYTES (256 << 10)
#define MOST_BYTES ((int64_t)1 << 40)

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t blocks_in(const Blocks *line) { return (line->size + line->step - 1) / line->step; }

static bool is_sound(const Blocks *line) {
    return line->size >= 0 && line->size < MOST_BYTES && line->step > 0 && line->step < MOST_BYTES;
}

/* An `error` is 0 or an errno. */
static PyObject *os_outcome(int error) {
    if (!error) Py_RETURN_NONE;
    if (error == EBADMSG) return PyErr_Format(PyExc_OSError, "a checksum is wrong or a read failed");
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

/* ---- Writing ---- */

static int write_fully(int fd, const char *data, int64_t size, int64_t offset) {
    while (size) {
        ssize_t done = pwrite(fd, data, size, offset);
        if (done < 0 && errno == EINTR) continue;
        if (done <= 0) return done ? errno : EIO;
        data += done, offset += done, size -= done;
    }
    return 0;
}

/* The lines' bytes lie end to end in `data`. Lines that follow each other are written together. */
static int write_lines(const Blocks *line, const Blocks *end, Bytes data) {
    while (line < end) {
        const Blocks *first = line;
        int64_t size = 0, count = 0;
        do {
            if (!is_sound(line) || line->size > data.size - size) return EINVAL;
            size += line->size, count += blocks_in(line++);
        } while (line < end && line->fd == first->fd && line->offset == first->offset + size &&
                 line->marks == first->marks + MARK_BYTES * count);
        uint64_t *sums = malloc(count * MARK_BYTES + 1), *sum = sums;
        if (!sums) return ENOMEM;
        const char *start = data.at;
        for (const Blocks *each = first; each < line; data.at += each++->size)
            for (int64_t at = 0, seed = each->seed; at < each->size; at += each->step)
                *sum++ = checksum(data.at + at, least(each->step, each->size - at), seed++);
        int error = write_fully(first->fd, start, size, first->offset);
        if (!error) error = write_fully(first->fd, (char *)sums, count * MARK_BYTES, first->marks);
        free(sums);
        if (error) return error;
        data.size -= size;
    }
    return 0;
}

PyObject *kernel_write_blocks(PyObject *self, PyObject *args) {
    Py_buffer b[2];
    int error;
    if (!PyArg_ParseTuple(args, "y*y*", b, b + 1)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    error = write_lines(b[0].buf, (Blocks *)b[0].buf + b[0].len / sizeof(Blocks), bytes_of(b + 1));
    Py_END_ALLOW_THREADS
    release(b, 2);
    return os_outcome(error);
}

/* ---- The two rounds of a large band ---- */

PyObject *kernel_write_slab(PyObject *self, PyObject *args) {
    Py_buffer b[2];
    long long offset, rows, group_rows, row_bytes, start, width;
    int fd, error = 0;
    if (!PyArg_ParseTuple(args, "iLLLLLLy*w*", &fd, &offset, &rows, &group_rows, &row_bytes, &start,
                          &width, b, b + 1))
        return NULL;
    if (rows < 1 || group_rows < 1 || width < 1 || width > b[0].len / rows ||
        (rows - 1) / group_rows >= count_of(&b[1]))
        error = EINVAL;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t first = 0, count; !error && first < rows; first += count) {
        count = least(group_rows, rows - first);
        int64_t at = offset + first * row_bytes + count * start;
        const char *data = (char *)b[0].buf + first * width;
        ((uint64_t *)b[1].buf)[first / group_rows] = checksum(data, count * width, at);
        error = write_fully(fd, data, count * width, at);
    }
    Py_END_ALLOW_THREADS
    release(b, 2);
    return os_outcome(error);
}

enum { GROUP, EDGES, SUMS, FORMS, LINKS };

/* `work` has four numbers for each slab and two for each row, and `slabs` room for any slab. */
static int put_in_order(const Py_buffer *b, int64_t rows, int64_t *work, Bytes slabs, Bytes finished) {
    const Blocks *group = b[GROUP].buf;
    const int64_t *edges = b[EDGES].buf, count = count_of(&b[SUMS]);
    const Link *link = b[LINKS].buf, *end = link + b[LINKS].len / sizeof(Link);
    int64_t *offsets = work, *sizes = work + count, *places = sizes + count, *sums = places + count;
    int64_t *starts = sums + count, *targets = starts + rows;
    Target target = {numbers_of(b + FORMS), {starts, rows}, {targets, rows}, finished, NULL};
    for (int64_t i = 0; i < rows; i++) targets[i] = i * (edges[count] - edges[0]) - edges[0];
    posix_fadvise(group->fd, group->offset, group->size, POSIX_FADV_WILLNEED);
    for (int64_t first = 0, taken; first < count; first += taken) {
        const int64_t *own = edges + first;
        for (taken = 0; first + taken < count && rows * (own[taken + 1] - own[0]) <= slabs.size; taken++) {
            sums[taken] = offsets[taken] = group->offset + rows * (own[taken] - edges[0]);
            sizes[taken] = rows * (own[taken + 1] - own[taken]);
            places[taken] = rows * (own[taken] - own[0]);
        }
        File file = {group->fd, -1, 0, taken};
        if (!read_runs(&(Runs){&file, offsets, sizes, places, taken, slabs.at, .sums = sums}) ||
            memcmp(sums, (int64_t *)b[SUMS].buf + first, taken * sizeof *sums))
            return EBADMSG;
        for (int64_t slab = 0; slab < taken; slab++) {
            for (int64_t i = 0; i < rows; i++) starts[i] = places[slab] + i * (own[slab + 1] - own[slab]);
            for (; link < end && link->chunk == first + slab; link++) {
                Link column = *link;
                column.stop = rows;
                if (!place_link(&column, slabs, &target)) return EINVAL;
            }
        }
    }
    return link == end ? write_lines(group, group + 1, finished) : EINVAL;
}

static int arrange(const Py_buffer *b) {
    const Blocks *group = b[GROUP].buf;
    const int64_t *edges = b[EDGES].buf, count = count_of(&b[SUMS]);
    if (b[GROUP].len != sizeof *group || !is_sound(group) || !count ||
        count_of(&b[EDGES]) != count + 1 || edges[0] < 0)
        return EINVAL;
    int64_t widest = 0;
    for (int64_t i = 0; i < count; i++) {
        if (edges[i + 1] <= edges[i]) return EINVAL;
        if (edges[i + 1] - edges[i] > widest) widest = edges[i + 1] - edges[i];
    }
    int64_t rows = group->size / (edges[count] - edges[0]);
    if (!rows || group->size % (edges[count] - edges[0])) return EINVAL;
    int64_t room = least(group->size / 4, SLAB_BYTES);
    if (room < rows * widest) room = rows * widest;
    Bytes slabs = {malloc(room), room}, finished = {malloc(group->size), group->size};
    int64_t *work = malloc((4 * count + 2 * rows) * sizeof *work);
    int error = slabs.at && finished.at && work ? put_in_order(b, rows, work, slabs, finished) : ENOMEM;
    free(slabs.at), free(finished.at), free(work);
    return error;
}

PyObject *kernel_arrange(PyObject *self, PyObject *args) {
    Py_buffer b[5];
    int error;
    if (!PyArg_ParseTuple(args, "y*y*y*y*y*", b, b + 1, b + 2, b + 3, b + 4)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    error = arrange(b);
    Py_END_ALLOW_THREADS
    release(b, 5);
    return os_outcome(error);
}

/* ---- Reading ---- */

enum { WHERE, CUTS, BANDS, NUMBERS, PLACES, STEPS, SIZES };

/* Gives the bytes of all the lines, or -1 if a strip is nowhere. */
static int64_t locate(const Py_buffer *b, int64_t seed, int64_t slices, Blocks *line) {
    const int64_t *cuts = b[CUTS].buf, *steps = b[STEPS].buf, *sizes = b[SIZES].buf;
    int64_t total = 0, own = count_of(&b[SIZES]) > 1, own_step = count_of(&b[STEPS]) > 1;
    for (int64_t i = 0; i < count_of(&b[BANDS]); i++)
        for (int64_t slice = 0, start = 0; slice < slices; slice++, line++) {
            uint64_t strip = ((int64_t *)b[BANDS].buf)[i] * slices + slice;
            if (strip >= (uint64_t)count_of(&b[WHERE]) / 3) return -1;
            const int64_t *where = (int64_t *)b[WHERE].buf + 3 * strip;
            if (!where[0]) return -1;
            int64_t number = ((int64_t *)b[NUMBERS].buf)[i];
            int64_t size = (slice + 1 < slices ? cuts[slice] : sizes[i * own]) - start;
            int64_t step = slices > 1 ? size : steps[i * own_step];
            *line = (Blocks){where[0], where[1] + number * step, where[2] + number * MARK_BYTES,
                             seed + strip * STRIP_SEEDS + number, step, size,
                             ((int64_t *)b[PLACES].buf)[i] + start};
            start += size, total += size;
        }
    return total;
}

PyObject *kernel_locate_blocks(PyObject *self, PyObject *args) {
    Py_buffer b[7];
    long long seed, total = -1;
    if (!PyArg_ParseTuple(args, "Ly*y*y*y*y*y*y*", &seed, b, b + 1, b + 2, b + 3, b + 4, b + 5, b + 6))
        return NULL;
    int64_t count = count_of(&b[BANDS]), slices = count_of(&b[CUTS]) + 1;
    bool sound = count_of(&b[NUMBERS]) == count && count_of(&b[PLACES]) == count;
    for (int i = STEPS; i <= SIZES; i++) sound &= count_of(&b[i]) == 1 || count_of(&b[i]) == count;
    PyObject *lines = sound ? PyBytes_FromStringAndSize(NULL, count * slices * sizeof(Blocks)) : NULL;
    if (lines) total = locate(b, seed, slices, (Blocks *)PyBytes_AsString(lines));
    release(b, 7);
    return lines ? Py_BuildValue("NL", lines, total) : outcome(false, "the arrays differ in length");
}

static int in_file_order(const void *one, const void *other) {
    const Blocks *a = one, *b = other;
    if (a->fd != b->fd) return a->fd < b->fd ? -1 : 1;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

/* Checksums and blocks are one list of runs, so that slow storage is asked for both at once. */
static int read_sorted(const Blocks *lines, int64_t count, int64_t blocks, File *files, int64_t *work,
                       char *memory) {
    int64_t total = count + blocks, at = 0;
    int64_t *offsets = work, *sizes = work + total, *places = sizes + total, *sums = places + total;
    int64_t *marks = sums + total, mark = (intptr_t)marks - (intptr_t)memory;
    File *file = files - 1;
    for (int are_blocks = 0; are_blocks < 2; are_blocks++)
        for (const Blocks *line = lines; line < lines + count; line++) {
            if (line == lines || line->fd != file->fd) *++file = (File){line->fd, -1, 0, 0};
            int64_t reads = are_blocks ? blocks_in(line) : 1;
            for (int64_t i = 0; i < reads; i++, at++) {
                int64_t start = i * line->step;
                offsets[at] = are_blocks ? line->offset + start : line->marks;
                sizes[at] = are_blocks ? least(line->step, line->size - start) : MARK_BYTES * blocks_in(line);
                places[at] = are_blocks ? line->place + start : mark;
                sums[at] = line->seed + i, mark += sizes[at];
            }
            file->reads += reads;
        }
    bool done = read_runs(&(Runs){files, offsets, sizes, places, total, memory, .sums = sums});
    return done && !memcmp(sums + count, marks, blocks * MARK_BYTES) ? 0 : EBADMSG;
}

static int read_lines(const Blocks *lines, int64_t count, const Py_buffer *memory) {
    int64_t blocks = 0;
    for (const Blocks *line = lines; line < lines + count; blocks += blocks_in(line++))
        if (!is_sound(line) || !inside(memory, line->place, line->size)) return EINVAL;
    Blocks *sorted = malloc(count * sizeof *sorted + 1);
    File *files = malloc((2 * count + 1) * sizeof *files);
    int64_t *work = malloc((4 * count + 5 * blocks + 1) * sizeof *work);
    int error = ENOMEM;
    if (sorted && files && work) {
        qsort(memcpy(sorted, lines, count * sizeof *sorted), count, sizeof *sorted, in_file_order);
        error = read_sorted(sorted, count, blocks, files + 1, work, memory->buf);
    }
    free(sorted), free(files), free(work);
    return error;
}

typedef struct {
    Py_buffer b[5]; /* Forms, links, positions, places and memory. */
    int64_t next;   /* The first link that has not been placed. */
} Output;

static bool place_links(Output *output, Bytes source, int64_t stop) {
    const Py_buffer *b = output->b;
    const Link *links = b[1].buf;
    Target target = {numbers_of(b), numbers_of(b + 2), numbers_of(b + 3), bytes_of(b + 4), NULL};
    while (output->next < b[1].len / (int64_t)sizeof(Link) && links[output->next].chunk < stop)
        if (!place_link(&links[output->next++], source, &target)) return false;
    return true;
}

PyObject *kernel_read_blocks(PyObject *self, PyObject *args) {
    Py_buffer b[2];
    PyObject *given;
    if (!PyArg_ParseTuple(args, "y*w*O!", b, b + 1, &PyTuple_Type, &given)) return NULL;
    Output *outputs = calloc(PyTuple_Size(given) + 1, sizeof *outputs);
    Py_ssize_t held = 0;
    for (; outputs && held < PyTuple_Size(given); held++) {
        Py_buffer *o = outputs[held].b;
        if (!PyArg_ParseTuple(PyTuple_GetItem(given, held), "y*y*y*y*w*", o, o + 1, o + 2, o + 3, o + 4))
            break;
    }
    const Blocks *lines = b[0].buf;
    int64_t count = PyErr_Occurred() ? 0 : b[0].len / sizeof *lines, reading = 0;
    int error = outputs ? 0 : ENOMEM;
    Py_BEGIN_ALLOW_THREADS
    for (int64_t first = 0, stop; !error && first < count; first = stop) {
        for (stop = first + 1; stop < count && (!held || lines[stop].place);) stop++;
        int64_t began = nanoseconds();
        error = read_lines(lines + first, stop - first, b + 1);
        reading += nanoseconds() - began;
        for (Py_ssize_t i = 0; !error && i < held; i++)
            if (!place_links(&outputs[i], bytes_of(b + 1), stop)) error = EINVAL;
    }
    Py_END_ALLOW_THREADS
    while (held--) release(outputs[held].b, 5);
    release(b, 2);
    free(outputs);
    return PyErr_Occurred() ? NULL : error ? os_outcome(error) : PyFloat_FromDouble(reading / 1e9);
}
