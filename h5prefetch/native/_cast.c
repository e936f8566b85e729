/* Casts numbers and swaps their bytes, with NumPy's results.
 *
 * Floats become no integers here: what an overflow gives is NumPy's to say.
 */
#include "_cast.h"

#include <string.h>

#define INLINE static inline __attribute__((always_inline))

INLINE float float_of(uint32_t bits) { return (union { uint32_t u; float f; }){.u = bits}.f; }
INLINE uint32_t bits_of(float value) { return (union { float f; uint32_t u; }){.f = value}.u; }
INLINE uint32_t either(bool first, uint32_t a, uint32_t b) { return (a & -first) | (b & ~-first); }

/* Both have no branch, so that they become vector code. A float addition does the rounding. */
INLINE float widened(uint16_t half) {
    uint32_t size = (half & 0x7fffu) << 13, normal = size + (112u << 23);
    uint32_t tiny = bits_of(float_of(normal + (1u << 23)) - 0x1p-14f);
    uint32_t bits = either(size < 1u << 23, tiny, normal);
    return float_of(either(size >= 31u << 23, size | 255u << 23, bits) | (half & 0x8000u) << 16);
}

INLINE uint16_t halved(float value) {
    int32_t size = bits_of(value) & 0x7fffffff;
    uint32_t tiny = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
    uint32_t normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    uint32_t huge = either(size > 255 << 23, 0x7e00, 0x7c00);
    uint32_t bits = either(size >= 143 << 23, huge, either(size < 113 << 23, tiny, normal));
    return bits | (bits_of(value) >> 16 & 0x8000);
}

#define LOOP(From, To, result, to_step, from_step)                  \
    for (int64_t i = 0; i < count; i++) {                           \
        From x;                                                     \
        memcpy(&x, from + i * (int64_t)(from_step), sizeof x);      \
        To y = result;                                              \
        memcpy(to + i * (int64_t)(to_step), &y, sizeof y);          \
    }
#define CONVERT(name, From, To, result)                                                       \
    static void name(char *restrict to, int64_t to_step, const char *restrict from,           \
                     int64_t from_step, int64_t count) {                                      \
        if (to_step == sizeof(To) && from_step == sizeof(From))                               \
            LOOP(From, To, result, sizeof(To), sizeof(From))                                  \
        else LOOP(From, To, result, to_step, from_step)                                       \
    }

#define TO_FLOATS(name, From, value)                     \
    CONVERT(name##_b1, From, uint8_t, (value) != 0)      \
    CONVERT(name##_f2, From, uint16_t, halved(value))    \
    CONVERT(name##_f4, From, float, value)               \
    CONVERT(name##_f8, From, double, value)
#define TO_ALL(name, From, value)                        \
    TO_FLOATS(name, From, value)                         \
    CONVERT(name##_1, From, uint8_t, value)              \
    CONVERT(name##_2, From, uint16_t, value)             \
    CONVERT(name##_4, From, uint32_t, value)             \
    CONVERT(name##_8, From, uint64_t, value)

TO_ALL(b1, uint8_t, x != 0)
TO_ALL(i1, int8_t, x) TO_ALL(i2, int16_t, x) TO_ALL(i4, int32_t, x) TO_ALL(i8, int64_t, x)
TO_ALL(u1, uint8_t, x) TO_ALL(u2, uint16_t, x) TO_ALL(u4, uint32_t, x) TO_ALL(u8, uint64_t, x)
TO_FLOATS(f2, uint16_t, widened(x)) TO_FLOATS(f4, float, x)
/* By way of a float, a double would be rounded twice. */
CONVERT(f8_b1, double, uint8_t, x != 0) CONVERT(f8_f4, double, float, x)

/* In the order of the types in `records.py`. */
enum { TYPES = 12 };
static const int SIZES[TYPES] = {1, 2, 4, 8, 1, 2, 4, 8, 1, 2, 4, 8};
#define FLOATS(name) name##_b1, name##_f2, name##_f4, name##_f8
#define INTEGERS(name) name##_1, name##_2, name##_4, name##_8
#define ALL(name) {FLOATS(name), INTEGERS(name), INTEGERS(name)}
static Convert *const CONVERTS[TYPES][TYPES] = {
    ALL(b1), {FLOATS(f2)}, {FLOATS(f4)}, {f8_b1, NULL, f8_f4},
    ALL(i1), ALL(i2), ALL(i4), ALL(i8), ALL(u1), ALL(u2), ALL(u4), ALL(u8),
};

#define SWAPS(name, attributes)                                               \
    attributes CONVERT(name##_2, uint16_t, uint16_t, __builtin_bswap16(x))    \
    attributes CONVERT(name##_4, uint32_t, uint32_t, __builtin_bswap32(x))    \
    attributes CONVERT(name##_8, uint64_t, uint64_t, __builtin_bswap64(x))
#define BY_SIZE(name) (size == 2 ? name##_2 : size == 4 ? name##_4 : size == 8 ? name##_8 : NULL)
SWAPS(swap, )
#ifdef __x86_64__
SWAPS(wide_swap, __attribute__((target("avx2")))) /* Plain x86-64 has no vector shuffle of bytes. */
#endif

static Convert *swap_of(int size) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) return BY_SIZE(wide_swap);
#endif
    return BY_SIZE(swap);
}

bool find_cast(int64_t code, Cast *cast) {
    *cast = (Cast){NULL, NULL, 1, 1};
    if (!code) return true;
    if (code < 0 || code >= 2 * TYPES * TYPES) return false;
    int from = code / TYPES % TYPES, to = code % TYPES;
    cast->from_size = SIZES[from], cast->to_size = SIZES[to];
    if (code >= TYPES * TYPES && !(cast->swap = swap_of(SIZES[from]))) return false;
    return from == to ? cast->swap != NULL : (cast->convert = CONVERTS[from][to]) != NULL;
}

void cast_numbers(const Cast *cast, char *to, int64_t to_step, const char *from, int64_t from_step,
                  int64_t count) {
    if (!cast->swap || !cast->convert) {
        (cast->swap ? cast->swap : cast->convert)(to, to_step, from, from_step, count);
        return;
    }
    enum { LOT = 512 };
    char swapped[8 * LOT];
    for (int64_t done = 0; done < count; done += LOT) {
        int64_t some = count - done < LOT ? count - done : LOT;
        cast->swap(swapped, cast->from_size, from + done * from_step, from_step, some);
        cast->convert(to + done * to_step, to_step, swapped, cast->from_size, some);
    }
}
