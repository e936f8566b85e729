/* Finds, in the plans of many slots, the pieces that some bands serve. See `planner/backlog.py`. */
#include "_arguments.h"

/* Then come the bands' first units in ascending order, where each band's pieces start and the last
 * one's end, the positions and the places. The first two are int64 and uint32. */
typedef struct { int64_t bands, pieces, position_bytes, place_bytes, base, step; } Header;
typedef struct { Header is; const char *units, *edges, *positions, *places; } Plan;
typedef struct { const Plan *plan; int64_t band, start, stop; } Found;
typedef struct { Found *at; int64_t count, room; } Finds;

INLINE int64_t number_at(const char *numbers, int64_t size, int64_t index) {
    int64_t number = 0;
    memcpy(&number, numbers + index * size, size);
    return number;
}

static bool is_width(int64_t size) { return size == 2 || size == 4 || size == 8; }

/* `width` is that of a position once it is spelled out: 8 for a row, and more for a box. */
static bool open_plan(Plan *plan, const char *data, int64_t size, int64_t width) {
    Header *is = &plan->is;
    if (!size) return is->bands = 0, true;
    if (size < (int64_t)sizeof *is) return false;
    memcpy(is, data, sizeof *is);
    if (is->bands < 0 || is->bands > size || is->pieces < 0 || is->pieces > size ||
        !is_width(is->place_bytes) ||
        (width == 8 ? !is_width(is->position_bytes) : is->position_bytes != width) ||
        size != (int64_t)sizeof *is + 12 * is->bands + 4 + is->pieces * (is->position_bytes + is->place_bytes))
        return false;
    plan->units = data + sizeof *is, plan->edges = plan->units + 8 * is->bands;
    plan->positions = plan->edges + 4 * (is->bands + 1);
    plan->places = plan->positions + is->pieces * is->position_bytes;
    return true;
}

/* The first of a plan's bands from `low` on that is not below `unit`. It is seldom far. */
static int64_t gallop(const Plan *plan, int64_t low, int64_t unit) {
    int64_t high = low;
    for (int64_t step = 1; high < plan->is.bands && number_at(plan->units, 8, high) < unit; step *= 2)
        low = high + 1, high += step;
    if (high > plan->is.bands) high = plan->is.bands;
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        if (number_at(plan->units, 8, middle) < unit) low = middle + 1;
        else high = middle;
    }
    return low;
}

static bool search(const Plan *plan, int64_t number, Numbers units, const int64_t *firsts,
                   int64_t *counts, Finds *finds) {
    for (int64_t band = 0, at = 0; band < units.count && at < plan->is.bands; band++) {
        if (firsts[band] > number) continue;
        at = gallop(plan, at, units.at[band]);
        if (at == plan->is.bands || number_at(plan->units, 8, at) != units.at[band]) continue;
        Found found = {plan, band, number_at(plan->edges, 4, at), number_at(plan->edges, 4, at + 1)};
        if (found.start > found.stop || found.stop > plan->is.pieces) return false;
        if (finds->count == finds->room) {
            Found *more = realloc(finds->at, (finds->room = 2 * finds->room + 256) * sizeof *more);
            if (!more) return false;
            finds->at = more;
        }
        finds->at[finds->count++] = found, counts[band] += found.stop - found.start;
    }
    return true;
}

INLINE void widen(int64_t size, int64_t *to, const char *from, const Found *found, int64_t base,
                  int64_t step) {
    for (int64_t i = found->start; i < found->stop; i++) *to++ = base + number_at(from, size, i) * step;
}

#define WIDEN(size, ...) (size == 2 ? widen(2, __VA_ARGS__) : size == 4 ? widen(4, __VA_ARGS__) : widen(8, __VA_ARGS__))

/* Moves each band's edge from the start of its pieces to their end. */
static void spell(const Finds *finds, int64_t width, int64_t *edges, char *positions, int64_t *places) {
    for (const Found *found = finds->at; found < finds->at + finds->count; found++) {
        const Plan *plan = found->plan;
        int64_t at = edges[found->band], count = found->stop - found->start;
        if (width == 8)
            WIDEN(plan->is.position_bytes, (int64_t *)positions + at, plan->positions, found, 0, 1);
        else
            memcpy(positions + at * width, plan->positions + found->start * width, count * width);
        WIDEN(plan->is.place_bytes, places + at, plan->places, found, plan->is.base, plan->is.step);
        edges[found->band] += count;
    }
}

static PyObject *claim(PyObject *tuple, Plan *plans, Py_buffer *b, int64_t width, Finds *finds) {
    Py_ssize_t count = PyTuple_Size(tuple), size;
    int64_t *ends = b[2].buf, total = 0;
    bool sound = b[1].len == b[0].len && b[2].len == b[0].len && width >= 8 && width <= 1 << 12;
    for (Py_ssize_t i = 0; sound && i < count; i++) {
        char *data;
        if (PyBytes_AsStringAndSize(PyTuple_GetItem(tuple, i), &data, &size)) return NULL;
        plans[i].units = data, plans[i].is.pieces = size; /* The rest needs no GIL. */
    }
    Py_BEGIN_ALLOW_THREADS
    memset(ends, 0, b[2].len);
    for (Py_ssize_t i = 0; sound && i < count; i++)
        sound = open_plan(&plans[i], plans[i].units, plans[i].is.pieces, width) &&
                search(&plans[i], i, numbers_of(b), b[1].buf, ends, finds);
    for (int64_t band = 0; sound && band < count_of(b); band++) {
        int64_t own = ends[band];
        ends[band] = total, total += own;
    }
    Py_END_ALLOW_THREADS
    if (!sound) return outcome(false, "a plan is unsound");
    PyObject *result = PyByteArray_FromStringAndSize(NULL, total * (8 + width));
    if (!result) return NULL;
    char *data = PyByteArray_AsString(result);
    Py_BEGIN_ALLOW_THREADS
    spell(finds, width, ends, data + 8 * total, (int64_t *)data);
    Py_END_ALLOW_THREADS
    return result;
}

PyObject *kernel_claim(PyObject *self, PyObject *args) {
    Py_buffer b[3];
    PyObject *tuple;
    long long width;
    if (!PyArg_ParseTuple(args, "O!y*y*w*L", &PyTuple_Type, &tuple, b, b + 1, b + 2, &width)) return NULL;
    Plan *plans = malloc((PyTuple_Size(tuple) + 1) * sizeof *plans);
    Finds finds = {0};
    PyObject *result = plans ? claim(tuple, plans, b, width, &finds) : PyErr_NoMemory();
    free(plans), free(finds.at);
    release(b, 3);
    return result;
}
