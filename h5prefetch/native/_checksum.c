/* XXH64, after its specification. It is about as fast as memory, on any processor. */
#include "_checksum.h"

#include <string.h>

static const uint64_t P1 = 0x9E3779B185EBCA87, P2 = 0xC2B2AE3D27D4EB4F, P3 = 0x165667B19E3779F9,
                      P4 = 0x85EBCA77C2B2AE63, P5 = 0x27D4EB2F165667C5;

static inline uint64_t turned(uint64_t value, int bits) { return value << bits | value >> (64 - bits); }

static inline uint64_t mixed(uint64_t sum, uint64_t word) { return turned(sum + word * P2, 31) * P1; }

static inline uint64_t word_at(const char *at, int size) {
    uint64_t word = 0;
    memcpy(&word, at, size);
    return word;
}

uint64_t checksum(const char *data, int64_t size, uint64_t seed) {
    const char *end = data + size;
    uint64_t sum = seed + P5;
    if (size >= 32) {
        uint64_t a = seed + P1 + P2, b = seed + P2, c = seed, d = seed - P1;
        for (; end - data >= 32; data += 32) {
            a = mixed(a, word_at(data, 8)), b = mixed(b, word_at(data + 8, 8));
            c = mixed(c, word_at(data + 16, 8)), d = mixed(d, word_at(data + 24, 8));
        }
        uint64_t lanes[] = {a, b, c, d};
        sum = turned(a, 1) + turned(b, 7) + turned(c, 12) + turned(d, 18);
        for (int i = 0; i < 4; i++) sum = (sum ^ mixed(0, lanes[i])) * P1 + P4;
    }
    sum += size;
    for (; end - data >= 8; data += 8) sum = turned(sum ^ mixed(0, word_at(data, 8)), 27) * P1 + P4;
    for (; end - data >= 4; data += 4) sum = turned(sum ^ word_at(data, 4) * P1, 23) * P2 + P3;
    for (; data < end; data++) sum = turned(sum ^ word_at(data, 1) * P5, 11) * P1;
    sum = (sum ^ sum >> 33) * P2;
    sum = (sum ^ sum >> 29) * P3;
    return sum ^ sum >> 32;
}
