/* Reads many runs of bytes, at about the cost of those bytes.
 *
 * Short runs that lie close together are one system call, through a small buffer. While reads wait
 * for storage, helper threads take some of them. Helpers know nothing of Python and end with the
 * call that started them, so there is no pool to size, to close or to mend after a fork.
 */
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#include "_read.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "_checksum.h"

/* A system call costs as much as copying this many bytes out of the page cache. */
#define CALL_BYTES 4096
/* It stays in a core's cache. */
#define BUFFER_BYTES (64 << 10)
/* The same for runs that are cast or summed, where a long one is read in parts of this size. */
#define PART_BYTES (256 << 10)
/* A read that takes this much longer than 2 GB/s would may not have come from the page cache. */
#define STALL_NANOSECONDS 50000
#define MOST_HELPERS 255
#define HELPER_STACK_BYTES (256 << 10)

static atomic_int depth = 32, in_flight;
/* Whether the latest call had to wait, so that the next need not find that out alone. */
static atomic_bool was_slow;

typedef struct {
    const Runs *runs;
    _Atomic int64_t next; /* The first run that nobody has taken. */
    atomic_bool failed;
} Work;

/* One system call's runs, from `first` up to `end`. They lie within `size` bytes of the file. */
typedef struct { int64_t first, end, size; bool buffered; } Span;

/* One thread's state. */
typedef struct {
    Work *work;
    const File *file;
    int64_t file_end; /* The run after the last of `file`. */
    char *buffer;
} Reader;

void set_read_depth(int value) {
    depth = value;
    was_slow = true;
}

int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}

/* Unlike the time, this tells a wait for storage from one for a core or for new pages. */
static long sleeps(void) {
    struct rusage usage;
    return getrusage(RUSAGE_THREAD, &usage) ? 0 : usage.ru_nvcsw;
}

static bool read_fully(int fd, char *to, int64_t length, int64_t offset) {
    while (length) {
        ssize_t got = pread(fd, to, length, offset);
        if (got < 0 && errno == EINTR) continue;
        if (got <= 0) return false;
        to += got, offset += got, length -= got;
    }
    return true;
}

static bool casts(const Runs *runs) { return runs->cast.swap || runs->cast.convert; }

static Span span_at(const Runs *runs, int64_t first, int64_t file_end) {
    const int64_t *offsets = runs->offsets, *sizes = runs->sizes, *places = runs->places;
    Span span = {first, first + 1, sizes[first], false};
    for (int64_t i = span.end; span.size && i < file_end; span.end = ++i) {
        /* Unsigned, so that a run before the first is far away. */
        uint64_t at = (uint64_t)offsets[i] - (uint64_t)offsets[first];
        if (!span.buffered && at == (uint64_t)span.size && places[i] == places[first] + span.size &&
            !casts(runs) && !(runs->sums && span.size + sizes[i] > PART_BYTES)) {
            span.size += sizes[i];
            continue;
        }
        if (at > BUFFER_BYTES || !sizes[i] || (!span.buffered && span.size > CALL_BYTES)) break;
        int64_t end = (int64_t)at + sizes[i];
        if (end > BUFFER_BYTES || end - span.size > CALL_BYTES) break;
        span.buffered = true;
        if (end > span.size) span.size = end;
    }
    return span;
}

static bool take(Reader *reader, Span *span) {
    Work *work = reader->work;
    int64_t first = work->next;
    do {
        if (first == work->runs->count || work->failed) return false;
        while (reader->file_end <= first) reader->file_end += (++reader->file)->reads;
        *span = span_at(work->runs, first, reader->file_end);
    } while (!atomic_compare_exchange_weak(&work->next, &first, span->end));
    return true;
}

static void deliver(const Runs *runs, int64_t place, const char *from, int64_t size) {
    const Cast *cast = &runs->cast;
    char *to = runs->memory + place;
    if (casts(runs)) cast_numbers(cast, to, cast->to_size, from, cast->from_size, size / cast->from_size);
    else memcpy(to, from, size);
}

static bool sum_runs(const Runs *runs, const Span *span) {
    for (int64_t i = span->first; runs->sums && i < span->end; i++)
        runs->sums[i] = checksum(runs->memory + runs->places[i], runs->sizes[i], runs->sums[i]);
    return true;
}

/* Each part is summed while it is in the core's cache. */
static bool read_and_sum(const Runs *runs, int fd, int64_t i) {
    char *to = runs->memory + runs->places[i];
    int64_t whole = runs->sizes[i];
    Folded folded;
    start_checksum(&folded, runs->sums[i]);
    for (int64_t done = 0, size; done < whole; done += size) {
        size = whole - done < PART_BYTES || was_slow ? whole - done : PART_BYTES;
        if (!read_fully(fd, to + done, size, runs->offsets[i] + done)) return false;
        add_to_checksum(&folded, to + done, size);
    }
    runs->sums[i] = end_checksum(&folded, to, whole, runs->sums[i]);
    return true;
}

static bool read_span(Reader *reader, const Span *span) {
    const Runs *runs = reader->work->runs;
    int64_t offset = runs->offsets[span->first], place = runs->places[span->first];
    int fd = reader->file->fd;
    if (runs->sums && span->size > PART_BYTES) return read_and_sum(runs, fd, span->first);
    if (!span->buffered && !casts(runs))
        return read_fully(fd, runs->memory + place, span->size, offset) && sum_runs(runs, span);
    if (!reader->buffer && !(reader->buffer = malloc(casts(runs) ? PART_BYTES : BUFFER_BYTES)))
        return false;
    if (span->buffered) {
        if (!read_fully(fd, reader->buffer, span->size, offset)) return false;
        for (int64_t i = span->first; i < span->end; i++)
            deliver(runs, runs->places[i], reader->buffer + (runs->offsets[i] - offset), runs->sizes[i]);
        return sum_runs(runs, span);
    }
    for (int64_t done = 0; done < span->size; done += PART_BYTES) {
        int64_t size = span->size - done < PART_BYTES ? span->size - done : PART_BYTES;
        if (!read_fully(fd, reader->buffer, size, offset + done)) return false;
        deliver(runs, place + done / runs->cast.from_size * runs->cast.to_size, reader->buffer, size);
    }
    return true;
}

static Reader new_reader(Work *work) {
    return (Reader){work, work->runs->files, work->runs->files->reads, NULL};
}

/* A helper gives way to callers, each of which may always have one read in flight. */
static void *help(void *work) {
    Reader reader = new_reader(work);
    for (Span span; in_flight <= depth && take(&reader, &span);)
        if (!read_span(&reader, &span)) reader.work->failed = true;
    in_flight--;
    free(reader.buffer);
    return NULL;
}

static bool start_helper(Work *work, pthread_t *thread) {
    pthread_attr_t attributes;
    bool started = false;
    if (++in_flight <= depth && !pthread_attr_init(&attributes)) {
        pthread_attr_setstacksize(&attributes, HELPER_STACK_BYTES);
        started = !pthread_create(thread, &attributes, help, work);
        pthread_attr_destroy(&attributes);
    }
    if (!started) in_flight--;
    return started;
}

/* Starts a helper for each read that is left, as far as the depth allows. Gives their number. */
static int start_helpers(Reader ahead, pthread_t *threads, int count) {
    const Runs *runs = ahead.work->runs;
    for (int64_t at = ahead.work->next; at < runs->count && count < MOST_HELPERS; count++) {
        while (ahead.file_end <= at) ahead.file_end += (++ahead.file)->reads;
        at = span_at(runs, at, ahead.file_end).end;
        if (!start_helper(ahead.work, &threads[count])) break;
    }
    return count;
}

bool read_runs(const Runs *runs) {
    if (!runs->count) return true;
    Work work = {runs, 0, false};
    Reader reader = new_reader(&work);
    pthread_t helpers[MOST_HELPERS];
    int count = 0;
    long slept = sleeps();
    bool slow = was_slow, waited = false;
    in_flight++;
    for (Span span; take(&reader, &span);) {
        if (slow) count = start_helpers(reader, helpers, count);
        int64_t began = nanoseconds();
        if (!read_span(&reader, &span)) work.failed = true;
        long before = slept;
        slow = nanoseconds() - began > STALL_NANOSECONDS + span.size / 2 &&
               (slept = sleeps()) != before;
        waited |= slow;
    }
    in_flight--;
    was_slow = waited;
    free(reader.buffer);
    while (count--) pthread_join(helpers[count], NULL);
    return !work.failed;
}

bool are_unchanged(const File *files, int64_t count) {
    struct stat now;
    for (const File *file = files; file < files + count; file++)
        if (file->size != -1 &&
            (fstat(file->fd, &now) || !now.st_nlink || now.st_size != file->size ||
             now.st_ctim.tv_sec * (int64_t)1000000000 + now.st_ctim.tv_nsec != file->ctime_ns))
            return false;
    return true;
}
