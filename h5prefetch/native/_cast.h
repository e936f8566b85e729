#pragma once
#include <stdbool.h>
#include <stdint.h>

typedef void Convert(char *to, int64_t to_step, const char *from, int64_t from_step, int64_t count);

/* What becomes of each number on its way. With neither member set, it is copied as it is. */
typedef struct {
    Convert *swap, *convert;
    int64_t from_size, to_size;
} Cast;

/* `code` is from `records.cast_code`. False if there is no such cast. */
bool find_cast(int64_t code, Cast *cast);

/* The steps are in bytes. */
void cast_numbers(const Cast *cast, char *to, int64_t to_step, const char *from, int64_t from_step,
                  int64_t count);
