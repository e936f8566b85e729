/* Preloaded into CPython, it adds up the processor time of threads other than the first while they
 * hold the GIL.
 *
 * Taking the GIL signals one condition variable, and dropping it another that lies a mutex before
 * it. The first signal of the process is of the first kind. The nanoseconds and the number of turns
 * go to the file that $GIL_CLOCK names, and no child process inherits that.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static int (*real)(pthread_cond_t *);
static char *taking;
static int64_t *totals;
static __thread int64_t taken, is_first;

__attribute__((constructor)) static void start(void) {
    is_first = 1;
    const char *path = getenv("GIL_CLOCK");
    int fd = path ? open(path, O_RDWR) : -1;
    if (fd < 0) return;
    void *memory = mmap(NULL, 2 * sizeof *totals, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    totals = memory == MAP_FAILED ? NULL : memory;
    close(fd);
    unsetenv("GIL_CLOCK");
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}

int pthread_cond_signal(pthread_cond_t *condition) {
    if (!real) real = dlsym(RTLD_NEXT, "pthread_cond_signal"), taking = (char *)condition;
    char *dropping = taking - sizeof(pthread_mutex_t) - sizeof(pthread_cond_t);
    if (totals && (char *)condition == dropping)
        totals[0] += is_first ? 0 : nanoseconds() - taken, totals[1]++;
    int result = real(condition);
    if (totals && (char *)condition == taking) taken = nanoseconds();
    return result;
}
