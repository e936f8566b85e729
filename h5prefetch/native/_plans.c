/* Packs a slot's pieces into a plan, and finds in many plans the pieces that some bands serve.
 * See `planner/backlog.py`. */
#include "_arguments.h"

/* Then come the bands' first units in ascending order, where each band's pieces start and the last
 * one's end, the positions and the places. The first two are int64 and uint32. */
typedef struct { int64_t base, step, bands, pieces, position_bytes, place_bytes; } Header;
typedef struct { Header is; const char *units, *edges, *positions, *places; } Plan;
typedef struct { const Plan *plan; int64_t band, start, stop; } Found;
typedef struct { Found *at; int64_t count, room; } Finds;

INLINE int64_t number_at(const char *numbers, int64_t size, int64_t index) {
    int64_t number = 0;
    memcpy(&number, numbers + index * size, size);
    return number;
}

static bool is_width(int64_t size) { return size == 2 || size == 4 || size == 8; }

static int64_t plan_size(const Header *is) {
    return sizeof *is + 12 * is->bands + 4 + is->pieces * (is->position_bytes + is->place_bytes);
}

/* ---- pack ---- */

enum { DIGIT_BITS = 12 };

/* A stable radix sort of the pieces' numbers. `room` is for twice as many, and holds the result. */
static const uint32_t *order_of(Numbers units, uint32_t *room) {
    int64_t low = INT64_MAX, high = INT64_MIN;
    uint32_t *from = room, *to = room + units.count, starts[(1 << DIGIT_BITS) + 1];
    for (int64_t i = 0; i < units.count; i++) {
        low = units.at[i] < low ? units.at[i] : low, high = units.at[i] > high ? units.at[i] : high;
        from[i] = i;
    }
    int bits = 64 - __builtin_clzll((uint64_t)(high - low) | 1), passes = (bits - 1) / DIGIT_BITS + 1;
    int digit = (bits - 1) / passes + 1;
    uint64_t mask = (1 << digit) - 1;
    for (int shift = 0; shift < bits; shift += digit) {
        memset(starts, 0, (mask + 2) * sizeof *starts);
        for (int64_t i = 0; i < units.count; i++) starts[((units.at[i] - low) >> shift & mask) + 1]++;
        for (uint64_t value = 0; value < mask; value++) starts[value + 1] += starts[value];
        for (int64_t i = 0; i < units.count; i++)
            to[starts[(units.at[from[i]] - low) >> shift & mask]++] = from[i];
        uint32_t *sorted = to;
        to = from, from = sorted;
    }
    return from;
}

INLINE void narrow(int64_t size, char *to, const char *from, int64_t width, const uint32_t *order,
                   int64_t count) {
    for (int64_t i = 0; i < count; i++) memcpy(to + i * size, from + order[i] * width, size);
}

#define NARROW(size, ...) (size == 2 ? narrow(2, __VA_ARGS__) : size == 4 ? narrow(4, __VA_ARGS__) : narrow(size, __VA_ARGS__))

/* `b` is the units, positions and places. Is called with the GIL, which it needs only to allocate. */
static PyObject *pack(const Py_buffer *b, Header is, uint32_t *room) {
    const int64_t *units = b[0].buf;
    const uint32_t *order, end = is.pieces;
    uint32_t *edges;
    Py_BEGIN_ALLOW_THREADS
    order = order_of(numbers_of(b), room), edges = order == room ? room + is.pieces : room;
    for (int64_t i = 0, last = 0; i < is.pieces; last = units[order[i++]]) {
        edges[is.bands] = i;
        is.bands += !i || units[order[i]] != last;
    }
    Py_END_ALLOW_THREADS
    PyObject *plan = PyByteArray_FromStringAndSize(NULL, plan_size(&is));
    if (!plan) return NULL;
    char *at = PyByteArray_AsString(plan);
    Py_BEGIN_ALLOW_THREADS
    memcpy(at, &is, sizeof is), at += sizeof is;
    for (int64_t band = 0; band < is.bands; band++, at += 8) memcpy(at, &units[order[edges[band]]], 8);
    memcpy(at, edges, 4 * is.bands), memcpy(at += 4 * is.bands, &end, 4), at += 4;
    NARROW(is.position_bytes, at, b[1].buf, b[1].len / is.pieces, order, is.pieces);
    NARROW(is.place_bytes, at + is.pieces * is.position_bytes, b[2].buf, 8, order, is.pieces);
    Py_END_ALLOW_THREADS
    return plan;
}

PyObject *kernel_pack(PyObject *self, PyObject *args) {
    Py_buffer b[3];
    long long step, position_bytes, place_bytes;
    if (!PyArg_ParseTuple(args, "y*y*y*LLL", b, b + 1, b + 2, &step, &position_bytes, &place_bytes))
        return NULL;
    Header is = {0, step, 0, count_of(b), position_bytes, place_bytes};
    bool sound = is.pieces && is.pieces <= UINT32_MAX && b[2].len == b[0].len &&
                 is_width(place_bytes) && position_bytes > 0 && position_bytes <= b[1].len / is.pieces;
    uint32_t *room = sound ? malloc(2 * is.pieces * sizeof *room) : NULL;
    PyObject *plan = room    ? pack(b, is, room)
                     : sound ? PyErr_NoMemory()
                             : outcome(false, "the pieces do not make a plan");
    free(room);
    release(b, 3);
    return plan;
}

/* ---- claim ---- */

/* `width` is that of a position once it is spelled out: 8 for a row, and more for a box. */
static bool open_plan(Plan *plan, const char *data, int64_t size, int64_t width) {
    Header *is = &plan->is;
    if (!size) return is->bands = 0, true;
    if (size < (int64_t)sizeof *is) return false;
    memcpy(is, data, sizeof *is);
    if (is->bands < 0 || is->bands > size || is->pieces < 0 || is->pieces > size ||
        !is_width(is->place_bytes) ||
        (width == 8 ? !is_width(is->position_bytes) : is->position_bytes != width) ||
        size != plan_size(is))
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
    Py_ssize_t count = PyTuple_Size(tuple);
    int64_t *ends = b[2].buf, total = 0;
    bool sound = b[1].len == b[0].len && b[2].len == b[0].len && width >= 8 && width <= 1 << 12;
    for (Py_ssize_t i = 0; sound && i < count; i++) {
        PyObject *plan = PyTuple_GetItem(tuple, i);
        if ((sound = PyByteArray_Check(plan))) /* The rest needs no GIL. */
            plans[i].units = PyByteArray_AsString(plan), plans[i].is.pieces = PyByteArray_Size(plan);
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
