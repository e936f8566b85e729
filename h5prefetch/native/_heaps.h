#include <stdint.h>

/* A stretch of one heap. `kernel.py` explains the members. */
typedef struct { int64_t place, length, offset, first, stop, left; } Stretch;

#define LARGEST_OBJECT ((int64_t)1 << 56)

/* The stretch lies inside `data`, its range inside the arrays, and its offset inside a file. */
void walk_heap(const unsigned char *data, Stretch *stretch, const int64_t *indexes, int64_t *starts,
               int64_t *sizes);
