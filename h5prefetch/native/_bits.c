/* The bitshuffle library's transposition takes three times as long as a chunk's LZ4 does.
 * This goes over a block once, in a loop that compilers turn into vector code.
 */
#include "_bits.h"

#include "_place.h"

/* Exchanges the bits of `mask` in `high` with those `shift` places up in `low`. */
static inline void swap_bits(uint8_t *low, uint8_t *high, int shift, uint8_t mask) {
    uint8_t moved = ((*low >> shift) ^ *high) & mask;
    *high ^= moved;
    *low ^= moved << shift;
}

void join_bits(char *restrict to, const char *restrict from, int64_t length) {
    for (int64_t i = 0; i < length; i++) {
        /* A square of 8 by 8 bits is transposed by swapping corners of 4, then 2, then 1. */
        uint8_t rows[8];
        for (int r = 0; r < 8; r++) rows[r] = from[r * length + i];
        for (int r = 0; r < 4; r++) swap_bits(rows + r, rows + r + 4, 4, 0x0f);
        for (int r = 0; r < 4; r++) swap_bits(rows + r + (r & 2), rows + r + (r & 2) + 2, 2, 0x33);
        for (int r = 0; r < 8; r += 2) swap_bits(rows + r, rows + r + 1, 1, 0x55);
        for (int r = 0; r < 8; r++) to[8 * i + r] = rows[r];
    }
}

INLINE void interleave(int64_t size, char *restrict to, const char *restrict from, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        for (int64_t byte = 0; byte < size; byte++) to[i * size + byte] = from[byte * count + i];
}

void join_bytes(char *restrict to, const char *restrict from, int64_t count, int64_t size) {
    BY_SIZE(size, interleave, to, from, count)
}
