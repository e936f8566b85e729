/* Preloaded, it holds or slows a process's reads as `processes.HOLD_READS` describes. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

static void hold(int fd) {
    char link[32], path[PATH_MAX + 8];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    ssize_t length = readlink(link, path, PATH_MAX);
    if (length < 0) return;
#define BESIDE(ending) (strcpy(path + length, ending), path)
    for (; !access(BESIDE(".hold"), F_OK); usleep(10000))
        close(open(BESIDE(".held"), O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
    if (!access(BESIDE(".slow"), F_OK)) usleep(100000);
}

#define HELD(name, parameters, arguments)                                   \
    ssize_t name parameters {                                               \
        hold(fd);                                                           \
        return ((ssize_t(*) parameters)dlsym(RTLD_NEXT, #name))arguments;   \
    }

HELD(pread64, (int fd, void *to, size_t n, off64_t at), (fd, to, n, at))
HELD(preadv64, (int fd, const struct iovec *to, int n, off64_t at), (fd, to, n, at))
HELD(preadv64v2, (int fd, const struct iovec *to, int n, off64_t at, int how), (fd, to, n, at, how))
