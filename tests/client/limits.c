/* Preloaded, it takes from a process what a sandbox or a login node would. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>

int madvise(void *address, size_t size, int advice) {
    if (advice == MADV_REMOVE && getenv("NO_HOLES")) {
        errno = ENOSYS;
        return -1;
    }
    return ((__typeof__(madvise) *)dlsym(RTLD_NEXT, "madvise"))(address, size, advice);
}

/* Each process may have MOST_THREADS threads at once, beside its first. */
int pthread_create(pthread_t *thread, const pthread_attr_t *how, void *(*run)(void *), void *with) {
    const char *most = getenv("MOST_THREADS");
    struct stat tasks; /* It has two links, and one for each thread. */
    if (most && !stat("/proc/self/task", &tasks) && (int)tasks.st_nlink - 3 >= atoi(most))
        return EAGAIN;
    __typeof__(pthread_create) *real = dlsym(RTLD_NEXT, "pthread_create");
    return real(thread, how, run, with);
}
