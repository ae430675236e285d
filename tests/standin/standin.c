/* A pretend GPU for tests: one library that plays both libcuda and libcupti.

   It behaves as the real ones were measured to: a runtime call and the driver call inside it share an id, an
   unforced flush keeps buffers with unfinished records, and kernel names are freed on finalizing.
   standin_set makes it misbehave. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "../../gpuprof_ext/capture/native/abi/cupti.h"

enum { DRIVER = 1, RUNTIME = 2, RECORD = 216, DRIVER_RECORD = 4, RUNTIME_RECORD = 5 };
enum { LAUNCH = 1, COPY, SET, DEVICE_SYNC, STREAM_SYNC, GRAPH, ALLOCATE, QUERY, GET_CONTEXT, CONDITION };
enum { EVENT_RECORD = CONDITION + 1, EVENT_WAIT, EVENT_SYNC, HOST_FUNCTION, BEGIN_CAPTURE, END_CAPTURE, CALL_COUNT };
static const char *NAMES[3][CALL_COUNT] = {
    {0},
    {0, "cuLaunchKernel", "cuMemcpyAsync", "cuMemsetD8Async", "cuCtxSynchronize", "cuStreamSynchronize",
     "cuGraphLaunch", "cuMemAlloc_v2", "cuEventQuery", "cuCtxGetCurrent", "cuGraphConditionalHandleCreate",
     "cuEventRecord", "cuStreamWaitEvent", "cuEventSynchronize", "cuLaunchHostFunc", "cuStreamBeginCapture_v2",
     "cuStreamEndCapture"},
    {0, "cudaLaunchKernel_v7000", "cudaMemcpyAsync_v3020", "cudaMemsetAsync_v3020", "cudaDeviceSynchronize_v3020",
     "cudaStreamSynchronize_v3020", "cudaGraphLaunch_v10000", "cudaMalloc_v3020", "cudaEventQuery_v3020",
     "cudaGetDevice_v3020", "cudaGraphConditionalHandleCreate_v12030", "cudaEventRecord_v3020",
     "cudaStreamWaitEvent_v3020", "cudaEventSynchronize_v3020", "cudaLaunchHostFunc_v10000",
     "cudaStreamBeginCapture_v10000", "cudaStreamEndCapture_v10000"}};

typedef struct Buffer { uint8_t *bytes; size_t size, used; struct Buffer *next; } Buffer;
typedef struct Name { char *text; struct Name *next; } Name;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void (*callback)(void *, uint32_t, uint32_t, const void *);
static void (*request)(uint8_t **, size_t *, size_t *);
static void (*complete)(void *, uint32_t, uint8_t *, size_t, size_t);
static uint64_t (*custom_clock)(void);
static bool callbacks[4][32], kinds[64];
static Buffer *buffers;
static Name *names;
static uint32_t correlation;
static uint64_t busy_until[64], dropped;
static char failing[64];
static _Atomic long version = 130001, devices = 1, hang_flush, hang_allocation, fault, lose_records, foreign_subscriber, finalized, attached;
/* With starts_late, CUDA counts as started only after cuInit. */
static _Atomic long starts_late, started;
/* How long registering for buffers takes, and how many of the next records CUPTI drops of its own accord. */
static _Atomic long registration_ms, drop_records;
/* CLOCK_REALTIME, but CLOCK_MONOTONIC_RAW under WSL. */
static _Atomic long own_clock;
/* How many copies a record stands for. */
static _Atomic long batch;
/* The harm that the real ones would have done: held up every launch until the GPU was idle, or spoilt a capture. */
static _Atomic long waited_for_gpu, capturing, broke_capture;
/* Or left a graph to fault: 1 once one is replayed with records, 2 once again without. */
static _Atomic long graph_state, broke_graph;

static uint64_t clock_now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}
static uint64_t monotonic(void) { return clock_now(CLOCK_MONOTONIC); }
static uint64_t stamp(uint64_t time) {
    static uint64_t offset;
    if (!offset) offset = clock_now((clockid_t)own_clock) - monotonic();
    return custom_clock ? time : time + offset;
}

static _Atomic long *setting(const char *name) {
#define SETTING(variable) if (!strcmp(name, #variable)) return &variable;
    SETTING(version) SETTING(devices) SETTING(hang_flush) SETTING(fault) SETTING(lose_records)
    SETTING(foreign_subscriber) SETTING(finalized) SETTING(attached) SETTING(hang_allocation) SETTING(starts_late)
    SETTING(registration_ms) SETTING(drop_records) SETTING(own_clock) SETTING(batch)
    SETTING(waited_for_gpu) SETTING(broke_capture) SETTING(broke_graph)
    abort();
}
void standin_set(const char *name, long value) { *setting(name) = value; }
long standin_get(const char *name) {
    if (!strcmp(name, "callbacks")) return memchr(callbacks, true, sizeof callbacks) != NULL;
    return strcmp(name, "subscribed") ? *setting(name) : callback != NULL;
}
uint64_t standin_stamp(uint64_t time) { return stamp(time); }
void standin_fail(const char *function) { snprintf(failing, sizeof failing, "%s", function); }

#define MAY_FAIL if (!strcmp(failing, __func__)) return 999
#define LOCKED(statements) pthread_mutex_lock(&lock); statements; pthread_mutex_unlock(&lock)
#define PUT(type, offset, value) do { type put = (value); memcpy(record + (offset), &put, sizeof put); } while (0)

static uint64_t end_of(const uint8_t *record) {
    uint32_t kind;
    uint64_t end = 0;
    memcpy(&kind, record, 4);
    if (kind != DRIVER_RECORD && kind != RUNTIME_RECORD) memcpy(&end, record + 24, 8);
    return end;
}

static void deliver(bool forced, bool only_full) {
    Buffer *ready = NULL;
    pthread_mutex_lock(&lock);
    uint64_t time = stamp(monotonic());
    for (Buffer **link = &buffers, *buffer; (buffer = *link);) {
        bool finished = !only_full || buffer->used + RECORD > buffer->size;
        for (size_t at = 0; at < buffer->used && finished; at += RECORD) {
            if (end_of(buffer->bytes + at) <= time) continue;
            if (forced) memset(buffer->bytes + at + 16, 0, 16);
            else finished = false;
        }
        if (finished) *link = buffer->next, buffer->next = ready, ready = buffer;
        else link = &buffer->next;
    }
    __typeof__(complete) hand_over = complete;
    pthread_mutex_unlock(&lock);
    for (Buffer *next; ready; ready = next) {
        hand_over(NULL, 0, ready->bytes, ready->size, ready->used);
        next = ready->next;
        free(ready);
    }
}

static void emit(uint8_t *record, uint32_t kind, const char *name) {
    PUT(uint32_t, 0, kind);
    pthread_mutex_lock(&lock);
    bool wanted = kinds[kind] && !lose_records, full = false;
    if (wanted && (!request || drop_records)) wanted = false, dropped++, drop_records -= drop_records > 0;
    if (wanted && (!buffers || buffers->used + RECORD > buffers->size)) {
        Buffer fresh = {0};
        size_t unused;
        __typeof__(request) ask = request;
        pthread_mutex_unlock(&lock);
        ask(&fresh.bytes, &fresh.size, &unused);
        /* The real one crashes (pytorch/kineto#1275). */
        if (!fresh.bytes && version < 27) puts("a buffer was refused to a CUPTI before 12.9"), exit(70);
        pthread_mutex_lock(&lock);
        fresh.next = buffers;
        if (fresh.bytes) *(buffers = malloc(sizeof fresh)) = fresh;
        else wanted = false, dropped++;
        full = true;
    }
    if (wanted && name) {
        Name *known = names;
        while (known && strcmp(known->text, name)) known = known->next;
        if (!known) *(known = malloc(sizeof *known)) = (Name){strdup(name), names}, names = known;
        PUT(char *, 104, known->text);
    }
    uint64_t times[2];
    uint8_t *place = record + (kind == DRIVER_RECORD || kind == RUNTIME_RECORD ? 8 : 16);
    memcpy(times, place, sizeof times);
    times[0] = stamp(times[0]), times[1] = stamp(times[1]);
    memcpy(place, times, sizeof times);
    if (wanted) memcpy(buffers->bytes + buffers->used, record, RECORD), buffers->used += RECORD;
    pthread_mutex_unlock(&lock);
    if (full) deliver(false, true);
}

static void run_on_gpu(uint8_t *record, uint32_t stream, uint64_t ns) {
    pthread_mutex_lock(&lock);
    uint64_t soon = monotonic() + 1000, *busy = &busy_until[stream % 64], start = *busy > soon ? *busy : soon;
    *busy = start + ns;
    PUT(uint64_t, 16, start);
    PUT(uint64_t, 24, start + ns);
    pthread_mutex_unlock(&lock);
}

typedef struct { uint32_t id, correlation; int result; void *handles[2]; uint64_t data[3], start[3]; bool told[3]; } Call;

static void cross(Call *call, uint32_t domain, uint32_t site) {
    LOCKED(__typeof__(callback) tell = callbacks[domain][call->id] ? callback : NULL);
    if (site == ABI_API_ENTER) call->start[domain] = monotonic(), call->told[domain] = tell;
    /* The real one goes on to lose records and corrupt the heap. */
    if (!tell && call->told[domain] && call->id != GET_CONTEXT) puts("a callback was switched off inside its call"), exit(70);
    CallbackData data = {site, NAMES[domain][call->id], call->handles, &call->result, 0, 0, 1,
                         &call->data[domain], call->correlation};
    if (tell && call->told[domain]) tell(NULL, domain, call->id, &data);
    if (site == ABI_API_ENTER) return;
    uint8_t record[RECORD] = {0};
    PUT(uint32_t, 4, call->id);
    PUT(uint64_t, 8, call->start[domain]);
    PUT(uint64_t, 16, monotonic());
    PUT(uint32_t, 28, syscall(SYS_gettid));
    PUT(uint32_t, 32, call->correlation);
    emit(record, domain == DRIVER ? DRIVER_RECORD : RUNTIME_RECORD, NULL);
}

static Call enter(uint32_t id, uint32_t stream) {
    LOCKED(Call call = {.id = id}; call.correlation = ++correlation);
    call.handles[0] = (void *)(uintptr_t)stream;
    cross(&call, RUNTIME, ABI_API_ENTER);
    cross(&call, DRIVER, ABI_API_ENTER);
    return call;
}

static int leave(Call *call) {
    cross(call, DRIVER, ABI_API_EXIT);
    cross(call, RUNTIME, ABI_API_EXIT);
    return call->result;
}

static void kernel(const Call *call, const char *name, uint64_t ns, uint32_t stream, uint64_t node) {
    uint8_t record[RECORD] = {0};
    const int32_t shape[] = {264, 2, 1, 128, 1, 1, 1024, 2048};
    run_on_gpu(record, stream, ns);
    PUT(uint16_t, 6, 32);
    PUT(uint32_t, 48, stream);
    memcpy(record + 52, shape, sizeof shape);
    PUT(uint32_t, 92, call->correlation);
    PUT(uint64_t, 144, node);
    PUT(uint32_t, 156, node >> 32);
    emit(record, ABI_ACTIVITY_KIND_CONCURRENT_KERNEL, name);
}

/* Graphs are numbered from 10, and the executable form of each follows it. A node's id begins with that. */
static struct { char name[64]; uint64_t ns; } captured[64][256];
static uint32_t graph_count = 8, node_counts[64];

static void announce_node(uint32_t id, uint64_t node, uint64_t original) {
    LOCKED(__typeof__(callback) tell = callbacks[ABI_CB_DOMAIN_RESOURCE][id] ? callback : NULL);
    GraphData graph = {.node = (void *)node, .originalNode = (void *)original};
    if (tell) tell(NULL, ABI_CB_DOMAIN_RESOURCE, id, &(ResourceData){.resourceDescriptor = &graph});
}

void standin_launch(const char *name, uint64_t ns, uint32_t stream) {
    Call call = enter(LAUNCH, stream);
    if (capturing == stream && stream) {
        uint32_t graph = graph_count % 64, node = node_counts[graph]++ % 256;
        snprintf(captured[graph][node].name, sizeof captured[graph][node].name, "%s", name);
        captured[graph][node].ns = ns;
        announce_node(ABI_CBID_RESOURCE_GRAPHNODE_CREATED, (uint64_t)graph_count << 32 | node, 0);
    } else {
        kernel(&call, name, ns, stream, 0);
    }
    leave(&call);
}

/* Of the graph that was captured last. */
uint32_t standin_instantiate(void) {
    for (uint64_t node = 0, graph = graph_count; node < node_counts[graph % 64]; node++) {
        announce_node(ABI_CBID_RESOURCE_GRAPHNODE_CREATED, (graph + 1) << 32 | node, 0);
        announce_node(ABI_CBID_RESOURCE_GRAPHNODE_CLONED, (graph + 1) << 32 | node, graph << 32 | node);
    }
    return graph_count;
}

static void *launch_as(void *thread_name) {
    pthread_setname_np(pthread_self(), thread_name);
    standin_launch("kernel", 1000, 7);
    return NULL;
}

/* From a thread that Python does not know. */
void standin_launch_from_thread(char *thread_name) {
    pthread_t thread;
    pthread_create(&thread, NULL, launch_as, thread_name);
    pthread_join(thread, NULL);
}

static Call begin_replay(void) {
    Call call = enter(GRAPH, 7);
    LOCKED(if (graph_state < 2) graph_state = kinds[ABI_ACTIVITY_KIND_CONCURRENT_KERNEL] ? 1 : 2 * graph_state);
    return call;
}

void standin_replay(const char *name, uint32_t kernels) {
    Call call = begin_replay();
    while (kernels--) kernel(&call, name, 100, 7, UINT64_C(3) << 32);
    leave(&call);
}

void standin_replay_captured(uint32_t graph) {
    Call call = begin_replay();
    for (uint64_t node = 0; node < node_counts[graph % 64]; node++)
        kernel(&call, captured[graph % 64][node].name, captured[graph % 64][node].ns, 7, (uint64_t)(graph + 1) << 32 | node);
    leave(&call);
}

/* A direction of 0 makes a memset, and one of 10 a copy from GPU 0 to GPU 1. */
void standin_copy(uint64_t bytes, uint8_t direction, uint8_t source, uint8_t destination) {
    uint8_t record[RECORD] = {0, 0, 0, 0, direction, source, destination};
    Call call = enter(direction ? COPY : SET, 7);
    run_on_gpu(record, 7, 1000 + bytes / 50);
    PUT(uint64_t, 8, bytes);
    PUT(uint32_t, 40, 7);
    PUT(uint32_t, direction == 10 ? 60 : 44, call.correlation);
    if (direction == 10) PUT(uint32_t, 52, 1);
    else PUT(uint64_t, COPY_COUNT_OFFSET, (uint64_t)batch);
    if (!direction) PUT(uint16_t, 50, destination);
    emit(record, direction == 10 ? ABI_ACTIVITY_KIND_MEMCPY2 : direction ? ABI_ACTIVITY_KIND_MEMCPY : ABI_ACTIVITY_KIND_MEMSET, NULL);
    leave(&call);
}

/* Stream 0 stands for the whole device. */
int standin_synchronize(uint32_t stream) {
    Call call = enter(stream ? STREAM_SYNC : DEVICE_SYNC, stream);
    for (uint32_t each = 0; each < 64 && !fault; each++) {
        LOCKED(uint64_t until = !stream || stream % 64 == each ? busy_until[each] : 0);
        while (monotonic() < until) usleep(50);
    }
    call.result = (int)fault;
    return leave(&call);
}

int standin_query(void) {
    Call call = enter(QUERY, 0);
    LOCKED(call.result = monotonic() < busy_until[7] ? 600 : 0);
    return leave(&call);
}

void standin_allocate(void) {
    Call call = enter(ALLOCATE, 0);
    if (hang_allocation) hang_allocation++;
    while (hang_allocation) usleep(100);
    leave(&call);
}

void standin_add_condition(void) {
    Call call = enter(CONDITION, 0);
    leave(&call);
}

/* A call that only names streams and events, by its name in the driver. */
void standin_call(const char *name, uint32_t first, uint32_t second) {
    uint32_t id = EVENT_RECORD;
    while (strcmp(NAMES[DRIVER][id], name)) id++;
    Call call = enter(id, first);
    call.handles[1] = (void *)(uintptr_t)second;
    if (id == BEGIN_CAPTURE) node_counts[(graph_count += 2) % 64] = 0;
    if (id == BEGIN_CAPTURE || id == END_CAPTURE) capturing = id == BEGIN_CAPTURE ? first : 0;
    leave(&call);
}

static bool gpu_is_busy(void) {
    bool busy = false;
    LOCKED(for (uint32_t each = 0; each < 64; each++) busy |= monotonic() < busy_until[each]);
    return busy;
}

void standin_reset(void) {
    LOCKED(memset(busy_until, 0, sizeof busy_until));
    failing[0] = 0;
    version = 130001, devices = 1, hang_flush = fault = lose_records = foreign_subscriber = 0;
    registration_ms = drop_records = batch = waited_for_gpu = capturing = broke_capture = graph_state = broke_graph = 0;
}

/* CUPTI's worker thread is gone in a forked child, and a flush waits for it for ever. */
static void before_fork(void) { pthread_mutex_lock(&lock); }
static void after_fork(void) { pthread_mutex_unlock(&lock); }
static void after_fork_in_child(void) { after_fork(), hang_flush = attached; }
__attribute__((constructor)) static void set_up(void) { pthread_atfork(before_fork, after_fork, after_fork_in_child); }

/* ---- libcuda ---- */

int cuInit(unsigned flags) {
    const char *tool = getenv("CUDA_INJECTION64_PATH");
    void *library = !started && tool ? dlopen(tool, RTLD_NOW) : NULL;
    started = true;
    if (library) ((int (*)(void))dlsym(library, "InitializeInjection"))();
    return (int)flags;
}
int cuCtxGetCurrent(void **context) {
    Call call = enter(GET_CONTEXT, 0);
    *context = NULL;
    return leave(&call);
}
int cuCtxGetLimit(size_t *value, int which) { return *value = (size_t)which, (int)fault; }
int cuDevicePrimaryCtxRetain(void **context, int gpu) { return *context = &lock, gpu; }
int cuDevicePrimaryCtxRelease_v2(int gpu) { return gpu; }
int cuCtxPushCurrent_v2(void *context) { return !context; }
int cuCtxPopCurrent_v2(void **context) { return *context = &lock, 0; }
int cuEventCreate(void **event, unsigned flags) { return *event = &lock, !flags; }
int cuEventDestroy_v2(void *event) { return !event; }
int cuCtxRecordEvent(void *context, void *event) { return broke_capture += capturing, !context || !event; }
/* CUPTI tells of the profiler's own calls as of any others. */
int cuEventQuery(void *event) {
    Call call = enter(QUERY, 0);
    call.result = !event ? 1 : gpu_is_busy() ? 600 : 0;
    return leave(&call);
}
int cuCtxSynchronize(void) {
    Call call = enter(DEVICE_SYNC, 0);
    for (broke_capture += capturing; gpu_is_busy();) usleep(200);
    return leave(&call);
}
/* The legacy stream is number 7. */
int cuStreamQuery(void *stream) { return stream ? 1 : standin_query(); }
int cuStreamIsCapturing(void *stream, int *status) { return *status = !stream && capturing == 7, 0; }
int cuDriverGetVersion(int *number) { return *number = 13000, 0; }
int cuDeviceGetCount(int *count) { return *count = (int)devices, starts_late && !started ? 3 : 0; }
int cuDeviceGetName(char *name, int size, int gpu) { return snprintf(name, size, "Stand-in GPU"), gpu >= devices; }
int cuDeviceGetUuid_v2(char *uuid, int gpu) { return memset(uuid, gpu + 1, 16), 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int gpu) { return *bytes = 1ull << 33, gpu >= devices; }
int cuDeviceGetAttribute(int *value, int which, int gpu) { return *value = which == 16 ? 132 : which == 75 ? 9 : 0, gpu >= devices; }
/* A launch's first parameter is its stream, which stands for the kernel here: stream 1024 has that much. */
int cuFuncGetAttribute(int *value, int which, void *kernel) { return *value = (int)((uintptr_t)kernel & 1024), which != 3; }
int cuDevicePrimaryCtxGetState(int gpu, unsigned *flags, int *active) { return *flags = 0, *active = 1, gpu >= devices; }

/* ---- libcupti ---- */

int cuptiGetVersion(uint32_t *number) { return *number = (uint32_t)version, 0; }
int cuptiGetResultString(int result, const char **name) {
    return *name = result == 39 ? "CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED" : "CUPTI_ERROR_UNKNOWN", 0;
}
int cuptiGetErrorMessage(int result, const char **text) { return cuptiGetResultString(result, text); }
int cuptiSetThreadIdType(int type) { return !type; }
int cuptiSubscribe(void **subscriber, __typeof__(callback) function, void *unused) {
    MAY_FAIL;
    LOCKED(bool taken = callback || foreign_subscriber; if (!taken) callback = function);
    if (!taken && !attached) waited_for_gpu += gpu_is_busy();
    if (!taken) attached = 1, *subscriber = &callback;
    return (void)unused, taken ? 39 : 0;
}
int cuptiUnsubscribe(void *subscriber) {
    MAY_FAIL;
    LOCKED(callback = NULL);
    return !subscriber;
}
int cuptiGetCallbackName(uint32_t domain, uint32_t id, const char **name) {
    return id >= CALL_COUNT || !(*name = NAMES[domain][id]);
}
int cuptiEnableCallback(uint32_t on, void *subscriber, uint32_t domain, uint32_t id) {
    MAY_FAIL;
    LOCKED(callbacks[domain][id == ABI_DRIVER_TRACE_CBID_cuCtxGetCurrent ? GET_CONTEXT : id] = on);
    return !subscriber;
}
int cuptiGetGraphNodeId(void *node, uint64_t *id) { return *id = (uintptr_t)node, 0; }
int cuptiGetTimestamp(uint64_t *time) {
    LOCKED(*time = foreign_subscriber ? 7 : stamp(monotonic()));
    return 0;
}
int cuptiGetStreamIdEx(void *context, void *stream, uint8_t per_thread, uint32_t *id) {
    MAY_FAIL;
    return (void)context, *id = (uint32_t)(uintptr_t)stream, per_thread;
}
int cuptiActivityRegisterTimestampCallback(__typeof__(custom_clock) function) {
    MAY_FAIL;
    LOCKED(custom_clock = function);
    return 0;
}
int cuptiActivityRegisterCallbacks(__typeof__(request) wanted, __typeof__(complete) full) {
    MAY_FAIL;
    if (registration_ms) usleep((useconds_t)registration_ms * 1000);
    LOCKED(request = wanted; complete = full);
    return attached = 1, 0;
}
int cuptiActivityEnable(uint32_t kind) {
    MAY_FAIL;
    LOCKED(kinds[kind] = true);
    return 0;
}
int cuptiActivityDisable(uint32_t kind) {
    MAY_FAIL;
    LOCKED(kinds[kind] = false);
    return 0;
}
int cuptiActivityFlushAll(uint32_t forced) {
    MAY_FAIL;
    while (hang_flush) usleep(1000);
    deliver(forced, false);
    return 0;
}
int cuptiActivityGetNextRecord(uint8_t *buffer, size_t valid, void **record) {
    MAY_FAIL;
    *record = *record ? (uint8_t *)*record + RECORD : buffer;
    return (uint8_t *)*record + RECORD > buffer + valid ? 12 : 0;
}
int cuptiActivityGetNumDroppedRecords(void *context, uint32_t stream, size_t *count) {
    MAY_FAIL;
    LOCKED(*count = dropped; dropped = 0);
    return context || stream;
}
int cuptiFinalize(void) {
    MAY_FAIL;
    waited_for_gpu += gpu_is_busy();
    broke_graph += graph_state == 2;
    graph_state = 0;
    pthread_mutex_lock(&lock);
    callback = NULL, custom_clock = NULL, request = NULL;
    memset(callbacks, 0, sizeof callbacks);
    memset(kinds, 0, sizeof kinds);
    for (Name *next; names; names = next) next = names->next, free(names->text), free(names);
    for (Buffer *next; buffers; buffers = next) next = buffers->next, free(buffers->bytes), free(buffers);
    pthread_mutex_unlock(&lock);
    finalized += attached;
    attached = foreign_subscriber = 0;
    return 0;
}
