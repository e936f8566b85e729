/* One call for a whole job: reads chunks, decodes them and places their values, a pass at a time.
 *
 * A pass is as many chunks as the buffers hold. The GIL is taken only to call a library's codec,
 * and for the hooks, by which Python does what is out of the ordinary. `kernel.py` lists those.
 */
#include "_arguments.h"

#include <semaphore.h>

#include "_bits.h"
#include "_inflate.h"
#include "_read.h"

/* `records.py` explains these. */
enum { SOUND, IMPLAUSIBLE, FAILED };
enum { NO_CODEC = -1, LIBRARY = 0, FEW_MATCHES = 2 };
#define CONTIGUOUS INT64_MAX
typedef struct {
    int64_t file, file_size, nbytes, limit, codec, inflates, shuffled, offset, size, at, staged, status;
} Chunk;

typedef struct {
    Py_buffer b[5]; /* Forms, links, positions, places and memory. */
    PyObject *convert, *flush;
    int64_t next; /* The first link that has not been placed. */
} Output;

typedef struct {
    Py_buffer b[4];
    PyObject *stored_view, *decoded_view, *codecs, *hooks;
    int in_place, way;
    long long pass_bytes;
    Output *outputs;
    Py_ssize_t outputs_count;
    PyThreadState *thread;

    /* A line for each chunk of a pass. */
    Chunk **sorted;
    int64_t *runs;
    File *files;
    Stream *streams;

    long long reads, bytes_read, chunks, bytes_decoded, reading, decoding;
    double least_cost; /* In nanoseconds for a stored byte, of any pass. */
} Job;

enum { CHUNKS, FILES, STORED, DECODED };
#define WITH_GIL(job, ...) \
    (PyEval_RestoreThread((job)->thread), (__VA_ARGS__), (job)->thread = PyEval_SaveThread())

static sem_t turns;
static bool takes_turns;

PyObject *kernel_set_decoders(PyObject *self, PyObject *args) {
    int count;
    if (!PyArg_ParseTuple(args, "i", &count)) return NULL;
    takes_turns = count > 0 && !sem_init(&turns, 0, count);
    Py_RETURN_NONE;
}

static bool dropped(PyObject *result) {
    Py_XDECREF(result);
    return result;
}

static bool call_hook(Job *job, const char *name, long long first, long long stop) {
    bool done;
    WITH_GIL(job, done = dropped(PyObject_CallMethod(job->hooks, name, "LL", first, stop)));
    return done;
}

/* ---- Cutting a pass ---- */

static bool is_raw(const Chunk *chunk) { return chunk->codec == NO_CODEC && !chunk->shuffled; }

static bool is_plausible(const Chunk *chunk) {
    return chunk->size > 0 && chunk->size <= chunk->limit && chunk->offset >= 0 &&
           chunk->offset <= chunk->file_size - chunk->size &&
           (chunk->codec != NO_CODEC || chunk->size == chunk->nbytes ||
            (chunk->limit == CONTIGUOUS && chunk->size < chunk->nbytes && !chunk->shuffled));
}

/* What a chunk needs of the buffer for stored bytes. Shuffled values wait there too. */
static int64_t staging(const Chunk *chunk) {
    if (chunk->status != SOUND || is_raw(chunk)) return 0;
    return chunk->size + (chunk->shuffled && chunk->codec != NO_CODEC ? chunk->nbytes : 0);
}

/* Gives the chunks of the next pass their places. Returns where it stops: at `first` if it cannot. */
static int64_t cut_pass(Job *job, Chunk *chunks, int64_t first, int64_t count) {
    int64_t stop = first, decoded = 0, staged = 0;
    for (; stop < count; stop++) {
        Chunk *chunk = &chunks[stop];
        if (chunk->status == SOUND && !is_plausible(chunk)) chunk->status = IMPLAUSIBLE;
        if (!job->in_place) chunk->at = decoded;
        if (!inside(&job->b[DECODED], chunk->at, chunk->nbytes) ||
            !inside(&job->b[STORED], staged, staging(chunk)) || chunk->shuffled < 0 ||
            (chunk->shuffled && chunk->nbytes % chunk->shuffled) ||
            (stop > first && chunk->nbytes > job->pass_bytes - decoded))
            break;
        decoded += chunk->nbytes, staged += staging(chunk);
    }
    return stop;
}

/* ---- Reading ---- */

static int in_file_order(const void *one, const void *other) {
    const Chunk *a = *(Chunk *const *)one, *b = *(Chunk *const *)other;
    if (a->file != b->file) return a->file < b->file ? -1 : 1;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

/* Raw chunks are read straight to where their values belong, and the others are staged. */
static bool read_chunks(Job *job, int64_t count, bool raw) {
    int64_t *offsets = job->runs, *sizes = offsets + count, *places = sizes + count;
    Runs runs = {job->files, offsets, sizes, places, 0, job->b[raw ? DECODED : STORED].buf};
    const File *held = job->b[FILES].buf, *end = held + job->b[FILES].len / sizeof(File);
    int64_t files = 0, number = 0;
    for (int64_t i = 0; i < count; i++) {
        const Chunk *chunk = job->sorted[i];
        if (is_raw(chunk) != raw) continue;
        if (!files || chunk->file != number) {
            /* In the list of held files, `reads` is each one's number. */
            for (number = chunk->file; held < end && held->reads != number;) held++;
            if (held == end) return false;
            job->files[files] = *held, job->files[files++].reads = 0;
        }
        int64_t at = runs.count++;
        offsets[at] = chunk->offset, sizes[at] = chunk->size;
        places[at] = raw ? chunk->at : chunk->staged;
        job->files[files - 1].reads++;
    }
    return read_runs(&runs) && are_unchanged(job->files, files);
}

static bool read_pass(Job *job, Chunk *chunks, int64_t first, int64_t stop) {
    int64_t count = 0, staged = 0, began = nanoseconds();
    for (Chunk *chunk = chunks + first; chunk < chunks + stop; chunk++)
        if (chunk->status == SOUND) job->sorted[count++] = chunk;
    qsort(job->sorted, count, sizeof *job->sorted, in_file_order);
    for (int64_t i = 0; i < count; i++) {
        Chunk *chunk = job->sorted[i], *before = job->sorted[i - !!i];
        chunk->staged = is_raw(chunk) ? -1 : staged;
        staged += is_raw(chunk) ? 0 : chunk->size;
        job->reads += before->file != chunk->file || before->offset + before->size != chunk->offset;
        job->bytes_read += chunk->size;
    }
    bool done = (read_chunks(job, count, true) && read_chunks(job, count, false)) ||
                call_hook(job, "read", first, stop);
    job->reading += nanoseconds() - began;
    return done;
}

/* ---- Decoding ---- */

/* With the GIL. The codec gets slices of Python's own views, which keep their memory alive. */
static bool call_codec(Job *job, Chunk *chunk, const Stream *stream) {
    int side = chunk->shuffled ? STORED : DECODED;
    int64_t at = (char *)stream->to - (char *)job->b[side].buf;
    PyObject *view = side == STORED ? job->stored_view : job->decoded_view;
    PyObject *codec = PyList_GetItem(job->codecs, chunk->codec), *result = NULL;
    if (!codec) return false;
    PyObject *data = PySequence_GetSlice(job->stored_view, chunk->staged, chunk->staged + chunk->size);
    PyObject *out = data ? PySequence_GetSlice(view, at, at + chunk->nbytes) : NULL;
    PyObject *arguments = out ? PyTuple_Pack(1, data) : NULL;
    PyObject *keywords = arguments ? Py_BuildValue("{sO}", "out", out) : NULL;
    if (keywords) result = PyObject_Call(codec, arguments, keywords);
    long long length = result ? PyObject_Length(result) : -1;
    Py_XDECREF(data), Py_XDECREF(out), Py_XDECREF(arguments), Py_XDECREF(keywords), Py_XDECREF(result);
    if (length == chunk->nbytes) return true;
    if (length >= 0)
        PyErr_Format(PyExc_ValueError, "it decodes to %lld bytes instead of %lld", length,
                     (long long)chunk->nbytes);
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    chunk->status = FAILED;
    long long number = chunk - (Chunk *)job->b[CHUNKS].buf;
    bool noted = dropped(PyObject_CallMethod(job->hooks, "refused", "LO", number, error));
    Py_XDECREF(type), Py_XDECREF(error), Py_XDECREF(traceback);
    return noted;
}

static bool call_codecs(Job *job, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        if (!job->streams[i].done && !call_codec(job, job->sorted[i], &job->streams[i])) return false;
    return true;
}

static bool decode_pass(Job *job, Chunk *chunks, int64_t first, int64_t stop) {
    uint8_t *stored = job->b[STORED].buf, *decoded = job->b[DECODED].buf;
    int64_t count = 0, planes = job->b[STORED].len, stored_bytes = 0;
    bool inflates = job->way != LIBRARY, done = true, left = false;
    for (Chunk *chunk = chunks + first; chunk < chunks + stop; chunk++) {
        if (!staging(chunk)) continue;
        bool coded = chunk->codec != NO_CODEC;
        uint8_t *from = stored + chunk->staged, *to = coded ? decoded + chunk->at : from;
        if (coded && chunk->shuffled) to = stored + (planes -= chunk->nbytes);
        job->sorted[count] = chunk;
        job->streams[count++] = (Stream){from, to, chunk->size, chunk->nbytes, !coded};
        inflates &= coded && chunk->inflates, stored_bytes += chunk->size;
    }
    if (!count) return true;
    while (takes_turns && sem_wait(&turns)) {}
    int64_t began = nanoseconds();
    if (inflates) inflate_together(job->streams, count, job->way == FEW_MATCHES);
    for (int64_t i = 0; i < count; i++) left |= !job->streams[i].done;
    if (left) WITH_GIL(job, done = call_codecs(job, count));
    for (int64_t i = 0; done && i < count; i++) {
        const Chunk *chunk = job->sorted[i];
        if (chunk->shuffled && chunk->status == SOUND)
            join_bytes((char *)decoded + chunk->at, (char *)job->streams[i].to,
                       chunk->nbytes / chunk->shuffled, chunk->shuffled);
    }
    int64_t spent = nanoseconds() - began;
    if (takes_turns) sem_post(&turns);
    double cost = (double)spent / stored_bytes;
    if (!job->least_cost || cost < job->least_cost) job->least_cost = cost;
    job->decoding += spent;
    return done;
}

/* ---- Placing ---- */

static bool get_converted(Output *output, long long stop, Py_buffer *values) {
    PyObject *result = PyObject_CallFunction(output->convert, "LL", (long long)output->next, stop);
    bool got = result && !PyObject_GetBuffer(result, values, PyBUF_SIMPLE);
    Py_XDECREF(result);
    return got;
}

static bool place_pass(Job *job, Output *output, const Chunk *chunks, int64_t first, int64_t stop) {
    const Py_buffer *b = output->b;
    const Link *links = b[1].buf;
    Target target = {numbers_of(b), numbers_of(b + 2), numbers_of(b + 3), bytes_of(b + 4), NULL};
    int64_t end = output->next;
    for (; end < b[1].len / (int64_t)sizeof(Link) && links[end].chunk < stop; end++)
        if (links[end].chunk < first) return false;
    if (end == output->next) return true;
    Py_buffer values = job->b[DECODED];
    bool converts = output->convert != Py_None, done = true;
    if (converts) WITH_GIL(job, done = get_converted(output, end, &values));
    if (!done) return false;
    for (; done && output->next < end; output->next++) {
        Link link = links[output->next];
        if (!converts) link.at = chunks[link.chunk].at;
        done = place_link(&link, bytes_of(&values), &target);
        if (done && link.last) WITH_GIL(job, done = dropped(PyObject_CallNoArgs(output->flush)));
    }
    if (converts) WITH_GIL(job, PyBuffer_Release(&values));
    return done;
}

/* ---- The job ---- */

static bool run_passes(Job *job, Chunk *chunks, int64_t count) {
    for (int64_t first = 0, stop; first < count; first = stop) {
        stop = cut_pass(job, chunks, first, count);
        if (stop == first || !read_pass(job, chunks, first, stop) ||
            !decode_pass(job, chunks, first, stop))
            return false;
        bool sound = true;
        for (const Chunk *chunk = chunks + first; chunk < chunks + stop; chunk++) {
            bool counts = chunk->status == SOUND && chunk->limit != CONTIGUOUS;
            job->chunks += counts, job->bytes_decoded += counts * chunk->nbytes;
            sound &= chunk->status == SOUND;
        }
        if (!sound && !call_hook(job, "supply", first, stop)) return false;
        for (Py_ssize_t i = 0; i < job->outputs_count; i++)
            if (!place_pass(job, &job->outputs[i], chunks, first, stop)) return false;
    }
    return true;
}

static bool get_outputs(Job *job, PyObject *outputs) {
    for (; job->outputs_count < PyTuple_Size(outputs); job->outputs_count++) {
        Output *output = &job->outputs[job->outputs_count];
        Py_buffer *b = output->b;
        if (!PyArg_ParseTuple(PyTuple_GetItem(outputs, job->outputs_count), "y*y*y*y*w*OO", b, b + 1,
                              b + 2, b + 3, b + 4, &output->convert, &output->flush))
            return false;
    }
    return true;
}

PyObject *kernel_decode(PyObject *self, PyObject *args) {
    Job job = {0};
    PyObject *outputs;
    if (!PyArg_ParseTuple(args, "w*y*O!O!pLO!iO!O", &job.b[CHUNKS], &job.b[FILES], &PyMemoryView_Type,
                          &job.stored_view, &PyMemoryView_Type, &job.decoded_view, &job.in_place,
                          &job.pass_bytes, &PyList_Type, &job.codecs, &job.way, &PyTuple_Type,
                          &outputs, &job.hooks))
        return NULL;
    int64_t count = job.b[CHUNKS].len / sizeof(Chunk);
    job.outputs = calloc(PyTuple_Size(outputs) + 1, sizeof *job.outputs);
    job.sorted = malloc((count + 1) * sizeof *job.sorted);
    job.runs = malloc((count + 1) * 3 * sizeof *job.runs);
    job.files = malloc((count + 1) * sizeof *job.files);
    job.streams = malloc((count + 1) * sizeof *job.streams);
    bool done = job.outputs && job.sorted && job.runs && job.files && job.streams;
    if (!done) PyErr_NoMemory();
    done = done && !PyObject_GetBuffer(job.stored_view, &job.b[STORED], PyBUF_WRITABLE) &&
           !PyObject_GetBuffer(job.decoded_view, &job.b[DECODED], PyBUF_WRITABLE) &&
           get_outputs(&job, outputs);
    if (done) {
        job.thread = PyEval_SaveThread();
        done = run_passes(&job, job.b[CHUNKS].buf, count);
        PyEval_RestoreThread(job.thread);
    }
    while (job.outputs_count--) release(job.outputs[job.outputs_count].b, 5);
    release(job.b, 4);
    free(job.outputs), free(job.sorted), free(job.runs), free(job.files), free(job.streams);
    if (!done) return outcome(false, "a chunk or a copy would leave its buffer");
    return Py_BuildValue("LLLLddd", job.reads, job.bytes_read, job.chunks, job.bytes_decoded,
                         job.reading / 1e9, job.decoding / 1e9, job.least_cost);
}
