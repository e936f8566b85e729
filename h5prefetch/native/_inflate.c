/* Inflates four zlib streams (RFC 1950 and 1951) at once on one thread.
 *
 * Noisy data, such as images and measurements, deflates to an unpredictable mix of literals and
 * short matches. A library spends its time there waiting: for each table lookup, and after each
 * mispredicted branch. Here a step has no branch that depends on the mix, and the steps of four
 * streams are interleaved so that their waits overlap.
 *
 * This is only a shortcut. It gives up on whatever is damaged, unusual or slow for it, and
 * libdeflate then has the last word. No access leaves the stream's own two buffers.
 */
#include "_inflate.h"

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define TUNED __attribute__((target("avx2,bmi,bmi2")))
#define HAS __builtin_cpu_supports
#define CAN_RUN_TUNED (HAS("avx2") && HAS("bmi") && HAS("bmi2"))
#define RARELY(condition) __builtin_expect(!!(condition), 0)
#define UNROLLED(i, count) _Pragma("GCC unroll 8") for (int i = 0; i < count; i++)

enum { LANES = 4, SYMBOL_BITS = 10, DISTANCE_BITS = 8, LONGEST_CODE = 15 };
enum { END_OF_BLOCK = 256, FIRST_LENGTH = 257, LENGTHS = 29, DISTANCES = 30 };
/* A quick step takes up to so many literals, and then perhaps one match of up to so many bytes. */
enum { MANY_LITERALS = 4, FEW_LITERALS = 2, SHORT_MATCH = 16 };
enum { PEEK_BITS = 57, MATCH_BITS = SYMBOL_BITS + DISTANCE_BITS + 13 };
_Static_assert((MANY_LITERALS + 1) * SYMBOL_BITS <= PEEK_BITS, "one load must cover the lookups");

/* A canonical Huffman code: how many words have each length, and their symbols in order. */
typedef struct { uint16_t counts[LONGEST_CODE + 1], symbols[288]; } Code;

/* What the next bits mean. A match takes no bits and no room when it is read as a literal, nor a
 * literal as a match, so a quick step need not ask which it has. */
typedef union {
    struct { uint8_t literal_bits, is_literal, match_bits, value; };
    uint32_t all;
} Symbol;
typedef union {
    struct { uint8_t bits, code_bits; uint16_t base; };
    uint32_t all;
} Distance;
/* Stands for what the table cannot hold. So does a Distance of 0. Both fail the quick step. */
static const Symbol HARD = {{.value = UINT8_MAX}};

typedef struct {
    Symbol symbols[1 << SYMBOL_BITS];
    Distance distances[1 << DISTANCE_BITS];
    uint64_t at, quick_end, end; /* Addresses in the input, in bits. `at` may pass `end`. */
    uint8_t *first, *to, *quick_last, *last;
    int64_t careful_steps;
    bool final_block;
    Stream *stream;
    Code symbol_code, distance_code;
} Lane;

/* ---- bits ---- */

INLINE uint64_t low(uint64_t bits, unsigned count) { return bits & ((1ull << count) - 1); }

INLINE uint64_t load(uint64_t at, size_t bytes) {
    uint64_t word = 0;
    memcpy(&word, (const void *)(at / 8), bytes);
    return word >> at % 8;
}

/* Past the end of the input there are zeros. */
INLINE uint64_t peek(const Lane *lane) {
    if (lane->at + 64 <= lane->end) return load(lane->at, 8);
    return lane->at < lane->end ? load(lane->at, lane->end / 8 - lane->at / 8) : 0;
}

INLINE unsigned take(Lane *lane, unsigned count) {
    unsigned value = low(peek(lane), count);
    lane->at += count;
    return value;
}

/* ---- codes ---- */

INLINE unsigned length_extra(unsigned n) { return n < 8 || n == 28 ? 0 : n / 4 - 1; }
INLINE unsigned distance_extra(unsigned n) { return n < 4 ? 0 : n / 2 - 1; }

INLINE unsigned length_base(unsigned n) {
    return n == 28 ? 258 : 3 + (n < 8 ? n : (4 + n % 4) << length_extra(n));
}

INLINE unsigned distance_base(unsigned n) {
    return 1 + (n < 4 ? n : (2 + n % 2) << distance_extra(n));
}

/* False unless the code is complete, so that any bits start with exactly one of its words. */
TUNED static bool make_code(Code *code, const uint8_t *lengths, int count) {
    int next[LONGEST_CODE + 1], used = 0, room = 1;
    memset(code->counts, 0, sizeof code->counts);
    for (int i = 0; i < count; i++) code->counts[lengths[i]]++;
    for (int bits = 1; bits <= LONGEST_CODE; bits++) {
        next[bits] = used;
        used += code->counts[bits];
        room = 2 * room - code->counts[bits];
    }
    next[0] = used;
    for (int i = 0; i < count; i++) code->symbols[next[lengths[i]]++] = i;
    return !room;
}

INLINE unsigned take_symbol(Lane *lane, const Code *code) {
    uint64_t bits = peek(lane);
    for (int length = 1, rank = 0, shorter = 0;; length++, bits >>= 1) {
        rank = 2 * rank + (bits & 1);
        if (rank < code->counts[length]) {
            lane->at += length;
            return code->symbols[shorter + rank];
        }
        rank -= code->counts[length];
        shorter += code->counts[length];
    }
}

/* Words are stored with their bits reversed, so this adds one from the top. */
INLINE unsigned next_word(unsigned word, int bits) {
    unsigned carry = 1u << (31 - __builtin_clz(low(~word, bits) | 1));
    return (word & (carry - 1)) | carry;
}

/* Tables grow a bit at a time: doubling one repeats the shorter words' entries. */
TUNED static void tabulate_symbols(Symbol *table, const Code *code) {
    struct { unsigned word, bits, n; } lengths[LENGTHS], *length = lengths;
    const uint16_t *symbol = code->symbols;
    table[0] = HARD;
    for (unsigned bits = 1, word = 0; bits <= SYMBOL_BITS; bits++) {
        memcpy(table + (1 << (bits - 1)), table, sizeof *table << (bits - 1));
        for (int left = code->counts[bits]; left--; symbol++, word = next_word(word, bits)) {
            if (*symbol < END_OF_BLOCK)
                table[word] = (Symbol){{.literal_bits = bits, .is_literal = 1, .value = *symbol}};
            else if (*symbol >= FIRST_LENGTH && *symbol < FIRST_LENGTH + LENGTHS)
                length->word = word, length->bits = bits, length++->n = *symbol - FIRST_LENGTH;
        }
    }
    while (length > lengths) {
        length--;
        unsigned extra = length_extra(length->n), base = length_base(length->n);
        if (length->bits + extra > SYMBOL_BITS || base + (1 << extra) > HARD.value) continue;
        for (unsigned rest = 0; rest < 1u << (SYMBOL_BITS - length->bits); rest++)
            table[length->word | rest << length->bits] =
                (Symbol){{.match_bits = length->bits + extra, .value = base + low(rest, extra)}};
    }
}

TUNED static void tabulate_distances(Distance *table, const Code *code) {
    const uint16_t *n = code->symbols;
    table[0].all = 0;
    for (unsigned bits = 1, word = 0; bits <= DISTANCE_BITS; bits++) {
        memcpy(table + (1 << (bits - 1)), table, sizeof *table << (bits - 1));
        for (int left = code->counts[bits]; left--; n++, word = next_word(word, bits))
            if (*n < DISTANCES)
                table[word] = (Distance){{bits + distance_extra(*n), bits, distance_base(*n)}};
    }
}

/* The lengths of a block's two codes come in a third. */
TUNED static bool take_lengths(Lane *lane, uint8_t *lengths, int count) {
    enum { MOST_BITS = 7 };
    static const uint8_t order[] = {16, 17, 18, 0, 8, 7, 9, 6, 10, 5,
                                    11, 4, 12, 3, 13, 2, 14, 1, 15};
    uint8_t own_lengths[sizeof order] = {0}, table[1 << MOST_BITS] = {0};
    Code code;
    for (int i = 0, given = 4 + take(lane, 4); i < given; i++)
        own_lengths[order[i]] = take(lane, 3);
    if (!make_code(&code, own_lengths, sizeof order)) return false;
    const uint16_t *next = code.symbols;
    for (unsigned bits = 1, word = 0; bits <= MOST_BITS; bits++) {
        memcpy(table + (1 << (bits - 1)), table, 1 << (bits - 1));
        for (int left = code.counts[bits]; left--; word = next_word(word, bits))
            table[word] = *next++;
    }
    for (int i = 0; i < count;) {
        unsigned symbol = table[low(peek(lane), MOST_BITS)];
        lane->at += own_lengths[symbol];
        if (symbol <= LONGEST_CODE) {
            lengths[i++] = symbol;
            continue;
        }
        int run = symbol == 18 ? 11 + take(lane, 7) : 3 + take(lane, symbol == 17 ? 3 : 2);
        if ((symbol == 16 && !i) || run > count - i) return false;
        memset(lengths + i, symbol == 16 ? lengths[i - 1] : 0, run);
        i += run;
    }
    return true;
}

TUNED static bool take_codes(Lane *lane, bool fixed) {
    uint8_t lengths[288 + 32];
    int symbols = 288, distances = 32;
    if (fixed) {
        for (int i = 0; i < symbols + distances; i++)
            lengths[i] = i < 144 ? 8 : i < 256 ? 9 : i < 280 ? 7 : i < 288 ? 8 : 5;
    } else {
        symbols = FIRST_LENGTH + take(lane, 5);
        distances = 1 + take(lane, 5);
        if (!take_lengths(lane, lengths, symbols + distances)) return false;
    }
    if (!make_code(&lane->symbol_code, lengths, symbols) ||
        !make_code(&lane->distance_code, lengths + symbols, distances))
        return false;
    tabulate_symbols(lane->symbols, &lane->symbol_code);
    tabulate_distances(lane->distances, &lane->distance_code);
    return true;
}

/* ---- blocks. From here on, false means that a lane has ended, well or not. ---- */

TUNED INLINE uint64_t total(__m256i vector) {
    uint32_t parts[8];
    uint64_t sum = 0;
    memcpy(parts, &vector, sizeof parts);
    for (int i = 0; i < 8; i++) sum += parts[i];
    return sum;
}

/* A row at a time. `b` gains each byte once for every byte from there to the end. */
TUNED static uint32_t adler32(const uint8_t *data, int64_t size) {
    enum { ROW = 32, MOST_ROWS = 1024, PRIME = 65521 };
    const __m256i zero = _mm256_setzero_si256(), ones = _mm256_set1_epi16(1);
    const __m256i weights =
        _mm256_set_epi8(1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16,
                        17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 32);
    uint64_t a = 1, b = 0;
    while (size >= ROW) {
        __m256i sums = zero, earlier = zero, weighted = zero;
        int64_t rows = size / ROW < MOST_ROWS ? size / ROW : MOST_ROWS;
        for (int64_t i = 0; i < rows; i++, data += ROW, size -= ROW) {
            __m256i row = _mm256_loadu_si256((const __m256i *)data);
            __m256i products = _mm256_madd_epi16(_mm256_maddubs_epi16(row, weights), ones);
            earlier = _mm256_add_epi32(earlier, sums);
            sums = _mm256_add_epi32(sums, _mm256_sad_epu8(row, zero));
            weighted = _mm256_add_epi32(weighted, products);
        }
        b = (b + ROW * (a * rows + total(earlier)) + total(weighted)) % PRIME;
        a = (a + total(sums)) % PRIME;
    }
    while (size--) b += a += *data++;
    return b % PRIME << 16 | a % PRIME;
}

static bool copy_stored_block(Lane *lane) {
    lane->at += -lane->at % 8;
    unsigned size = take(lane, 16), check = take(lane, 16);
    if ((size ^ check) != 0xffff || lane->at + 8 * size > lane->end || size > lane->last - lane->to)
        return false;
    memcpy(lane->to, (const void *)(lane->at / 8), size);
    lane->to += size, lane->at += 8 * size;
    return true;
}

static bool next_block(Lane *lane) {
    enum { STORED, FIXED, DYNAMIC };
    while (!lane->final_block) {
        lane->final_block = take(lane, 1);
        unsigned kind = take(lane, 2);
        if (kind != STORED) return kind <= DYNAMIC && take_codes(lane, kind == FIXED);
        if (!copy_stored_block(lane)) return false;
    }
    lane->at += -lane->at % 8;
    uint32_t checksum = __builtin_bswap32(take(lane, 32));
    lane->stream->done = lane->at <= lane->end && lane->to == lane->last &&
                         checksum == adler32(lane->first, lane->last - lane->first);
    return false;
}

static bool begin(Lane *lane, Stream *stream) {
    lane->stream = stream;
    lane->final_block = false;
    lane->careful_steps = 0;
    lane->at = 8 * (uint64_t)stream->from;
    lane->end = lane->at + 8 * stream->from_size;
    lane->quick_end = lane->end - 2 * 64;
    lane->to = lane->first = stream->to;
    lane->last = stream->to + stream->to_size;
    lane->quick_last = lane->last - MANY_LITERALS - SHORT_MATCH;
    unsigned header = __builtin_bswap16(take(lane, 16));
    bool deflate_without_dictionary = (header & 0x8f20) == 0x0800;
    return deflate_without_dictionary && header % 31 == 0 && next_block(lane);
}

/* ---- steps ---- */

INLINE bool copy_match(Lane *lane, unsigned length) {
    Distance known = lane->distances[low(peek(lane), DISTANCE_BITS)];
    unsigned distance = known.base + (take(lane, known.bits) >> known.code_bits);
    if (!known.all) {
        unsigned n = take_symbol(lane, &lane->distance_code);
        if (n >= DISTANCES) return false;
        distance = distance_base(n) + take(lane, distance_extra(n));
    }
    if (distance > lane->to - lane->first || length > lane->last - lane->to) return false;
    uint8_t *to = lane->to, *from = to - distance, *end = lane->to += length;
    if (distance == 1)
        memset(to, *from, length);
    else if (distance >= 8 && lane->last - end >= 8)
        for (; to < end; to += 8, from += 8) memcpy(to, from, 8);
    else
        while (to < end) *to++ = *from++;
    return true;
}

/* Any one symbol. A stream that needs many of these steps is better left to the library. */
TUNED static __attribute__((noinline)) bool careful_step(Lane *lane) {
    if (lane->at >= lane->end || ++lane->careful_steps > 1024 + (lane->to - lane->first) / 32)
        return false;
    Symbol known = lane->symbols[low(peek(lane), SYMBOL_BITS)];
    if (known.match_bits) {
        lane->at += known.match_bits;
        return copy_match(lane, known.value);
    }
    unsigned symbol = take_symbol(lane, &lane->symbol_code), n = symbol - FIRST_LENGTH;
    if (symbol == END_OF_BLOCK) return next_block(lane);
    if (symbol > END_OF_BLOCK)
        return n < LENGTHS && copy_match(lane, length_base(n) + take(lane, length_extra(n)));
    if (lane->to == lane->last) return false;
    *lane->to++ = symbol;
    return true;
}

/* Steps all lanes until one needs a careful step, and returns that one. Each stage goes through
 * all lanes before the next, since a processor does not look far enough ahead to mix them itself.
 * Bytes that are written past a lane's `to` are overwritten later. */
INLINE Lane *quick_steps(Lane *lanes, int count, int literals) {
    for (;;) {
        uint64_t bits[LANES];
        uint8_t *to[LANES];
        Symbol sums[LANES];
        const Symbol *next[LANES];
        UNROLLED(i, count) {
            Lane *lane = &lanes[i];
            if (RARELY(lane->at > lane->quick_end || lane->to > lane->quick_last)) return lane;
            bits[i] = load(lane->at, 8), sums[i].all = 0;
        }
        UNROLLED(i, count) to[i] = lanes[i].to;
        UNROLLED(place, literals) UNROLLED(i, count) {
            uint32_t symbol = lanes[i].symbols[low(bits[i], SYMBOL_BITS)].all;
            bits[i] >>= symbol % 64, sums[i].all += symbol, to[i][place] = symbol >> 24;
        }
        UNROLLED(i, count) {
            next[i] = &lanes[i].symbols[low(bits[i], SYMBOL_BITS)];
            lanes[i].to = to[i] += sums[i].is_literal;
            uint64_t at = lanes[i].at += sums[i].literal_bits;
            if (literals * SYMBOL_BITS + MATCH_BITS > PEEK_BITS) bits[i] = load(at, 8);
            bits[i] >>= next[i]->match_bits;
        }
        UNROLLED(i, count) {
            Lane *lane = &lanes[i];
            uint32_t if_match = next[i]->is_literal - 1, length = next[i]->value & if_match;
            Distance known = {.all = lane->distances[low(bits[i], DISTANCE_BITS)].all & if_match};
            uint64_t distance = known.base + (low(bits[i], known.bits) >> known.code_bits);
            if (RARELY(length > SHORT_MATCH) || RARELY(length > distance) ||
                RARELY(distance > (uint64_t)(to[i] - lane->first)))
                return lane;
            lane->to = to[i] + length, lane->at += next[i]->match_bits + known.bits;
            uint8_t match[SHORT_MATCH];
            memcpy(match, to[i] - distance, SHORT_MATCH);
            memcpy(to[i], match, SHORT_MATCH);
        }
    }
}

INLINE Lane *run_until_one_ends(Lane *lanes, int count, int literals) {
    Lane *lane;
    do lane = quick_steps(lanes, count, literals);
    while (careful_step(lane));
    return lane;
}

/* The counts are constants, so that the loops unroll into registers. */
TUNED static Lane *run(Lane *lanes, int count, bool few_matches) {
    if (count == 1) return run_until_one_ends(lanes, 1, FEW_LITERALS);
    if (count < LANES) return run_until_one_ends(lanes, 2, FEW_LITERALS);
    if (few_matches) return run_until_one_ends(lanes, LANES, MANY_LITERALS);
    return run_until_one_ends(lanes, LANES, FEW_LITERALS);
}

/* Data that shrinks to a third has long matches, which a library always does better. */
static bool is_suitable(const Stream *stream) {
    return stream->from_size >= 256 && stream->to_size >= 256 &&
           3 * stream->from_size > stream->to_size;
}

void inflate_together(Stream *streams, int64_t count, bool few_matches) {
    int64_t left = 0;
    for (int64_t i = 0; i < count; i++) left += is_suitable(&streams[i]);
    left -= left % LANES;
    if (!left || !CAN_RUN_TUNED) return;
    Lane lanes[LANES];
    for (int busy = 0;;) {
        for (; busy < LANES && left; streams++)
            if (is_suitable(streams)) left--, busy += begin(&lanes[busy], streams);
        if (!busy) return;
        Lane *ended = run(lanes, busy, few_matches);
        if (ended != &lanes[--busy]) *ended = lanes[busy];
    }
}

#else
/* It has been measured on no other processor. */
void inflate_together(Stream *streams, int64_t count, bool few_matches) {}
#endif
