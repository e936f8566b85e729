#include <stdint.h>

uint64_t checksum(const char *data, int64_t size, uint64_t seed);
