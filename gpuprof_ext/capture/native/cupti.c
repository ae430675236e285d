/* The one gate to libcupti: attaching, its buffers, and detaching. */
#include "collector.h"

#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>

#include "cupti_abi.h"

#define DECLARE(name, arguments) static int(*name) arguments;
CUPTI_FUNCTIONS(DECLARE)

_Atomic int buffers_out;

static void *subscriber;
static _Atomic size_t buffer_size;
static _Atomic uint64_t refused_buffers;
enum { STAY, ASKED, FINALIZING };
static _Atomic int finalization;

static const char *failure(const char *call, int result) {
    static _Thread_local char message[256];
    const char *name = NULL;
    if (!result) return NULL;
    cuptiGetResultString(result, &name);
    snprintf(message, sizeof message, "%s returned %s (%d)", call, name ? name : "an unknown error", result);
    return message;
}

#define TRY(name, ...)                                           \
    do {                                                         \
        const char *problem = failure(#name, name(__VA_ARGS__)); \
        if (problem) return problem;                             \
    } while (0)

static const char *resolve(void) {
    void *library = dlopen(config.cupti, RTLD_NOW | RTLD_NODELETE);
    if (!library) return "dlopen could not load libcupti";
#define RESOLVE(name, arguments) \
    if (!(*(void **)&name = dlsym(library, #name))) return "libcupti has no " #name;
    if (!cuptiFinalize) {
        CUPTI_FUNCTIONS(RESOLVE)
    }
    dlclose(library);
    return NULL;
}

uint64_t bytes_in_use(void) { return bytes_stored + (uint64_t)buffers_out * buffer_size; }

static void on_buffer_wanted(uint8_t **buffer, size_t *size, size_t *max_records) {
    uint32_t owner = generation;
    *size = buffer_size;
    *max_records = 0;
    /* The window closes below the cap, so a refusal means that work already launched overflows it. */
    if ((*buffer = bytes_in_use() + *size <= config.max_bytes ? malloc(*size + sizeof owner) : NULL)) {
        memcpy(*buffer + *size, &owner, sizeof owner);
        buffers_out++;
    } else {
        *size = 0;
        refused_buffers++;
    }
}

static void keep(const void *record) {
    uint32_t kind;
    memcpy(&kind, record, sizeof kind);
    if (kind == ABI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
        /* The name points into CUPTI, which frees it on detaching. Its index takes its place. */
        char copy[KERNEL_SIZE];
        const char *name;
        memcpy(copy, record, sizeof copy);
        memcpy(&name, copy + KERNEL_NAME_OFFSET, sizeof name);
        uint64_t index = name ? store_text(KERNEL_NAMES, name, strlen(name)) : NONE;
        memcpy(copy + KERNEL_NAME_OFFSET, &index, sizeof index);
        store_append(KERNELS, copy, sizeof copy);
    }
    if (kind == ABI_ACTIVITY_KIND_MEMCPY) store_append(COPIES, record, COPY_SIZE);
    if (kind == ABI_ACTIVITY_KIND_MEMCPY2) store_append(PEER_COPIES, record, PEER_COPY_SIZE);
    if (kind == ABI_ACTIVITY_KIND_MEMSET) store_append(MEMSETS, record, MEMSET_SIZE);
}

static void on_buffer_full(void *context, uint32_t stream, uint8_t *buffer, size_t size, size_t valid) {
    (void)context, (void)stream;
    if (!buffer) return;
    /* After a failed flush, an earlier recording's buffer can come back during this one. */
    uint32_t owner;
    memcpy(&owner, buffer + size, sizeof owner);
    if (owner == generation) {
        pthread_mutex_lock(&gpu_lock);
        for (void *record = NULL; valid && !cuptiActivityGetNextRecord(buffer, valid, &record);) keep(record);
        pthread_mutex_unlock(&gpu_lock);
        buffers_out--;
    }
    free(buffer);
}

/* A CUPTI that is newer than the driver names calls that it then refuses, so one success is enough. */
static const char *enable_calls(uint32_t domain, bool on, bool detaching) {
    int result = 0, enabled = 0;
    for (uint32_t id = 1; id < CALLBACK_ID_LIMIT; id++) {
        if (calls_wanted(domain, id, detaching)) enabled += !(result = cuptiEnableCallback(on, subscriber, domain, id));
    }
    return enabled ? NULL : failure("cuptiEnableCallback", result);
}

const char *cupti_enable_calls(bool on) {
    const char *message = enable_calls(ABI_CB_DOMAIN_DRIVER_API, on, false);
    return message || !config.runtime_calls ? message : enable_calls(ABI_CB_DOMAIN_RUNTIME_API, on, false);
}

const char *cupti_enable_records(bool on) {
    const uint32_t kinds[] = {ABI_ACTIVITY_KIND_CONCURRENT_KERNEL, ABI_ACTIVITY_KIND_MEMCPY,
                              ABI_ACTIVITY_KIND_MEMCPY2, ABI_ACTIVITY_KIND_MEMSET};
    const bool wanted[] = {config.kernels, config.copies, config.copies, config.memsets};
    for (size_t index = 0; index < COUNT(kinds); index++) {
        if (wanted[index] && on) TRY(cuptiActivityEnable, kinds[index]);
        if (wanted[index] && !on) cuptiActivityDisable(kinds[index]);
    }
    return NULL;
}

static void learn_call_names(void) {
    static bool known;
    for (uint32_t domain = ABI_CB_DOMAIN_DRIVER_API; domain <= ABI_CB_DOMAIN_RUNTIME_API && !known; domain++) {
        for (uint32_t id = 1; id < CALLBACK_ID_LIMIT; id++) {
            const char *name = NULL;
            if (!cuptiGetCallbackName(domain, id, &name) && name) calls_learn(domain, id, name);
        }
    }
    known = true;
}

const char *cupti_attach(void) {
    const char *message = resolve();
    if (message) return message;
    learn_call_names();
    buffer_size = config.max_bytes / 32 < 1 << 20 ? config.max_bytes / 32 & ~UINT64_C(7) : 1 << 20;
    refused_buffers = 0;
    buffers_out = 0;
    subscriber = NULL;
    TRY(cuptiSubscribe, &subscriber, on_call, NULL);
    /* CUPTI's own clock is the wall clock, which can step. */
    TRY(cuptiActivityRegisterTimestampCallback, now);
    TRY(cuptiActivityRegisterCallbacks, on_buffer_wanted, on_buffer_full);
    return NULL;
}

const char *cupti_flush(bool forced) {
    TRY(cuptiActivityFlushAll, forced ? ABI_ACTIVITY_FLAG_FLUSH_FORCED : 0);
    return NULL;
}

/* UINT64_MAX if records were dropped and CUPTI does not say how many. */
uint64_t cupti_dropped(void) {
    size_t dropped = 0;
    bool known = !cuptiActivityGetNumDroppedRecords(NULL, 0, &dropped);
    return (known && dropped) || !refused_buffers ? dropped : UINT64_MAX;
}

uint32_t cupti_stream_id(void *context, void *stream, bool per_thread) {
    uint32_t id;
    return cuptiGetStreamIdEx(context, stream, per_thread, &id) ? NONE : id;
}

uint32_t cupti_version(void) {
    uint32_t version = 0;
    cuptiGetVersion(&version);
    return version;
}

void cupti_finalize_if_asked(void) {
    int asked = ASKED;
    if (finalization != ASKED || !atomic_compare_exchange_strong(&finalization, &asked, FINALIZING)) return;
    cuptiFinalize();
    finalization = STAY;
}

/* NVIDIA asks that cuptiFinalize run in the exit callback of a CUDA call. A thread that is busy launching
   gets the first chance, since it is then in no other call. Failing that, a harmless call is made here. */
void cupti_detach(Parting parting) {
    if (!subscriber) return;
    if (parting == STAY_ATTACHED) {
        cuptiUnsubscribe(subscriber);
    } else {
        enable_calls(ABI_CB_DOMAIN_DRIVER_API, true, true);
        finalization = ASKED;
        uint64_t deadline = now() + (parting == DETACH_BESIDE_A_THREAD ? 500 : 1) * MILLISECOND;
        while (finalization == ASKED && now() < deadline) usleep(200);
        int (*get_context)(void **) = driver_function("cuCtxGetCurrent");
        void *context;
        if (get_context && finalization == ASKED) get_context(&context);
        /* No callback comes while CUDA is not initialised, and then nothing needs synchronising. */
        cupti_finalize_if_asked();
        while (finalization != STAY) usleep(200);
    }
    subscriber = NULL;
}

/* Undoes a start that failed halfway. */
void cupti_abandon(void) {
    if (!subscriber) return;
    cupti_enable_records(false);
    cupti_flush(true);
    cupti_detach(STAY_ATTACHED);
}

void *driver_function(const char *name) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    void *function = driver ? dlsym(driver, name) : NULL;
    if (driver) dlclose(driver);
    return function;
}
