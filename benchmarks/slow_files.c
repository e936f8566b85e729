/* Preloaded, it makes each read of a file under $SLOW_FOLDER wait 2 ms first. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

static void wait_for(int fd) {
    char link[32], name[4096];
    const char *folder = getenv("SLOW_FOLDER");
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (folder && readlink(link, name, sizeof name) > (ssize_t)strlen(folder) &&
        !memcmp(name, folder, strlen(folder)))
        nanosleep(&(struct timespec){.tv_nsec = 2000000}, NULL);
}

#define SLOW(name, parameters, arguments)                                 \
    ssize_t name parameters {                                             \
        static ssize_t(*real) parameters;                                 \
        if (!real) real = (ssize_t(*) parameters)dlsym(RTLD_NEXT, #name); \
        wait_for(fd);                                                     \
        return real arguments;                                            \
    }

SLOW(read, (int fd, void *to, size_t n), (fd, to, n))
SLOW(pread, (int fd, void *to, size_t n, off_t at), (fd, to, n, at))
SLOW(pread64, (int fd, void *to, size_t n, off64_t at), (fd, to, n, at))
SLOW(preadv64, (int fd, const struct iovec *to, int n, off64_t at), (fd, to, n, at))
SLOW(preadv64v2, (int fd, const struct iovec *to, int n, off64_t at, int how), (fd, to, n, at, how))
