/* Preloaded, it lets a test hold, fail or lose a process's writes: see `disk_scenes.on_write`. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <unistd.h>

/* Gives 0 to go on, an errno to fail, or -1 to lose the write in silence. */
int (*before_write)(int fd, size_t size);

ssize_t pwrite64(int fd, const void *data, size_t size, off64_t at) {
    int verdict = before_write ? before_write(fd, size) : 0;
    if (verdict > 0) return errno = verdict, -1;
    if (verdict < 0) return size;
    return ((ssize_t(*)(int, const void *, size_t, off64_t))dlsym(RTLD_NEXT, "pwrite64"))(fd, data, size, at);
}
