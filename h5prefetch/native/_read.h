#include <stdbool.h>
#include <stdint.h>

typedef struct { int64_t fd, size, ctime_ns, reads; } File;

/* Runs of bytes, in the order of their files. Each lies inside `memory`. */
typedef struct {
    const File *files;
    const int64_t *offsets, *sizes, *places;
    int64_t count;
    char *memory;
} Runs;

/* False if a read fails or a file ends early. No read is still running when it returns. */
bool read_runs(const Runs *runs);

/* How many reads the whole process keeps in flight while storage is slow. */
void set_read_depth(int depth);
