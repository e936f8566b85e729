#include <stdint.h>

/* Undoes bitshuffle on one byte of each element: eight planes of `length` bytes, which each hold
 * one bit of every element, become `8 * length` bytes. */
void join_bits(char *restrict to, const char *restrict from, int64_t length);

/* Undoes HDF5's shuffle: `size` planes, which each hold one byte of `count` elements. */
void join_bytes(char *restrict to, const char *restrict from, int64_t count, int64_t size);
