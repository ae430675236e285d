/* The native collector. It needs no CUDA or Python header, and no callback of it takes the GIL. */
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
#define GOLDEN_RATIO UINT64_C(0x9E3779B97F4A7C15) /* of 2^64: multiplying by it spreads bits */

/* ---- Records. raw.py holds the same layouts. Times are CLOCK_MONOTONIC nanoseconds. ---- */

typedef enum {
    /* under host_lock */
    NOTES, STATUS, STRINGS, THREADS, FRAMES, CALLS, RETURNS, RANGES, RANGE_ENDS,
    /* under gpu_lock */
    KERNEL_NAMES, KERNELS, COPIES, PEER_COPIES, MEMSETS,
    STREAM_COUNT
} Stream;

typedef enum { LIBRARY_FRAME, USER_FRAME, MODULE_FRAME } FrameRole;
typedef enum { PLAIN_RANGE, TORCH_RANGE, BACKWARD_RANGE } RangeRole;
typedef enum { BY_REQUEST, BY_DURATION, BY_CAP, BY_FAILURE } CloseReason;

typedef struct { uint32_t thread, name; } ThreadRecord;
typedef struct { uint32_t parent, file, function, line, role; } FrameRecord;
typedef struct { uint64_t start; uint32_t correlation, name, thread, stack; } CallRecord;
typedef struct { uint64_t end; uint32_t call, stream, result, unused; } ReturnRecord;
typedef struct { uint64_t start; uint32_t thread, name, extra, role; } RangeRecord;
typedef struct { uint64_t end, range; } RangeEndRecord;
typedef struct { uint64_t opened, closed, reason, dropped, gave_up, fault; } StatusRecord;

/* ---- What a recording is asked to do. library.py holds the same layout. ---- */

typedef struct {
    const char *cupti;      /* the path of libcupti */
    const char *file;       /* where to append the raw recording, or NULL */
    uint64_t warmup_ns;     /* UINT64_MAX: until gp_arm */
    uint64_t duration_ns;   /* 0: until gp_close */
    uint64_t max_bytes;
    uint32_t kernels, copies, memsets, runtime_calls, ranges;
} Config;

/* ---- store.c: append-only streams of bytes, and tables that give equal bytes one id ---- */

typedef struct { char *bytes; size_t size, capacity; } Bytes;
typedef struct { uint32_t offset, size, hash, value; } Entry;
typedef struct {
    Bytes keys, entries;
    uint32_t *slots, slot_count;
    uint32_t recent[1024]; /* by the key's address, to skip hashing */
} Table;

extern pthread_mutex_t host_lock, gpu_lock;
extern _Atomic uint64_t bytes_stored;
extern _Atomic bool out_of_memory;

void store_open(void);
void store_discard(void);
/* Returns the record's index in its stream, or NONE. */
uint32_t store_append(Stream stream, const void *record, size_t size);
uint32_t store_text(Stream stream, const char *text, size_t size);
bool store_spill(int file);
/* The entry is valid until the table next grows. A new one has the value NONE. */
Entry *table_find(Table *table, const void *key, size_t size);
void table_clear(Table *table);
size_t encode_utf8(char *out, size_t room, const void *characters, size_t count, int width);

/* ---- window.c ---- */

typedef enum { IDLE, WARMING, ARMED, OPEN, CLOSED, DRAINED } Phase;
typedef enum { STAY_ATTACHED, DETACH, UNDECIDED } Parting;

extern _Atomic Phase phase;
extern _Atomic uint32_t generation;
extern _Atomic bool ranges_wanted, declines_injection;
extern Config config;

uint64_t now(void);
bool start_thread(pthread_t *started, void *(*run)(void *));
/* These four need host_lock. */
bool window_has_room(void);
bool window_admits(uint64_t time, bool launches_work);
void window_close(CloseReason reason);
uint32_t this_thread(void);

EXPORT const char *gp_start(const Config *wanted);
EXPORT void gp_close(void);
EXPORT void gp_give_up(void);
EXPORT int gp_wait(int wanted, uint64_t timeout_ns);
EXPORT void gp_note(const char *json);
EXPORT void gp_release(Parting wanted, uint64_t timeout_ns);

/* ---- cupti.c: the one gate to libcupti. Functions that can fail return a message, or NULL. ---- */

const char *cupti_attach(void);
const char *cupti_enable_records(bool on);
const char *cupti_enable_calls(void);
const char *cupti_flush(bool forced);
bool cupti_next_record(uint8_t *buffer, size_t valid, void **record);
const char *cupti_reading_failure(void);
const char *cupti_dropped(uint64_t *count);
void cupti_detach(Parting parting);
void cupti_abandon(void);
void cupti_finalize_if_asked(void);
uint32_t cupti_stream_id(void *context, void *stream, bool per_thread);
uint32_t cupti_version(void);
void *driver_function(const char *name);
EXPORT int gp_is_subscribed(void);

/* ---- buffers.c ---- */

extern _Atomic int buffers_out;
extern _Atomic bool buffer_refused, refusing_is_safe;
extern _Atomic uint64_t surplus_records;

/* What is stored, and the buffers that CUPTI holds. */
uint64_t bytes_in_use(void);
void buffers_reset(uint64_t max_bytes);
void on_buffer_wanted(uint8_t **buffer, size_t *size, size_t *max_records);
void on_buffer_full(void *context, uint32_t stream, uint8_t *buffer, size_t size, size_t valid);

/* ---- calls.c ---- */

extern _Atomic int calls_in_flight, launches_in_flight;
extern _Atomic uint32_t device_fault;

void calls_learn(uint32_t domain, uint32_t id, const char *name);
bool calls_wanted(uint32_t domain, uint32_t id);
bool calls_pause_for(uint64_t ns);
void calls_forget_threads(void);
void calls_reset(void);
void on_call(void *unused, uint32_t domain, uint32_t id, const void *data);

/* ---- stacks.c and ranges.c. All but the first need host_lock. ---- */

EXPORT void gp_read_frames(const void *interpreter);
/* One more than the innermost frame's index, or 0. */
uint32_t python_stack(void);
void stacks_reset(void);
void ranges_catch_up(void);

/* ---- ranges.c, for nvtx.c ---- */

void range_push(const void *domain, const char *text);
void range_pop(const void *domain);
EXPORT uint64_t gp_range_start(const char *text);
EXPORT void gp_range_end(uint64_t ticket);
