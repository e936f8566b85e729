/* Preloaded, it rounds files' times down to whole seconds, as Lustre does. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sys/stat.h>

static int rounded(int result, struct stat *found) {
    found->st_mtim.tv_nsec = found->st_ctim.tv_nsec = 0;
    return result;
}

int stat64(const char *path, struct stat64 *found) {
    return rounded(stat(path, (struct stat *)found), (struct stat *)found);
}

int fstat64(int fd, struct stat64 *found) {
    return rounded(fstat(fd, (struct stat *)found), (struct stat *)found);
}
