/* A stand-in for libcuda.so.1: enough of the driver for cuda-bindings and kvikio, and no kernels.
 *
 * It is as strict as the driver is allowed to be. A device pointer is address space that the CPU
 * cannot touch; the bytes are in a memfd mapped elsewhere. Queued work runs only when something
 * asks whether it has ended, so a missing wait always shows. What a driver would get wrong in
 * silence ends the process. Switches and figures are files in the directory $CUDA_STANDIN, laid
 * out as in card.py.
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
#include <sys/uio.h>
#include <unistd.h>

enum { OK, INVALID = 1, NO_MEMORY = 2, NO_INIT = 3, BUSY = 46, NO_DEVICE = 100, BAD_DEVICE = 101,
       NO_CONTEXT = 201, BAD_HANDLE = 400, NOT_READY = 600, REGISTERED = 712,
       NOT_REGISTERED = 713, UNSUPPORTED = 801, CAPTURING = 900 };
enum { GRANULE = 2 << 20, PAGE = 4096, DEVICES = 8, RANGES = 1024, STREAMS = 1 << 16 };
typedef uint64_t u64;

static volatile struct {
    int64_t devices, memory, exclusive, vmm, can_register, held_pid, held_stream, peers, version,
        capturing, hung_pid;
} *switches;
static volatile struct {
    int64_t contexts, allocated, mapped, waiting, pinned, waits, broken_captures;
    struct { u64 start, size; } registered[RANGES];
} *figures;

typedef struct { int fd, card, users, created; size_t size; } Memory;
typedef struct { u64 start; size_t size; char *bytes; Memory *memory; int granted, plain; } Mapping;
typedef struct { int device, dead, whole; u64 stream, turn; } Event;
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
static struct { u64 start, size; } reservations[RANGES];
static int first_pages[RANGES];
static enum { DEAD, BLOCKING, NON_BLOCKING } stream_kinds[STREAMS];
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

static void fault(const char *what) {
    fprintf(stderr, "the stand-in driver: %s\n", what);
    abort();
}

static void pause_briefly(void) {
    pthread_mutex_unlock(&mutex);
    usleep(500);
    pthread_mutex_lock(&mutex);
}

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
    while (switches->hung_pid == getpid()) pause_briefly();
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

int cuDriverGetVersion(int *version) { *version = switches ? switches->version : 13000; return OK; }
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

int cuDeviceCanAccessPeer(int *can, int device, int peer) {
    INITIALISED; CHECK_DEVICE(device); CHECK_DEVICE(peer);
    *can = device != peer && switches->peers;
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

int cuCtxSetCurrent(int *context) {
    depth -= depth > 0;
    return context ? cuCtxPushCurrent_v2(context) : OK;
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

/* Peer access covers plain allocations. Mapped memory is only for the devices that were named. */
static int reachable(u64 pointer, size_t size) {
    Mapping *m = mapping_at(pointer);
    return m && pointer + size <= m->start + m->size && (m->plain || m->granted >> CURRENT & 1);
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
static int kind_of(u64 stream) { return stream / DEVICES < STREAMS ? stream_kinds[stream / DEVICES] : DEAD; }
static int dead(u64 handle) { return handle > 2 && kind_of(handle) == DEAD; }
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

/* The default stream and those that were made without the non-blocking flag wait for each other. */
static int ordered(u64 a, u64 b) {
    if (a == b || a % DEVICES != b % DEVICES) return a == b;
    return (a < DEVICES && kind_of(b) == BLOCKING) || (b < DEVICES && kind_of(a) == BLOCKING);
}

static int reached(Event point);

static int run(Work *work) {
    for (Work *before = queue; before != work;)
        if (!ordered(before->stream, work->stream)) before = before->next;
        else if (run(before)) before = queue;
        else return 0;
    if (held(work->stream) || (work->kind == WAIT && !reached(work->awaited))) return 0;
    if (work->kind == COPY) memmove(bytes_at(work->target), bytes_at(work->source), work->size);
    if (work->kind == FILL) memset(bytes_at(work->target), work->source, work->size);
    Work **link = &queue;
    while (*link != work) link = &(*link)->next;
    if (!(*link = work->next)) queue_end = link;
    free(work->staged);
    free(work);
    return 1;
}

/* Run the work of a stream, or of a whole context, up to a turn. Say whether it has all ended. */
static int reached(Event point) {
    for (Work *work = queue; work && work->turn <= point.turn;) {
        int covered = point.whole ? (int)(work->stream % DEVICES) == point.device : work->stream == point.stream;
        if (!covered) work = work->next;
        else if (run(work)) work = queue;
        else return 0;
    }
    return 1;
}

static int finish(Event point) {
    figures->waits++;
    if (reached(point)) return OK;
    figures->waiting++;
    do pause_briefly();
    while (!reached(point));
    figures->waiting--;
    return OK;
}

static Event end_of(u64 handle) { return (Event){.device = CURRENT, .stream = stream_of(handle), .turn = turns}; }
static Event end_of_context(int device) { return (Event){.device = device, .whole = 1, .turn = turns}; }
static int breaks_capture(void) { return switches->capturing == initialised && ++figures->broken_captures; }

static Work *user_of(u64 start, size_t size) {
    Work *work = queue;
    while (work && work->target - start >= size && work->source - start >= size) work = work->next;
    return work;
}

static int enqueue(u64 handle, Work work) {
    if (dead(handle) || foreign(handle)) return BAD_HANDLE;
    work.stream = stream_of(handle), work.turn = ++turns;
    *queue_end = memcpy(malloc(sizeof work), &work, sizeof work);
    queue_end = &(*queue_end)->next;
    return OK;
}

int cuStreamCreate(u64 *stream, unsigned flags) {
    IN_CONTEXT;
    if (flags > 1 || ++streams >= STREAMS) return INVALID;
    stream_kinds[streams] = flags ? NON_BLOCKING : BLOCKING;
    *stream = streams * DEVICES + CURRENT;
    return OK;
}

int cuStreamDestroy_v2(u64 stream) {
    IN_CONTEXT;
    if (stream <= 2 || dead(stream)) return BAD_HANDLE;
    stream_kinds[stream / DEVICES] = DEAD;
    return OK;
}

int cuStreamSynchronize(u64 stream) { IN_CONTEXT; return dead(stream) ? BAD_HANDLE : finish(end_of(stream)); }
int cuCtxSynchronize(void) { IN_CONTEXT; return breaks_capture() ? CAPTURING : finish(end_of_context(CURRENT)); }
int cuThreadExchangeStreamCaptureMode(int *mode) { INITIALISED; return *mode > 2 ? INVALID : (*mode = OK); }

/* An event is never freed, so that a use after its end can be refused. */
#define LIVE(event) IN_CONTEXT; if (event->dead) return BAD_HANDLE
int cuEventDestroy_v2(Event *event) { LIVE(event); event->dead = 1; return OK; }
int cuEventQuery(Event *event) { LIVE(event); return reached(*event) ? OK : NOT_READY; }
int cuEventSynchronize(Event *event) { LIVE(event); return finish(*event); }

int cuEventCreate(Event **event, unsigned flags) {
    IN_CONTEXT;
    if (flags > 7) return INVALID;
    *event = calloc(1, sizeof **event);
    (*event)->device = CURRENT;
    return OK;
}

int cuEventRecord(Event *event, u64 stream) {
    LIVE(event);
    if (event->device != CURRENT || enqueue(stream, (Work){.kind = MARK})) return BAD_HANDLE;
    *event = end_of(stream);
    return OK;
}

int cuCtxRecordEvent(int *context, Event *event) {
    LIVE(event);
    if (context != CONTEXT(event->device)) return BAD_HANDLE;
    if (breaks_capture()) return CAPTURING;
    *event = end_of_context(event->device);
    return OK;
}

int cuStreamWaitEvent(u64 stream, Event *event, unsigned flags) {
    LIVE(event);
    return flags ? INVALID : enqueue(stream, (Work){.kind = WAIT, .awaited = *event});
}

/* Page-locked host memory. A driver keeps the pages that it locked, whatever is mapped there
 * later. A pipe keeps the first of a shared range in the same way, so a change of pages shows. */

static int keep_page(u64 pointer) {
    int ends[2], shared = 0;
    char line[4400], sharing;
    FILE *maps = fopen("/proc/self/maps", "re");
    for (u64 start, stop; fgets(line, sizeof line, maps);)
        if (sscanf(line, "%lx-%lx %*3s%c", &start, &stop, &sharing) == 3 && start <= pointer && pointer < stop)
            shared = sharing == 's';
    fclose(maps);
    if (!shared || pointer % PAGE || pipe2(ends, O_CLOEXEC)) return 0;
    int kept = vmsplice(ends[1], &(struct iovec){(void *)pointer, PAGE}, 1, 0) == PAGE;
    close(ends[1]);
    return kept ? ends[0] : close(ends[0]);
}

static int has_its_pages(int i) {
    int ends[2], same = 0;
    char page[PAGE];
    if (!first_pages[i] || pipe2(ends, O_CLOEXEC)) return 1;
    /* Again and again, since another thread may be writing there. */
    for (int tries = 0; tries < 1000 && !same; tries++)
        same = tee(first_pages[i], ends[1], PAGE, 0) != PAGE || read(ends[0], page, PAGE) != PAGE
            || !memcmp(page, (void *)figures->registered[i].start, PAGE);
    close(ends[0]), close(ends[1]);
    return same;
}

int cuMemHostRegister_v2(u64 pointer, size_t size, unsigned flags) {
    IN_CONTEXT;
    if (!size || flags > 15 || mapping_at(pointer)) return INVALID;
    if (registration(pointer, size) >= 0) return REGISTERED;
    for (int i = 0; i < RANGES && switches->can_register; i++)
        if (!figures->registered[i].size) {
            figures->registered[i].start = pointer, figures->registered[i].size = size;
            first_pages[i] = keep_page(pointer);
            return OK;
        }
    return NO_MEMORY;
}

int cuMemHostUnregister(u64 pointer) {
    IN_CONTEXT;
    int i = registration(pointer, 1);
    if (i < 0 || figures->registered[i].start != pointer) return NOT_REGISTERED;
    if (user_of(pointer, figures->registered[i].size)) fault("a range was unregistered under a queued copy");
    figures->registered[i].start = figures->registered[i].size = 0;
    if (first_pages[i]) close(first_pages[i]);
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

/* Copies. As in the driver, a pageable source is read at once, and a pageable target waits. */

static int copy(u64 target, int to_device, u64 source, int from_device, size_t size, u64 stream) {
    if (to_device ? !reachable(target, size) : !!mapping_at(target)) return INVALID;
    if (from_device ? !reachable(source, size) : !!mapping_at(source)) return INVALID;
    Work work = {.kind = COPY, .target = target, .source = source, .size = size};
    u64 host = to_device ? source : target;
    int i = to_device && from_device ? -1 : registration(host, 1);
    if (i >= 0 && host + size > figures->registered[i].start + figures->registered[i].size) return INVALID;
    if (i >= 0 && !has_its_pages(i)) fault("a copy uses a registered range whose pages were replaced");
    if (!from_device && i < 0) work.source = (u64)(work.staged = memcpy(malloc(size), (void *)source, size));
    int code = enqueue(stream, work);
    return code || to_device || i >= 0 ? code : finish(end_of(stream));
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
    if (!reachable(target, size)) return INVALID;
    return enqueue(stream, (Work){.kind = FILL, .target = target, .source = byte, .size = size});
}

int cuMemsetD8_v2(u64 target, unsigned char byte, size_t size) { return cuMemsetD8Async(target, byte, size, 0); }

/* Device memory */

typedef struct { int type, handle_types, location_type, device; } Properties;
typedef struct { int location_type, device, flags; } Access;

static int create(Memory **result, size_t size, int card) {
    if (size > (size_t)switches->memory || figures->allocated + size > (size_t)switches->memory)
        return NO_MEMORY;
    char name[32];
    snprintf(name, sizeof name, "standin-card-%d", card);
    Memory memory = {memfd_create(name, MFD_CLOEXEC), card, 1, 1, size};
    if (memory.fd < 0 || ftruncate(memory.fd, size)) abort();
    /* New device memory is not zeroed. */
    munmap(memset(mmap(NULL, size, PROT_WRITE, MAP_SHARED, memory.fd, 0), 0xa5, size), size);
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

static int map(u64 pointer, Memory *memory, int plain) {
    Mapping *m = mappings;
    while (m->size)
        if (++m == mappings + RANGES) return NO_MEMORY;
    char *bytes = mmap(NULL, memory->size, PROT_READ | PROT_WRITE, MAP_SHARED, memory->fd, 0);
    *m = (Mapping){pointer, memory->size, bytes, memory, 0, plain};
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
    for (int i = 0; i < RANGES; i++)
        if (!reservations[i].size) {
            reservations[i].start = *pointer = reserve(size), reservations[i].size = size;
            return OK;
        }
    return NO_MEMORY;
}

static int reservation(u64 pointer, size_t size) {
    for (int i = 0; i < RANGES; i++)
        if (reservations[i].start <= pointer && pointer + size <= reservations[i].start + reservations[i].size) return i;
    return -1;
}

int cuMemAddressFree(u64 pointer, size_t size) {
    IN_CONTEXT;
    int i = reservation(pointer, size);
    if (i < 0 || reservations[i].size != size || mapping_at(pointer)) return INVALID;
    reservations[i].start = reservations[i].size = 0;
    return munmap((void *)pointer, size);
}

int cuMemMap(u64 pointer, size_t size, size_t offset, Memory *memory, u64 flags) {
    IN_CONTEXT;
    if (flags || reservation(pointer, size) < 0 || mapping_at(pointer)) return INVALID;
    return offset || size != memory->size ? UNSUPPORTED : map(pointer, memory, 0);
}

int cuMemSetAccess(u64 pointer, size_t size, Access *access, size_t n) {
    IN_CONTEXT;
    Mapping *m = mapping_at(pointer);
    for (Access *a = access; a < access + n; a++) {
        CHECK_DEVICE(a->device);
        if (!m || size != m->size || a->location_type != 1 || a->flags != 3) return INVALID;
        if (cards[a->device] != m->memory->card && !switches->peers) return BAD_DEVICE;
        m->granted |= 1 << a->device;
    }
    return OK;
}

int cuMemUnmap(u64 pointer, size_t size) {
    IN_CONTEXT;
    Mapping *m = mapping_at(pointer);
    if (!m || m->plain || m->start != pointer || m->size != size) return INVALID;
    if (user_of(pointer, size)) fault("memory was unmapped under queued work");
    return unmap(m);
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
    if (!m || !m->plain || m->start != pointer) return INVALID;
    finish(end_of_context(CURRENT));
    if (user_of(pointer, m->size)) fault("memory was freed under another GPU's work");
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
    if (!switches) switches = map_state("switches", sizeof *switches);
    if (version > switches->version && !strcmp(name, "cuCtxRecordEvent")) *function = NULL;
    if (status) *status = !*function;
    return OK;
}
