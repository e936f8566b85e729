#include <stdint.h>

uint64_t checksum(const char *data, int64_t size, uint64_t seed);

/* The same for a run of 4 KiB or more, in parts. All but the last are a multiple of 64 bytes. */
enum { LANES = 8 };
typedef struct { uint64_t keys[LANES], sums[LANES], products[LANES]; } Folded;
void start_checksum(Folded *folded, uint64_t seed);
void add_to_checksum(Folded *folded, const char *part, int64_t size);
uint64_t end_checksum(const Folded *folded, const char *data, int64_t size, uint64_t seed);
