/* Preloaded, it makes every positional read of a process, on any thread, wait 2 ms first. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#define SLOW(name, parameters, arguments)                              \
    ssize_t name parameters {                                          \
        nanosleep(&(struct timespec){.tv_nsec = 2000000}, NULL);       \
        static ssize_t(*real) parameters;                              \
        if (!real) real = (ssize_t(*) parameters)dlsym(RTLD_NEXT, #name); \
        return real arguments;                                         \
    }

SLOW(pread, (int fd, void *to, size_t n, off_t at), (fd, to, n, at))
SLOW(pread64, (int fd, void *to, size_t n, off64_t at), (fd, to, n, at))
SLOW(preadv64, (int fd, const struct iovec *to, int n, off64_t at), (fd, to, n, at))
SLOW(preadv64v2, (int fd, const struct iovec *to, int n, off64_t at, int how), (fd, to, n, at, how))
