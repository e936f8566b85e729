/* XXH64, after its specification. That is slower than memory, so long runs are folded first. */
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

static uint64_t xxh64(const char *data, int64_t size, uint64_t seed) {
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

/* After the NH hash of UMAC and XXH3: each lane sums its words, and the products of their halves
 * under a key that differs from word to word. */
#define ROUND_BYTES (8 * LANES)
#define LONG_BYTES 4096

static void fold(Folded *to, const char *data, const char *end) {
    for (; data < end; data += ROUND_BYTES)
        for (int i = 0; i < LANES; i++) {
            uint64_t word = word_at(data + 8 * i, 8), keyed = word ^ (to->keys[i] += P1);
            to->sums[i] += word, to->products[i] += (keyed & UINT32_MAX) * (keyed >> 32);
        }
}

#ifdef __x86_64__
#include <immintrin.h>

/* The same, since compilers do not find this multiplication. */
__attribute__((target("avx2"))) static void wide_fold(Folded *to, const char *data, const char *end) {
    __m256i all[6];
    memcpy(all, to, sizeof all);
    for (; data < end; data += ROUND_BYTES)
        for (int i = 0; i < 2; i++) {
            __m256i words = _mm256_loadu_si256((const __m256i *)data + i);
            all[i] = _mm256_add_epi64(all[i], _mm256_set1_epi64x(P1));
            __m256i keyed = words ^ all[i], high = _mm256_srli_epi64(keyed, 32);
            all[2 + i] = _mm256_add_epi64(all[2 + i], words);
            all[4 + i] = _mm256_add_epi64(all[4 + i], _mm256_mul_epu32(keyed, high));
        }
    memcpy(to, all, sizeof all);
}
#define FOLD (__builtin_cpu_supports("avx2") ? wide_fold : fold)
#else
#define FOLD fold
#endif

void start_checksum(Folded *folded, uint64_t seed) {
    *folded = (Folded){0};
    for (int i = 0; i < LANES; i++) folded->keys[i] = mixed(seed, i + 1);
}

void add_to_checksum(Folded *folded, const char *data, int64_t size) {
    FOLD(folded, data, data + size - size % ROUND_BYTES);
}

uint64_t end_checksum(const Folded *folded, const char *data, int64_t size, uint64_t seed) {
    int64_t rest = size % ROUND_BYTES;
    return xxh64(data + size - rest, rest, xxh64((const char *)folded, sizeof *folded, seed + size));
}

uint64_t checksum(const char *data, int64_t size, uint64_t seed) {
    if (size < LONG_BYTES) return xxh64(data, size, seed);
    Folded folded;
    start_checksum(&folded, seed);
    add_to_checksum(&folded, data, size);
    return end_checksum(&folded, data, size, seed);
}
