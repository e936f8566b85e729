/* Preloaded, it appends a byte to the file COUNT_TO for each call on a path under COUNT_UNDER. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <linux/fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static void count(const char *path) {
    const char *under = getenv("COUNT_UNDER");
    if (!path || !under || strncmp(path, under, strlen(under))) return;
    int fd = syscall(SYS_openat, AT_FDCWD, getenv("COUNT_TO"), O_WRONLY | O_APPEND | O_CREAT, 0600);
    if (fd >= 0 && write(fd, ".", 1)) close(fd);
}

/* Every argument fits a register, so one signature does for all. */
#define COUNTED(name, path)                                          \
    long counted_##name(long a, long b, long c, long d) __asm__(#name); \
    long counted_##name(long a, long b, long c, long d) {            \
        count((const char *)path);                                   \
        long (*real)(long, long, long, long) = dlsym(RTLD_NEXT, #name); \
        return real(a, b, c, d);                                     \
    }

COUNTED(open64, a) COUNTED(opendir, a) COUNTED(stat64, a) COUNTED(lstat64, a) COUNTED(statvfs64, a)
COUNTED(mkdir, a) COUNTED(rmdir, a) COUNTED(rename, a) COUNTED(unlink, a) COUNTED(truncate64, a)
COUNTED(utimensat, b)
