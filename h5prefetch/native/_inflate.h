#include <stdbool.h>
#include <stdint.h>

typedef struct {
    const uint8_t *from;
    uint8_t *to;
    int64_t from_size, to_size;
    bool done; /* All of `to` is filled, and matches the stream's checksum. */
} Stream;

/* Inflates the zlib streams that suit it, and leaves the rest. `few_matches` only changes speed. */
void inflate_together(Stream *streams, int64_t count, bool few_matches);
