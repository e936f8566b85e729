/* Follows the chain of objects in one of HDF5's global heaps. */
#include "_heaps.h"

#define HEADER_BYTES 16
#define ENDED ((int64_t)1 << 62)

static uint64_t little_endian(const unsigned char *bytes, int count) {
    uint64_t value = 0;
    for (int i = 0; i < count; i++) value |= (uint64_t)bytes[i] << 8 * i;
    return value;
}

/* The position of `index` in a sorted range, or -1. */
static int64_t position_of(int64_t index, const int64_t *indexes, int64_t low, int64_t high) {
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        if (indexes[middle] == index) return middle;
        if (indexes[middle] < index) low = middle + 1;
        else high = middle;
    }
    return -1;
}

void walk_heap(const unsigned char *data, Stretch *stretch, const int64_t *indexes, int64_t *starts,
               int64_t *sizes) {
    Stretch s = *stretch;
    int64_t at = 0;
    while (s.left > 0 && at <= s.length - HEADER_BYTES) {
        const unsigned char *header = data + s.place + at;
        uint64_t index = little_endian(header, 2), size = little_endian(header + 8, 8);
        if (!index || size > (uint64_t)LARGEST_OBJECT) {
            at = ENDED - s.offset;
            break;
        }
        at += HEADER_BYTES;
        int64_t found = position_of(index, indexes, s.first, s.stop);
        if (found >= 0 && starts[found] < 0) {
            starts[found] = s.offset + at;
            sizes[found] = size;
            s.left--;
        }
        at += (size + 7) & ~(uint64_t)7;
    }
    stretch->offset = s.offset + at;
    stretch->left = s.left;
}
