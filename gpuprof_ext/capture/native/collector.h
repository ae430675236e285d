/* The native collector. It needs no CUDA or Python header, and no callback of it takes the GIL.

   Each file uses only those above it on this page. nvtx.c, inject.c and watch.c, which offer nothing, come last. */
#pragma once
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define MILLISECOND UINT64_C(1000000)
#define NONE UINT32_MAX
#define NEVER UINT64_MAX
#define GOLDEN_RATIO UINT64_C(0x9E3779B97F4A7C15) /* of 2^64: multiplying by it spreads bits */

/* ---- Records. raw.py holds the same layouts. Times are CLOCK_MONOTONIC nanoseconds. ---- */

typedef enum {
    /* under host_lock */
    NOTES, STATUS, STRINGS, THREADS, FRAMES, CALLS, RETURNS, RANGES, RANGE_ENDS,
    /* under gpu_lock */
    KERNEL_NAMES, KERNELS, COPIES, PEER_COPIES, MEMSETS,
    /* under host_lock again */
    SEQUENCES, CONTEXTS, SAMPLES, GRAPH_NODES, TIMINGS,
    STREAM_COUNT
} Stream;

typedef enum {
    LIBRARY_FRAME, USER_FRAME, MODULE_FRAME, OPTIMIZER_FRAME, ENGINE_FRAME, COMPILED_FRAME, APPLY_FRAME, FRAME_ROLE_COUNT
} FrameRole;
typedef enum { PLAIN_RANGE, TORCH_RANGE, BACKWARD_RANGE } RangeRole;
typedef enum { BY_REQUEST, BY_DURATION, BY_CAP, BY_FAILURE } CloseReason;

typedef struct { uint32_t thread, name; } ThreadRecord;
typedef struct { uint32_t parent, file, function, line, role; } FrameRecord;
typedef struct { uint64_t start; uint32_t correlation, name, thread, stack; } CallRecord;
/* A kernel's launch names no event, and has there what local_memory answered. */
typedef struct { uint64_t end; uint32_t call, stream, result, event; } ReturnRecord;
typedef struct { uint64_t start; uint32_t thread, name, extra, role; } RangeRecord;
typedef struct { uint64_t end, range; } RangeEndRecord;
typedef struct { uint64_t number; uint32_t range, unused; } SequenceRecord;
/* Written where it differs from its thread's last. node_number is NEVER for a node of no forward operation, and
   node_thread 0 outside backward. `continued` is as in Stack. */
typedef struct {
    uint64_t start, next_number, node_number;
    uint32_t thread, stack, torch_thread, node_thread, continued, unused;
} ContextRecord;
typedef struct { uint64_t time; uint32_t thread, stack; } SampleRecord;
typedef struct { uint64_t node, original, start; uint32_t thread, stack; } GraphNodeRecord;
/* How long one callback of a call took. */
typedef struct { uint64_t spent; } TimingRecord;
typedef struct { uint64_t opened, closed, reason, dropped, gave_up, fault; } StatusRecord;

/* ---- What a recording is asked to do. library.py holds the same layout. ---- */

typedef struct {
    const char *cupti;      /* the path of libcupti */
    const char *file;       /* where to append the raw recording, or NULL */
    uint64_t warmup_ns;     /* NEVER: until gp_arm */
    uint64_t duration_ns;   /* 0: until gp_close */
    uint64_t max_bytes;
    uint32_t kernels, copies, memsets, runtime_calls, ranges;
    uint32_t drains_on_request; /* whether the records stay on after the window, until gp_drain */
} Config;

/* ---- system.c ---- */

uint64_t now(void);
void make_condition(pthread_cond_t *condition);
void wait_until(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t deadline);
bool start_thread(pthread_t *started, void *(*run)(void *));
void *driver_function(const char *name);

/* ---- hold.c offers only what Python calls ---- */

/* ---- store.c: streams of bytes, and tables that give equal bytes one id ---- */

typedef struct { char *bytes; size_t size, capacity; } Bytes;
typedef struct { uint32_t offset, size, hash, value; } Entry;
typedef struct {
    Bytes keys, entries;
    uint32_t *slots, slot_count;
    uint32_t recent[1024]; /* by the key's address, to skip hashing */
} Table;

extern pthread_mutex_t host_lock, gpu_lock;
/* What the store holds, and what CUPTI holds in buffers. */
extern _Atomic uint64_t bytes_stored, bytes_lent;
extern _Atomic bool out_of_memory;

/* False if the file cannot be written. */
bool store_open(const char *file);
void store_spill(void);
void store_discard(void);
size_t store_untaken(void);
void store_forget_file(void);
/* Returns the record's index in its stream, or NONE. */
uint32_t store_append(Stream stream, const void *record, size_t size);
uint32_t store_text(Stream stream, const char *text, size_t size);
EXPORT size_t gp_take(int stream, char *out, size_t room);
EXPORT void gp_note(const char *json);
/* The entry is valid until the table next grows. A new one has the value NONE. */
Entry *table_find(Table *table, const void *key, size_t size);
/* Numbers the keys of a table in the order in which they first come. */
uint32_t table_serial(Table *table, const void *key, size_t size);
void table_clear(Table *table);
size_t encode_utf8(char *out, size_t room, const void *characters, size_t count, int width);

/* ---- cupti.c: the one gate to libcupti. Functions that can fail return a message, or NULL. ---- */

typedef enum { DETACHED, ATTACHED, SUBSCRIBED } Bond;
typedef void CallHandler(void *unused, uint32_t domain, uint32_t id, const void *data);
typedef void BufferGiver(uint8_t **buffer, size_t *size, size_t *max_records);
typedef void BufferTaker(void *context, uint32_t stream, uint8_t *buffer, size_t size, size_t valid);

const char *cupti_load(const char *path);
uint32_t cupti_version(void);
const char *cupti_call_name(uint32_t domain, uint32_t id);
const char *cupti_subscribe(CallHandler *handler, bool *is_new);
const char *cupti_register(BufferGiver *giver, BufferTaker *taker);
const char *cupti_switch_call(uint32_t domain, uint32_t id, bool on);
const char *cupti_switch_kind(uint32_t kind, bool on);
const char *cupti_flush(bool forced);
const char *cupti_dropped(size_t *count);
bool cupti_next_record(uint8_t *buffer, size_t valid, void **record);
const char *cupti_reading_failure(void);
uint32_t cupti_stream_id(void *context, void *stream, bool per_thread);
uint64_t cupti_node_id(void *node);
void cupti_unsubscribe(void);
void cupti_finalize(void);
void cupti_finalize_if_asked(void);
EXPORT Bond gp_bond(void);

/* ---- stacks.c. All but the first need host_lock. ---- */

typedef enum { OF_A_LAUNCH, OF_A_WAIT, OF_A_RANGE } Reading;
typedef struct {
    uint32_t node;      /* one more than the innermost frame's index, or 0 */
    uint32_t continued; /* how many outer calls of modules and optimizers go on since the last call; NONE for all */
    bool wants_names;
    const char *thread_state;
} Stack;

EXPORT void gp_read_frames(const void *interpreter);
Stack python_stack(Reading reading);
void stacks_reset(void);

/* ---- window.c: which moments are recorded. All need host_lock, as do the fields that are not atomic. ---- */

typedef enum { IDLE, WARMING, ARMED, OPEN, CLOSED, DRAINED, LEAVING } Phase;
typedef struct {
    _Atomic Phase phase;
    _Atomic uint32_t generation;
    _Atomic bool wants_ranges, wants_runtime_calls;
    Config config;
    StatusRecord status;
    uint64_t arm_at, close_at;
    pthread_cond_t changed;
} Window;

extern Window window;

void window_begin(const Config *config);
void window_enter(Phase next);
void window_arm(void);
void window_close(CloseReason reason);
bool window_is_full(void);
bool window_has_room(void);
bool window_admits(uint64_t time, bool launches_work);
uint32_t this_thread(void);

/* ---- autograd.c ---- */

void note_context(uint64_t time, uint32_t thread, Stack stack); /* needs host_lock */

/* ---- samples.c ---- */

void note_caller(uint64_t launched, uint32_t thread, Stack stack); /* needs host_lock */

/* ---- graph_nodes.c ---- */

void on_graph_node(uint32_t id, const void *resource);
void switch_graph_nodes(bool on);

/* ---- ranges.c ---- */

void ranges_catch_up(void); /* needs host_lock */
void range_push(const void *domain, const char *text);
void range_pop(const void *domain);
EXPORT uint64_t gp_range_start(const char *text);
EXPORT void gp_range_end(uint64_t ticket);

/* ---- buffers.c ---- */

typedef struct { _Atomic int out; _Atomic bool refused; _Atomic uint64_t surplus_records; } Lending;

extern Lending lending;

void buffers_reset(uint64_t max_bytes);
BufferGiver on_buffer_wanted;
BufferTaker on_buffer_full;

/* ---- call_traits.c ---- */

enum {
    RECORDED = 1 << 0, LAUNCHES_WORK = 1 << 1, POLLS = 1 << 2, PER_THREAD_STREAM = 1 << 3,
    STREAM_FIRST = 1 << 4, STREAM_SECOND = 1 << 5, EVENT_FIRST = 1 << 6, EVENT_SECOND = 1 << 7,
    BEGINS_CAPTURE = 1 << 8, ENDS_CAPTURE = 1 << 9, MAKES_CONDITION = 1 << 10, REPLAYS_GRAPH = 1 << 11,
    MAY_WAIT = 1 << 12,
    /* These decide whether CUPTI may be left, so they are watched in a warm-up too. */
    USES_GRAPH = BEGINS_CAPTURE | ENDS_CAPTURE | MAKES_CONDITION | REPLAYS_GRAPH,
};

uint16_t traits_of(const char *call);
bool is_fatal(uint32_t result);

/* ---- local_memory.c ---- */

/* One more than the place of the kernel among a driver call's parameters; 0 if it launches none. */
uint8_t kernel_place(const char *call);
/* One more than its bytes for each thread; 0 if unknown. */
uint32_t local_memory(void *handle, const char *name, uint32_t generation);

/* ---- calls.c ---- */

typedef struct { _Atomic int calls, launches; _Atomic uint32_t fault; } InFlight;

/* A graph that was replayed with records on, and then with records off, faults on the GPU at its first replay
   after cuptiFinalize (CUPTI 13.0). Without the second replay it is sound. */
typedef enum { NO_GRAPH, GRAPH_TRACED, GRAPH_NEEDS_CUPTI } GraphState;
typedef struct { _Atomic bool records_on; _Atomic GraphState state; } Graphs;

extern InFlight in_flight;
extern Graphs graphs;

const char *calls_subscribe(void);
const char *calls_switch(uint16_t traits, bool on);
bool calls_pause_for(uint64_t ns);
void calls_reset(void); /* needs host_lock */

/* ---- attachment.c: joining and leaving CUPTI ---- */

typedef enum { STAY_ATTACHED, DETACH } Parting;

const char *attach(void);
const char *switch_records(bool on);
void leave(Parting parting);

/* ---- pump.c ---- */

/* A function of CUPTI's, its structure, and the places in that of a sample's index and of the answer. */
typedef struct { int (*function)(void *); void *parameters; size_t *index; const void *answer; } PumpCall;
typedef struct { PumpCall clear, decode, count, time, evaluate; } PumpWorker;
typedef struct {
    PumpCall start, stop;
    PumpWorker workers[2];
    char *times, *values;           /* the ring */
    int (*failed)(void *);          /* the function that gave `result` */
    uint64_t period_ns, room, metrics;
    uint64_t due, reserved;         /* under the workers' turn */
    _Atomic uint64_t written, taken; /* counts of samples; Python raises the second */
    _Atomic uint64_t started, stopping, stopped, result;
    _Atomic uint64_t decoding_ns, decoded; /* the host's pace */
} Pump;

EXPORT void gp_pump(Pump *pump);

/* ---- recording.c ---- */

extern _Atomic bool declines_injection;

EXPORT const char *gp_start(const Config *wanted);
EXPORT void gp_close(void);
EXPORT void gp_drain(void);
EXPORT void gp_give_up(void);
EXPORT int gp_wait(int wanted, uint64_t timeout_ns);
EXPORT void gp_release(uint64_t timeout_ns);
EXPORT void gp_leave(Parting parting);
