#pragma once
#include <stdbool.h>
#include <stdint.h>

typedef struct { char *at; int64_t size; } Bytes;
typedef struct { const int64_t *at; int64_t count; } Numbers;

/* `records.py` explains these. */
enum { ROWS, BOXES, REPEATING_BOXES, BAND, SLAB, FROM_SLAB };
typedef struct { int64_t chunk, at, form, number, mode, first, stop, place, width, last; } Link;

/* Takes runs in place of a copy, when the source is a file. */
typedef struct Listing {
    int64_t *lines; /* Four of `room` numbers each: links, offsets, sizes and places. */
    int64_t room, count, link;
    bool (*flush)(struct Listing *);
} Listing;

typedef struct {
    Numbers forms, positions, places;
    Bytes memory;
    Listing *listing;
} Target;

/* False if the link is unsound or would leave a buffer, or if a flush fails. */
bool place_link(const Link *link, Bytes source, const Target *target);

/* Runs of one size. False if one would leave its buffer. */
bool copy_alike(Bytes source, Numbers starts, Bytes target, const int64_t *places, int64_t size);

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
#define INLINE static inline __attribute__((always_inline))
