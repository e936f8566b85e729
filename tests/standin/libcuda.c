/* A stand-in for libcuda.so.1: enough of the driver for cuda-bindings and kvikio, and no kernels.
 *
 * It is as strict as the driver is allowed to be. A device pointer is address space that the CPU
 * cannot touch; the bytes are in a memfd mapped elsewhere. Queued work runs only when something
 * asks whether it has ended, so a missing wait always shows. Switches and figures are files in
 * the directory $CUDA_STANDIN, laid out as in card.py.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { OK, INVALID = 1, NO_MEMORY = 2, NO_INIT = 3, BUSY = 46, NO_DEVICE = 100, BAD_DEVICE = 101,
       NO_CONTEXT = 201, BAD_HANDLE = 400, NOT_READY = 600, REGISTERED = 712,
       NOT_REGISTERED = 713, UNSUPPORTED = 801 };
enum { GRANULE = 2 << 20, DEVICES = 8, RANGES = 1024 };
typedef uint64_t u64;

static volatile struct {
    int64_t devices, memory, exclusive, vmm, can_register, held_pid, held_stream;
} *switches;
static volatile struct {
    int64_t contexts, allocated, mapped, waiting, pinned;
    struct { u64 start, size; } registered[RANGES];
} *figures;

typedef struct { int fd, card, users, created; size_t size; } Memory;
typedef struct { u64 start; size_t size; char *bytes; Memory *memory; int usable; } Mapping;
typedef struct { int device; u64 stream, turn; } Event;
typedef struct Work {
    struct Work *next;
    enum { COPY, FILL, MARK, WAIT } kind;
    u64 stream, turn, target, source, size;
    void *staged;
    Event awaited;
} Work;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pid_t initialised;
static int count, cards[DEVICES], retained[DEVICES];
static Mapping mappings[RANGES];
static Work *queue, **queue_end = &queue;
static u64 turns, streams;
static __thread int stack[64], depth;

static void unlock(int *unused) { (void)unused; pthread_mutex_unlock(&mutex); }
#define INITIALISED if (initialised != getpid()) return NO_INIT; \
    __attribute__((cleanup(unlock))) int guard = pthread_mutex_lock(&mutex)
#define IN_CONTEXT INITIALISED; if (!depth) return NO_CONTEXT
#define CURRENT stack[depth - 1]
#define CONTEXT(device) ((void *)&retained[device])
#define CHECK_DEVICE(device) if (device < 0 || device >= count) return BAD_DEVICE

static int open_state(const char *name, long number) {
    char file[64], path[4096];
    snprintf(file, sizeof file, name, number);
    snprintf(path, sizeof path, "%s/%s", getenv("CUDA_STANDIN"), file);
    return open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
}

static void *map_state(const char *name, size_t size) {
    int fd = open_state(name, getpid());
    if (fd < 0 || ftruncate(fd, size)) abort();
    void *state = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    return state;
}

/* Devices and contexts */

int cuInit(unsigned flags) {
    __attribute__((cleanup(unlock))) int guard = pthread_mutex_lock(&mutex);
    if (initialised) return initialised == getpid() ? OK : NO_INIT;
    if (!switches) switches = map_state("switches", sizeof *switches);
    char *visible = getenv("CUDA_VISIBLE_DEVICES"), *end;
    for (count = 0; count < switches->devices; count++) {
        cards[count] = visible ? strtol(visible, &end, 10) : count;
        if (!visible) continue;
        if (end == visible || cards[count] < 0 || cards[count] >= switches->devices) break;
        visible = end + (*end == ',');
    }
    if (!count) return NO_DEVICE;
    figures = map_state("process-%ld", sizeof *figures);
    initialised = getpid();
    return OK;
}

int cuDriverGetVersion(int *version) { *version = 13000; return OK; }
int cuGetErrorName(int code, const char **name) { *name = "STANDIN_ERROR"; return OK; }
int cuGetErrorString(int code, const char **text) { return cuGetErrorName(code, text); }
int cuDeviceGetCount(int *result) { INITIALISED; *result = count; return OK; }
int cuDeviceGet(int *device, int index) { INITIALISED; CHECK_DEVICE(index); *device = index; return OK; }
int cuDeviceTotalMem_v2(size_t *size, int device) { INITIALISED; *size = switches->memory; return OK; }

int cuDeviceGetName(char *name, int size, int device) {
    INITIALISED; CHECK_DEVICE(device);
    snprintf(name, size, "Stand-in %d", cards[device]);
    return OK;
}

int cuDeviceGetUuid_v2(char *uuid, int device) {
    INITIALISED; CHECK_DEVICE(device);
    memset(uuid, 0xc0 + cards[device], 16);
    uuid[3] = 0; /* Catches code that takes the bytes for a C string. */
    return OK;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    INITIALISED; CHECK_DEVICE(device);
    if (attribute == 20) *value = switches->exclusive ? 3 : 0;
    else *value = (attribute == 102 || attribute == 103 || attribute == 110) && switches->vmm;
    return OK;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    INITIALISED; CHECK_DEVICE(device);
    if (!retained[device]) {
        int fd = open_state("card-%ld", cards[device]);
        if (flock(fd, LOCK_NB | (switches->exclusive ? LOCK_EX : LOCK_SH))) return close(fd), BUSY;
        retained[device] = 1;
        figures->contexts++;
    }
    *context = CONTEXT(device);
    return OK;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    INITIALISED; CHECK_DEVICE(device);
    *flags = 0, *active = retained[device];
    return OK;
}

int cuDevicePrimaryCtxRelease_v2(int device) { INITIALISED; return OK; }
int cuCtxGetCurrent(void **context) { INITIALISED; *context = depth ? CONTEXT(CURRENT) : NULL; return OK; }
int cuCtxGetDevice(int *device) { IN_CONTEXT; *device = CURRENT; return OK; }

int cuCtxPushCurrent_v2(int *context) {
    INITIALISED;
    if (context < retained || context >= retained + count || !*context) return NO_CONTEXT;
    stack[depth++] = context - retained;
    return OK;
}

int cuCtxPopCurrent_v2(void **context) {
    IN_CONTEXT;
    if (context) *context = CONTEXT(CURRENT);
    depth--;
    return OK;
}

/* Addresses */

static Mapping *mapping_at(u64 pointer) {
    for (Mapping *m = mappings; m < mappings + RANGES; m++)
        if (pointer - m->start < m->size) return m;
    return NULL;
}

static char *device_bytes(u64 pointer, size_t size) {
    Mapping *m = mapping_at(pointer);
    if (!m || !m->usable || pointer + size > m->start + m->size) return NULL;
    return m->bytes + (pointer - m->start);
}

static int registration(u64 pointer, size_t size) {
    for (int i = 0; i < RANGES; i++) {
        u64 start = figures->registered[i].start;
        if (pointer < start + figures->registered[i].size && start < pointer + size) return i;
    }
    return -1;
}

static int pointer_attribute(void *value, int attribute, u64 pointer) {
    Mapping *m = mapping_at(pointer);
    int device = -2, host = registration(pointer, 1) >= 0;
    for (int i = 0; m && i < count; i++)
        if (cards[i] == m->memory->card) device = i;
    if (attribute == 1) *(void **)value = NULL; /* Mapped memory belongs to no context. */
    else if (attribute == 2) *(unsigned *)value = m ? 2 : host;
    else if (attribute == 3) *(u64 *)value = m ? pointer : 0;
    else if (attribute == 9) *(int *)value = device;
    else return UNSUPPORTED;
    return m || host ? OK : INVALID;
}

int cuPointerGetAttribute(void *value, int attribute, u64 pointer) {
    INITIALISED;
    return pointer_attribute(value, attribute, pointer);
}

int cuPointerGetAttributes(unsigned n, int *attributes, void **values, u64 pointer) {
    INITIALISED;
    for (unsigned i = 0; i < n; i++)
        if (pointer_attribute(values[i], attributes[i], pointer) == UNSUPPORTED) return UNSUPPORTED;
    return OK;
}

int cuMemGetAddressRange_v2(u64 *start, size_t *size, u64 pointer) {
    IN_CONTEXT;
    Mapping *m = mapping_at(pointer);
    if (!m) return INVALID;
    *start = m->start, *size = m->size;
    return OK;
}

/* Streams and events. A stream's handle holds its device; 0, 1 and 2 name the default one. */

static u64 stream_of(u64 handle) { return handle > 2 ? handle : (u64)CURRENT; }
static int foreign(u64 handle) { return (int)(stream_of(handle) % DEVICES) != CURRENT; }

static int held(u64 stream) {
    int64_t handle = stream < DEVICES ? 0 : stream;
    return (switches->held_pid == -1 || switches->held_pid == initialised)
        && (switches->held_stream == -1 || switches->held_stream == handle);
}

/* Memory that was unmapped while work was queued crashes the process here. */
static char *bytes_at(u64 pointer) {
    Mapping *m = mapping_at(pointer);
    return m ? m->bytes + (pointer - m->start) : (char *)pointer;
}

/* Run a stream's work up to a turn, and say whether all of that has now ended. */
static int advance(u64 stream, u64 turn) {
    for (;;) {
        Work **link = &queue, *work;
        while (*link && (*link)->stream != stream) link = &(*link)->next;
        if (!(work = *link) || work->turn > turn) return 1;
        if (held(stream)) return 0;
        if (work->kind == WAIT) {
            if (!advance(work->awaited.stream, work->awaited.turn)) return 0;
            work->kind = MARK;
            continue;
        }
        if (work->kind == COPY) memmove(bytes_at(work->target), bytes_at(work->source), work->size);
        if (work->kind == FILL) memset(bytes_at(work->target), work->source, work->size);
        if (!(*link = work->next)) queue_end = link;
        free(work->staged);
        free(work);
    }
}

static int finish(u64 stream, u64 turn) {
    if (advance(stream, turn)) return OK;
    figures->waiting++;
    do {
        pthread_mutex_unlock(&mutex);
        usleep(500);
        pthread_mutex_lock(&mutex);
    } while (!advance(stream, turn));
    figures->waiting--;
    return OK;
}

static int enqueue(u64 handle, Work work) {
    if (foreign(handle)) return BAD_HANDLE;
    work.stream = stream_of(handle), work.turn = ++turns;
    *queue_end = memcpy(malloc(sizeof work), &work, sizeof work);
    queue_end = &(*queue_end)->next;
    return OK;
}

int cuStreamCreate(u64 *stream, unsigned flags) { IN_CONTEXT; *stream = ++streams * DEVICES + CURRENT; return OK; }
int cuStreamDestroy_v2(u64 stream) { IN_CONTEXT; return OK; }
int cuStreamSynchronize(u64 stream) { IN_CONTEXT; return finish(stream_of(stream), turns); }
int cuEventDestroy_v2(Event *event) { IN_CONTEXT; free(event); return OK; }
int cuEventQuery(Event *event) { IN_CONTEXT; return advance(event->stream, event->turn) ? OK : NOT_READY; }
int cuEventSynchronize(Event *event) { IN_CONTEXT; return finish(event->stream, event->turn); }

int cuCtxSynchronize(void) {
    IN_CONTEXT;
    for (u64 last = turns; queue && queue->turn <= last;) finish(queue->stream, last);
    return OK;
}

int cuEventCreate(Event **event, unsigned flags) {
    IN_CONTEXT;
    *event = calloc(1, sizeof **event);
    (*event)->device = CURRENT;
    return OK;
}

int cuEventRecord(Event *event, u64 stream) {
    IN_CONTEXT;
    if (event->device != CURRENT || enqueue(stream, (Work){.kind = MARK})) return BAD_HANDLE;
    event->stream = stream_of(stream), event->turn = turns;
    return OK;
}

int cuStreamWaitEvent(u64 stream, Event *event, unsigned flags) {
    IN_CONTEXT;
    return enqueue(stream, (Work){.kind = WAIT, .awaited = *event});
}

/* Copies. As in the driver, a pageable source is read at once, and a pageable target waits. */

static int copy(u64 target, int to_device, u64 source, int from_device, size_t size, u64 stream) {
    if (to_device ? !device_bytes(target, size) : !!mapping_at(target)) return INVALID;
    if (from_device ? !device_bytes(source, size) : !!mapping_at(source)) return INVALID;
    Work work = {.kind = COPY, .target = target, .source = source, .size = size};
    if (!from_device && registration(source, 1) < 0)
        work.source = (u64)(work.staged = memcpy(malloc(size), (void *)source, size));
    int code = enqueue(stream, work);
    if (code || to_device || registration(target, 1) >= 0) return code;
    return finish(stream_of(stream), turns);
}

int cuMemcpyHtoDAsync_v2(u64 to, u64 from, size_t n, u64 stream) { IN_CONTEXT; return copy(to, 1, from, 0, n, stream); }
int cuMemcpyDtoHAsync_v2(u64 to, u64 from, size_t n, u64 stream) { IN_CONTEXT; return copy(to, 0, from, 1, n, stream); }
int cuMemcpyDtoDAsync_v2(u64 to, u64 from, size_t n, u64 stream) { IN_CONTEXT; return copy(to, 1, from, 1, n, stream); }

int cuMemcpyAsync(u64 to, u64 from, size_t size, u64 stream) {
    IN_CONTEXT;
    return copy(to, !!mapping_at(to), from, !!mapping_at(from), size, stream);
}

int cuMemcpyBatchAsync_v2(u64 *to, u64 *from, size_t *sizes, size_t n, void *attributes,
                          size_t *indices, size_t n_attributes, u64 stream) {
    int code = OK;
    for (size_t i = 0; i < n && !code; i++) code = cuMemcpyAsync(to[i], from[i], sizes[i], stream);
    return code;
}

int cuMemsetD8Async(u64 target, unsigned char byte, size_t size, u64 stream) {
    IN_CONTEXT;
    if (!device_bytes(target, size)) return INVALID;
    return enqueue(stream, (Work){.kind = FILL, .target = target, .source = byte, .size = size});
}

int cuMemsetD8_v2(u64 target, unsigned char byte, size_t size) {
    IN_CONTEXT;
    if (!device_bytes(target, size)) return INVALID;
    memset(device_bytes(target, size), byte, size);
    return OK;
}

/* Page-locked host memory */

int cuMemHostRegister_v2(u64 pointer, size_t size, unsigned flags) {
    IN_CONTEXT;
    if (!size || mapping_at(pointer)) return INVALID;
    if (registration(pointer, size) >= 0) return REGISTERED;
    for (int i = 0; i < RANGES && switches->can_register; i++)
        if (!figures->registered[i].size) {
            figures->registered[i].start = pointer, figures->registered[i].size = size;
            return OK;
        }
    return NO_MEMORY;
}

int cuMemHostUnregister(u64 pointer) {
    IN_CONTEXT;
    int i = registration(pointer, 1);
    if (i < 0 || figures->registered[i].start != pointer) return NOT_REGISTERED;
    figures->registered[i].start = figures->registered[i].size = 0;
    return OK;
}

int cuMemHostAlloc(void **pointer, size_t size, unsigned flags) {
    IN_CONTEXT;
    if (posix_memalign(pointer, 4096, size)) return NO_MEMORY;
    figures->pinned += malloc_usable_size(*pointer);
    return OK;
}

int cuMemFreeHost(void *pointer) {
    INITIALISED;
    figures->pinned -= malloc_usable_size(pointer);
    free(pointer);
    return OK;
}

/* Device memory */

typedef struct { int type, handle_types, location_type, device; } Properties;
typedef struct { int location_type, device, flags; } Access;

static int create(Memory **result, size_t size, int card) {
    if (size > (size_t)switches->memory || figures->allocated + size > (size_t)switches->memory)
        return NO_MEMORY;
    char name[32];
    snprintf(name, sizeof name, "standin-card-%d", card);
    Memory memory = {memfd_create(name, MFD_CLOEXEC), card, 1, 1, size};
    /* New device memory is not zeroed. */
    if (memory.fd < 0 || write(memory.fd, name, 12) < 0 || ftruncate(memory.fd, size)) abort();
    figures->allocated += size;
    *result = memcpy(malloc(sizeof memory), &memory, sizeof memory);
    return OK;
}

static int release(Memory *memory) {
    if (--memory->users) return OK;
    if (memory->created) figures->allocated -= memory->size;
    close(memory->fd);
    free(memory);
    return OK;
}

static u64 reserve(size_t size) {
    return (u64)mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static int map(u64 pointer, Memory *memory, int usable) {
    Mapping *m = mappings;
    while (m->size)
        if (++m == mappings + RANGES) return NO_MEMORY;
    char *bytes = mmap(NULL, memory->size, PROT_READ | PROT_WRITE, MAP_SHARED, memory->fd, 0);
    *m = (Mapping){pointer, memory->size, bytes, memory, usable};
    memory->users++;
    figures->mapped += memory->size;
    return OK;
}

static int unmap(Mapping *m) {
    munmap(m->bytes, m->size);
    figures->mapped -= m->size;
    release(m->memory);
    *m = (Mapping){0};
    return OK;
}

int cuMemGetInfo_v2(size_t *available, size_t *total) {
    IN_CONTEXT;
    *total = switches->memory;
    *available = switches->memory > figures->allocated ? *total - figures->allocated : 0;
    return OK;
}

int cuMemGetAllocationGranularity(size_t *size, void *properties, int option) { INITIALISED; *size = GRANULE; return OK; }
int cuMemRelease(Memory *memory) { IN_CONTEXT; return release(memory); }
int cuMemAddressFree(u64 pointer, size_t size) { IN_CONTEXT; return mapping_at(pointer) || munmap((void *)pointer, size); }

int cuMemCreate(Memory **result, size_t size, Properties *p, u64 flags) {
    IN_CONTEXT; CHECK_DEVICE(p->device);
    if (!switches->vmm) return UNSUPPORTED;
    if (!size || size % GRANULE || p->type != 1 || p->handle_types != 1 || p->location_type != 1)
        return INVALID;
    return create(result, size, cards[p->device]);
}

int cuMemExportToShareableHandle(int *fd, Memory *memory, int type, u64 flags) {
    IN_CONTEXT;
    return type != 1 || (*fd = dup(memory->fd)) < 0;
}

int cuMemImportFromShareableHandle(Memory **result, intptr_t fd, int type) {
    IN_CONTEXT;
    char link[64], name[64] = "";
    struct stat status;
    Memory memory = {.users = 1};
    snprintf(link, sizeof link, "/proc/self/fd/%d", (int)fd);
    if (type != 1 || readlink(link, name, sizeof name - 1) < 0 || fstat(fd, &status)
        || sscanf(name, "/memfd:standin-card-%d", &memory.card) != 1) return INVALID;
    memory.fd = fcntl(fd, F_DUPFD_CLOEXEC, 0), memory.size = status.st_size;
    *result = memcpy(malloc(sizeof memory), &memory, sizeof memory);
    return OK;
}

int cuMemAddressReserve(u64 *pointer, size_t size, size_t alignment, u64 hint, u64 flags) {
    IN_CONTEXT;
    if (!size || size % GRANULE) return INVALID;
    *pointer = reserve(size);
    return OK;
}

int cuMemMap(u64 pointer, size_t size, size_t offset, Memory *memory, u64 flags) {
    IN_CONTEXT;
    return offset || size != memory->size ? UNSUPPORTED : map(pointer, memory, 0);
}

int cuMemSetAccess(u64 pointer, size_t size, Access *access, size_t n) {
    IN_CONTEXT; CHECK_DEVICE(access->device);
    Mapping *m = mapping_at(pointer);
    if (!m || size != m->size || access->location_type != 1 || access->flags != 3) return INVALID;
    if (cards[access->device] != m->memory->card) return BAD_DEVICE;
    m->usable = 1;
    return OK;
}

int cuMemUnmap(u64 pointer, size_t size) {
    IN_CONTEXT;
    Mapping *m = mapping_at(pointer);
    return m && m->start == pointer && m->size == size ? unmap(m) : INVALID;
}

int cuMemAlloc_v2(u64 *pointer, size_t size) {
    IN_CONTEXT;
    Memory *memory;
    int code = size ? create(&memory, size, cards[CURRENT]) : INVALID;
    if (code) return code;
    code = map(*pointer = reserve(size), memory, 1);
    release(memory);
    return code;
}

int cuMemFree_v2(u64 pointer) {
    IN_CONTEXT;
    Mapping *m = mapping_at(pointer);
    if (!m) return INVALID;
    for (Work *work = queue; work;) {
        int uses = work->target - pointer < m->size || work->source - pointer < m->size;
        work = uses ? (finish(work->stream, work->turn), queue) : work->next;
    }
    munmap((void *)pointer, m->size);
    return unmap(m);
}

/* kvikio looks these up, and never calls them for a file. */
int cuCtxCreate_v2(void) { return UNSUPPORTED; }
int cuCtxCreate_v4(void) { return UNSUPPORTED; }
int cuCtxDestroy_v2(void) { return UNSUPPORTED; }
int cuLaunchHostFunc(void) { return UNSUPPORTED; }

/* cuda-bindings asks for every function by its plain name. */
int cuGetProcAddress_v2(const char *name, void **function, int version, u64 flags, int *status) {
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    char newer[128];
    snprintf(newer, sizeof newer, "%s_v2", name);
    if (!(*function = dlsym(self, newer))) *function = dlsym(self, name);
    if (status) *status = !*function;
    return OK;
}
