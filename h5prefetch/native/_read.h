#include <stdbool.h>
#include <stdint.h>

#include "_cast.h"

typedef struct { int64_t fd, size, ctime_ns, reads; } File;

/* Runs of bytes, in the order of their files. Each lies inside `memory`. */
typedef struct {
    const File *files;
    const int64_t *offsets, *sizes, *places;
    int64_t count;
    char *memory;
    Cast cast; /* Sizes count the bytes in the file. */
    int64_t *sums; /* If given, each run's seed, which its checksum replaces. No cast then. */
} Runs;

/* False if a read fails or a file ends early. No read outlasts the call. */
bool read_runs(const Runs *runs);

/* Whether these still have their sizes and times. A size of -1 asks for no check. */
bool are_unchanged(const File *files, int64_t count);

int64_t nanoseconds(void);

/* How many reads the whole process keeps in flight while storage is slow. */
void set_read_depth(int depth);
