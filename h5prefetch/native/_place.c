/* Puts the values of one block in their places. Whatever is not one plain copy comes through here.
 *
 * A block is a decoded chunk, a finished band, or a whole dataset in a file. Along each axis, what
 * is wanted meets the block in a few spans of evenly spaced positions. One span of each axis makes
 * a piece: a strided copy, which is checked against both buffers just before it is made. So the
 * sums that lead up to it may wrap.
 */
#include "_place.h"

#include <stdlib.h>
#include <string.h>

#include "_cast.h"

enum { MOST_AXES = 72, FEW_SPANS = 256 };

/* `planner/forms.py` writes these. The sample axes come first. */
typedef struct { int64_t first, count, step, placed, place_step; } Stretch;
typedef struct { int64_t length, extent, grid_step, from_step, cell, file_axis, first, stop; } Axis;
typedef struct { int64_t axes_count, rank, from_size, to_size, cast; Axis axes[]; } Form;

/* In positions along an axis, until a piece has it in bytes. */
typedef struct { int64_t from, to, count, from_step, to_step; bool zero; } Span;

/* Runs of `items` elements, along `rank` axes of which the last is outermost. */
typedef struct {
    int64_t from, to, items, from_size, to_size;
    bool zero;
    int rank;
    Span axes[MOST_AXES];
} Piece;

typedef struct {
    const Link *link;
    const Form *form;
    const Target *target;
    Bytes source;
    Cast cast;
    int64_t packed; /* In a slab, the bytes that the block gives to a row. */
    int order[MOST_AXES]; /* The axes as the target has them, the outermost first. */
    int64_t origins[MOST_AXES], from_steps[MOST_AXES], to_steps[MOST_AXES], counts[MOST_AXES];
    Span *spans[MOST_AXES];
} Walk;

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE bool casts(const Walk *walk) { return walk->cast.swap || walk->cast.convert; }

/* ---- Moving one piece ---- */

/* Destinations are all over the window, so those of a later row are fetched `ahead` of time. */
INLINE void copy_plane(int64_t size, char *to, const char *from, Span outer, Span inner,
                       int64_t ahead) {
    for (int64_t j = 0; j < outer.count; j++) {
        char *line = to + j * outer.to_step;
        const char *values = from + j * outer.from_step;
        __builtin_prefetch((char *)((uintptr_t)line + ahead), 1);
        __builtin_prefetch((char *)((uintptr_t)line + ahead + (inner.count - 1) * inner.to_step), 1);
        _Pragma("GCC unroll 4") for (int64_t i = 0; i < inner.count; i++)
            memcpy(line + i * inner.to_step, values + i * inner.from_step, size);
    }
}

static bool list_run(Listing *listing, int64_t from, int64_t size, int64_t to) {
    int64_t *line = listing->lines + listing->count++, room = listing->room;
    line[0] = listing->link, line[room] = from, line[2 * room] = size, line[3 * room] = to;
    return listing->count < room || listing->flush(listing);
}

static bool move(const Walk *walk, const Piece *piece, int rank, int64_t to, int64_t from,
                 int64_t ahead) {
    char *target = walk->target->memory.at + to;
    int64_t size = piece->items * piece->from_size;
    const Span one = {.count = 1}, *axes = piece->axes;
    if (piece->zero) {
        if (!rank) return memset(target, 0, size), true;
    } else if (walk->target->listing) {
        if (!rank) return list_run(walk->target->listing, from, size, to);
    } else if (!casts(walk)) {
        if (rank <= 2) {
            Span outer = rank == 2 ? axes[1] : one, inner = rank ? axes[0] : one;
            BY_SIZE(size, copy_plane, target, walk->source.at + from, outer, inner, ahead)
            return true;
        }
    } else if (rank == (piece->items == 1 && piece->rank)) {
        Span line = rank ? axes[0] : (Span){0, 0, piece->items, piece->from_size, piece->to_size};
        __builtin_prefetch((char *)((uintptr_t)target + ahead), 1);
        cast_numbers(&walk->cast, target, line.to_step, walk->source.at + from, line.from_step,
                     line.count);
        return true;
    }
    Span axis = axes[rank - 1];
    if (rank == 3 && !ahead) ahead = 2 * axis.to_step;
    for (int64_t i = 0; i < axis.count; i++)
        if (!move(walk, piece, rank - 1, to + i * axis.to_step, from + i * axis.from_step, ahead))
            return false;
    return true;
}

/* The offsets at which a piece may start in a buffer: `room` and no more past `low`. */
typedef struct { uint64_t low, room; } Limits;

INLINE bool allows(Limits limits, int64_t offset) { return offset - limits.low <= limits.room; }

static bool find_limits(const Piece *piece, bool target, int64_t size, Limits *limits) {
    int64_t before = 0, after, reach;
    if (__builtin_mul_overflow(piece->items, target ? piece->to_size : piece->from_size, &after))
        return false;
    for (const Span *axis = piece->axes; axis < piece->axes + piece->rank; axis++)
        if (__builtin_mul_overflow(axis->count - 1, target ? axis->to_step : axis->from_step, &reach) ||
            (reach < 0 ? __builtin_sub_overflow(before, reach, &before)
                       : __builtin_add_overflow(after, reach, &after)))
            return false;
    *limits = (Limits){before, size - after - before};
    return after <= size && before <= size - after;
}

INLINE void copy_runs(int64_t size, char *to, const char *from, const int64_t *places,
                      const int64_t *positions, int64_t count, int64_t to_base, int64_t from_base,
                      int64_t step) {
    for (int64_t i = 0; i < count; i++) {
        if (i + 16 < count) {
            __builtin_prefetch(to + (to_base + places[i + 16]), 1);
            __builtin_prefetch(from + (from_base + positions[i + 16] * step));
        }
        memcpy(to + (to_base + places[i]), from + (from_base + positions[i] * step), size);
    }
}

static bool allows_all(Limits limits, const int64_t *values, int64_t count, int64_t base,
                       int64_t step) {
    bool all = true;
    for (int64_t i = 0; i < count; i++) all &= allows(limits, base + values[i] * step);
    return all;
}

bool copy_alike(Bytes source, Numbers starts, Bytes target, const int64_t *places, int64_t size) {
    if (!starts.count) return true;
    if (size < 0 || size > source.size || size > target.size ||
        !allows_all((Limits){0, source.size - size}, starts.at, starts.count, 0, 1) ||
        !allows_all((Limits){0, target.size - size}, places, starts.count, 0, 1))
        return false;
    BY_SIZE(size, copy_runs, target.at, source.at, places, starts.at, starts.count, 0, 0, 1)
    return true;
}

/* Where the row with this number in its band starts in the block. */
static int64_t row_start(const Walk *walk, int64_t position) {
    int64_t start = 0;
    for (int64_t a = walk->form->rank - 1; a > 0; a--) {
        int64_t extent = least(walk->form->axes[a].extent, walk->form->axes[a].length);
        start += position % extent * walk->from_steps[a], position /= extent;
    }
    return start + position * walk->from_steps[0];
}

INLINE void join_channels(int channels, char *restrict to, const char *restrict from, int64_t count,
                          int64_t plane) {
    for (int64_t i = 0; i < count; i++)
        for (int j = 0; j < channels; j++) to[i * channels + j] = from[j * plane + i];
}

#ifdef __x86_64__
#define SHUFFLES __attribute__((target("avx2")))
#define CAN_SHUFFLE __builtin_cpu_supports("avx2")
#else
#define SHUFFLES
#define CAN_SHUFFLE true
#endif

SHUFFLES static void join_pixels(int channels, char *to, const char *from, int64_t count, int64_t plane) {
    if (channels == 2) join_channels(2, to, from, count, plane);
    else if (channels == 3) join_channels(3, to, from, count, plane);
    else join_channels(4, to, from, count, plane);
}

/* One row of a link that stands for all the channels of its pixels. Moving those a byte at a time
 * would take a third as long as inflating them. Short lines are joined together, and then cut. */
static void move_pixels(const Walk *walk, const Piece *piece, int64_t to, int64_t from, int64_t ahead) {
    int64_t channels = walk->link->width;
    Span inner = piece->axes[0], outer = piece->rank > 1 ? piece->axes[1] : (Span){.count = 1};
    if (!CAN_SHUFFLE || piece->rank < 1 || piece->rank > 2 || piece->items * piece->to_size != 1 ||
        inner.from_step != 1 || inner.to_step != channels ||
        (piece->rank > 1 && outer.from_step != inner.count)) {
        for (int j = 0; j < channels; j++)
            move(walk, piece, piece->rank, to + j, from + j * walk->packed, ahead);
        return;
    }
    char pixels[4096], *target = walk->target->memory.at + to;
    int64_t size = inner.count * channels, lines = sizeof pixels / size;
    for (int64_t first = 0; first < outer.count; first += most(1, lines)) {
        int64_t count = least(most(1, lines), outer.count - first);
        char *line = target + first * outer.to_step;
        const char *source = walk->source.at + from + first * inner.count;
        join_pixels(channels, lines ? pixels : line, source, count * inner.count, walk->packed);
        for (int64_t j = 0; lines && j < count; j++, line += outer.to_step) {
            __builtin_prefetch((char *)((uintptr_t)line + ahead + size), 1);
            memcpy(line, pixels + j * size, size);
        }
    }
}

/* The same piece of each of the link's rows. */
static bool move_rows(const Walk *walk, const Piece *piece, Limits from, Limits to) {
    const int64_t *positions = walk->target->positions.at + walk->link->first;
    const int64_t *places = walk->target->places.at + walk->link->first;
    int64_t count = walk->link->stop - walk->link->first;
    bool simple = walk->link->mode == FROM_SLAB || walk->form->rank < 2;
    int64_t step = walk->link->mode == FROM_SLAB ? 1 : walk->form->rank ? walk->from_steps[0] : 0;
    if (!allows_all(to, places, count, piece->to, 1)) return false;
    int64_t more = walk->link->mode == FROM_SLAB ? most(0, walk->link->width - 1) : 0;
    if (more > 3) return false;
    if (simple && !piece->rank && !casts(walk) && !more) {
        if (!allows_all(from, positions, count, piece->from, step)) return false;
        BY_SIZE(piece->items * piece->from_size, copy_runs, walk->target->memory.at, walk->source.at,
                places, positions, count, piece->to, piece->from, step)
        return true;
    }
    for (int64_t i = 0; i < count; i++) {
        int64_t start = piece->from + (simple ? positions[i] * step : row_start(walk, positions[i]));
        int64_t ahead = i + 2 < count ? places[i + 2] - places[i] : 0;
        int64_t place = piece->to + places[i];
        if (!allows(from, start) || !allows(from, start + more * walk->packed) || !allows(to, place + more))
            return false;
        if (more) move_pixels(walk, piece, place, start, ahead);
        else move(walk, piece, piece->rank, place, start, ahead);
    }
    return true;
}

/* ---- Finding the pieces ---- */

/* Axes that follow each other on both sides become one. False if the piece is unsound. */
static bool describe(const Walk *walk, const int64_t *choice, int64_t place, Piece *piece) {
    int64_t count = walk->form->axes_count;
    piece->zero = false;
    for (int a = 0; a < count; a++) piece->zero |= walk->spans[a][choice[a]].zero;
    piece->from = walk->link->at, piece->to = place, piece->items = 1, piece->rank = 0;
    piece->to_size = walk->form->to_size;
    piece->from_size =
        piece->zero || walk->link->mode == FROM_SLAB ? piece->to_size : walk->form->from_size;
    while (count--) {
        int a = walk->order[count];
        Span span = walk->spans[a][choice[a]], *last = piece->axes + most(0, piece->rank - 1);
        piece->from += span.from * walk->from_steps[a], piece->to += span.to * walk->to_steps[a];
        span.to_step *= walk->to_steps[a];
        span.from_step = piece->zero ? span.to_step : span.from_step * walk->from_steps[a];
        int64_t *joined = NULL;
        if (span.count == 1) continue;
        if (!span.to_step) return false;
        if (!piece->rank) {
            if (span.from_step == piece->items * piece->from_size &&
                span.to_step == piece->items * piece->to_size)
                joined = &piece->items;
        } else if (span.from_step == last->count * last->from_step &&
                   span.to_step == last->count * last->to_step)
            joined = &last->count;
        if (!joined) piece->axes[piece->rank++] = span;
        else if (__builtin_mul_overflow(*joined, span.count, joined)) return false;
    }
    return true;
}

/* Moves the piece of every choice of one span along each axis. */
static bool move_pieces(const Walk *walk, int64_t place) {
    int64_t choice[MOST_AXES], count = walk->form->axes_count, mode = walk->link->mode;
    for (int a = 0; a < count; choice[a++] = 0)
        if (!walk->counts[a]) return true;
    for (int64_t at = 0; at >= 0;) {
        Piece piece;
        Limits from = {0, UINT64_MAX}, to;
        if (!describe(walk, choice, place, &piece) ||
            !find_limits(&piece, true, walk->target->memory.size, &to) ||
            !(piece.zero || find_limits(&piece, false, walk->source.size, &from)))
            return false;
        if (mode == ROWS || mode == FROM_SLAB ? !move_rows(walk, &piece, from, to)
                                              : !allows(from, piece.from) || !allows(to, piece.to) ||
                                                    !move(walk, &piece, piece.rank, piece.to, piece.from, 0))
            return false;
        for (at = count - 1; at >= 0; choice[walk->order[at--]] = 0)
            if (++choice[walk->order[at]] < walk->counts[walk->order[at]]) break;
    }
    return true;
}

INLINE int64_t last_of(const Stretch *stretch) {
    return stretch->first + (stretch->count - 1) * stretch->step;
}

/* What a selection takes from the positions `low` up to `high`. Gives the number of spans. */
static int64_t meet_selection(const Stretch *stretch, const Stretch *end, int64_t low, int64_t high,
                              Span *spans) {
    for (const Stretch *above = end; stretch < above;) {
        const Stretch *middle = stretch + (above - stretch) / 2;
        if (last_of(middle) < low) stretch = middle + 1;
        else above = middle;
    }
    int64_t count = 0;
    for (; stretch < end && stretch->first < high; stretch++) {
        int64_t step = most(1, stretch->step);
        int64_t skipped = stretch->first < low ? (low - stretch->first + step - 1) / step : 0;
        int64_t stop = least(stretch->count, (high - stretch->first + step - 1) / step);
        if (stop - skipped > 0)
            spans[count++] = (Span){stretch->first + skipped * step - low,
                                    stretch->placed + skipped * stretch->place_step, stop - skipped,
                                    step, stretch->place_step};
    }
    return count;
}

/* What a box takes. A block at the edge of its part also fills what the box has beyond it. */
static int64_t meet_box(int64_t start, int64_t stop, int64_t low, const Axis *axis, bool zero,
                        Span *spans) {
    int64_t count = 0, high = least(low + axis->extent, axis->length);
    int64_t first = most(start, low), beyond = most(start, high);
    Span found[] = {{0, 0, low ? 0 : least(stop, 0) - start, 0, 1, zero},
                    {first - low, first - start, least(stop, high) - first, 1, 1, false},
                    {high - 1 - low, beyond - start, high < axis->length ? 0 : stop - beyond, 0, 1, zero}};
    for (int i = 0; i < 3; i++)
        if (found[i].count > 0) spans[count++] = found[i];
    return count;
}

static bool place_boxes(Walk *walk) {
    const Form *form = walk->form;
    for (int64_t i = walk->link->first; i < walk->link->stop; i++) {
        const int64_t *start = walk->target->positions.at + 2 * form->rank * i;
        const int64_t *stop = start + form->rank;
        for (int64_t at = form->axes_count, step = form->to_size; at--;) {
            int a = walk->order[at];
            walk->to_steps[a] = step;
            step *= a < form->rank ? stop[a] - start[a] : form->axes[a].cell;
            if (a < form->rank)
                walk->counts[a] = meet_box(start[a], stop[a], walk->origins[a], &form->axes[a],
                                           walk->link->mode == BOXES, walk->spans[a]);
        }
        if (!move_pieces(walk, walk->target->places.at[i])) return false;
    }
    return true;
}

/* In a slab, what a chunk gives to a row lies end to end. Gives that piece's length on this axis. */
static int64_t close_up(Span *spans, int64_t count, bool target) {
    int64_t total = 0;
    for (Span *span = spans; span < spans + count; total += span++->count)
        if (target) span->to = total, span->to_step = 1;
        else span->from = total, span->from_step = 1;
    return total;
}

static bool place_block(Walk *walk, const Stretch *stretches, Span *room) {
    const Form *form = walk->form;
    const Link *link = walk->link;
    bool boxes = link->mode == BOXES || link->mode == REPEATING_BOXES;
    bool whole = link->mode == BAND || link->mode == SLAB;
    int64_t step = form->to_size, packed = form->to_size, row_step = link->width;
    for (int a = 0; a < form->axes_count; a++) walk->order[a] = a;
    for (int a = form->axes_count; a--;) {
        const Axis *axis = &form->axes[a];
        int64_t low = link->number / axis->grid_step % ((axis->length - 1) / axis->extent + 1);
        low = walk->origins[a] = low * axis->extent;
        int64_t high = least(low + axis->extent, axis->length);
        if (boxes) walk->order[axis->file_axis] = a;
        walk->spans[a] = room, walk->from_steps[a] = axis->from_step;
        if (a < form->rank) {
            *room = (Span){0, 0, whole ? high - low : 1, 1, 1};
            walk->counts[a] = room->count > 0, walk->to_steps[a] = row_step, room += 3;
            row_step *= least(axis->extent, axis->length);
            continue;
        }
        walk->counts[a] = meet_selection(stretches + axis->first, stretches + axis->stop, low, high, room);
        walk->to_steps[a] = step, step *= axis->cell;
        if (link->mode == SLAB || link->mode == FROM_SLAB) {
            (link->mode == SLAB ? walk->to_steps : walk->from_steps)[a] = packed;
            packed *= close_up(room, walk->counts[a], link->mode == SLAB);
        }
        room += walk->counts[a];
    }
    walk->packed = packed;
    return boxes ? place_boxes(walk) : move_pieces(walk, link->place);
}

/* Gives how many spans its axes can have, or -1. */
static int64_t check_form(const Form *form, int64_t numbers) {
    numbers -= sizeof(Form) / 8;
    if (numbers < 0 || form->axes_count > MOST_AXES || form->rank < 0 ||
        form->rank > form->axes_count || form->from_size < 1 || form->to_size < 1 ||
        (numbers -= form->axes_count * (sizeof(Axis) / 8)) < 0)
        return -1;
    int64_t spans = 3 * form->rank, stretches = numbers / (sizeof(Stretch) / 8);
    bool seen[MOST_AXES] = {0};
    for (const Axis *axis = form->axes; axis < form->axes + form->axes_count; axis++) {
        if (axis->length < 1 || axis->extent < 1 || axis->grid_step < 1 || axis->first < 0 ||
            axis->first > axis->stop || axis->stop > stretches || axis->file_axis < 0 ||
            axis->file_axis >= form->axes_count || seen[axis->file_axis])
            return -1;
        seen[axis->file_axis] = true, spans += axis->stop - axis->first;
    }
    return spans;
}

bool place_link(const Link *link, Bytes source, const Target *target) {
    if (link->form < 0 || link->form > target->forms.count || link->mode < ROWS ||
        link->mode > FROM_SLAB || link->first < 0 || link->stop < link->first ||
        link->stop > target->places.count)
        return false;
    Walk walk;
    const Form *form = walk.form = (const Form *)(target->forms.at + link->form);
    walk.link = link, walk.source = source, walk.target = target;
    int64_t spans = check_form(form, target->forms.count - link->form);
    bool boxes = link->mode == BOXES || link->mode == REPEATING_BOXES;
    bool moved = target->listing || link->mode == FROM_SLAB; /* Any cast is made elsewhere. */
    if (spans < 0 || link->stop * (boxes ? 2 * form->rank : 1) > target->positions.count ||
        (target->listing && !boxes) || !find_cast(moved ? 0 : form->cast, &walk.cast))
        return false;
    if (casts(&walk) ? walk.cast.from_size != form->from_size || walk.cast.to_size != form->to_size
                     : !moved && form->from_size != form->to_size)
        return false;
    Span few[FEW_SPANS], *room = spans <= FEW_SPANS ? few : malloc(spans * sizeof *room);
    bool done = room && place_block(&walk, (const Stretch *)(form->axes + form->axes_count), room);
    if (room != few) free(room);
    return done;
}
