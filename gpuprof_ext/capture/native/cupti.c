/* The one gate to libcupti: attaching, switching and detaching. */
#include "collector.h"

#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>

#include "cupti_abi.h"

enum { CUPTI_12_9 = 27 };

#define DECLARE(name, arguments) static int(*name) arguments;
CUPTI_FUNCTIONS(DECLARE)

static void *subscriber;
static bool stayed_attached;
static _Thread_local bool finalize_here;
static _Atomic int reading_result, finalize_result, unsubscribe_result;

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

bool cupti_next_record(uint8_t *buffer, size_t valid, void **record) {
    int result = cuptiActivityGetNextRecord(buffer, valid, record);
    /* These two mark the end of a buffer's complete records. */
    if (result && result != ABI_ERROR_MAX_LIMIT_REACHED && result != ABI_ERROR_INVALID_KIND) reading_result = result;
    return !result;
}

const char *cupti_reading_failure(void) { return failure("cuptiActivityGetNextRecord", reading_result); }

/* A CUPTI that is newer than the driver names calls that it then refuses, so one success is enough. */
static const char *enable_calls(uint32_t domain) {
    int result = 0, enabled = 0;
    for (uint32_t id = 1; id < CALLBACK_ID_LIMIT; id++) {
        if (calls_wanted(domain, id)) enabled += !(result = cuptiEnableCallback(1, subscriber, domain, id));
    }
    return enabled ? NULL : failure("cuptiEnableCallback", result);
}

/* There is no way back but cupti_detach. */
const char *cupti_enable_calls(void) {
    const char *message = enable_calls(ABI_CB_DOMAIN_DRIVER_API);
    return message || !config.runtime_calls ? message : enable_calls(ABI_CB_DOMAIN_RUNTIME_API);
}

const char *cupti_enable_records(bool on) {
    const uint32_t kinds[] = {ABI_ACTIVITY_KIND_CONCURRENT_KERNEL, ABI_ACTIVITY_KIND_MEMCPY,
                              ABI_ACTIVITY_KIND_MEMCPY2, ABI_ACTIVITY_KIND_MEMSET};
    const bool wanted[] = {config.kernels, config.copies, config.copies, config.memsets};
    const char *message = NULL;
    for (size_t index = 0; index < COUNT(kinds); index++) {
        if (!wanted[index]) continue;
        if (on) TRY(cuptiActivityEnable, kinds[index]);
        /* One kind that stays on is no reason to leave the others on. */
        int result = on ? 0 : cuptiActivityDisable(kinds[index]);
        if (result) message = failure("cuptiActivityDisable", result);
    }
    return message;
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
    buffers_reset(config.max_bytes);
    void *fresh;
    int result = cuptiSubscribe(&fresh, on_call, NULL);
    /* The subscription that is in the way can be our own, kept from the last recording. */
    if (result && !subscriber) return failure("cuptiSubscribe", result);
    if (!result) {
        subscriber = fresh;
        calls_forget_threads();
    }
    /* An older one crashes if it asks for a buffer and gets none (pytorch/kineto#1275). */
    refusing_is_safe = cupti_version() >= CUPTI_12_9;
    /* CUPTI's own clock is the wall clock, which can step. */
    TRY(cuptiActivityRegisterTimestampCallback, now);
    TRY(cuptiActivityRegisterCallbacks, on_buffer_wanted, on_buffer_full);
    /* If CUPTI stayed attached, a thread can still hold a buffer that this recording would not wait for,
       and records that came between the recordings count as dropped. */
    if (stayed_attached) {
        uint64_t earlier;
        cupti_flush(true);
        cupti_dropped(&earlier);
    }
    reading_result = finalize_result = unsubscribe_result = 0;
    return NULL;
}

const char *cupti_flush(bool forced) {
    TRY(cuptiActivityFlushAll, forced ? ABI_ACTIVITY_FLAG_FLUSH_FORCED : 0);
    return NULL;
}

/* The count is UINT64_MAX where CUPTI does not say how many records were dropped. */
const char *cupti_dropped(uint64_t *count) {
    size_t dropped = 0;
    int result = cuptiActivityGetNumDroppedRecords(NULL, 0, &dropped);
    *count = !result && (dropped || !buffer_refused) ? dropped + surplus_records : UINT64_MAX;
    return failure("cuptiActivityGetNumDroppedRecords", result);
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
    if (!finalize_here) return;
    finalize_here = false;
    finalize_result = cuptiFinalize();
}

/* Python holds the GIL meanwhile, so its threads begin no new calls. */
static bool others_fall_quiet(void) {
    for (uint64_t deadline = now() + 100 * MILLISECOND; now() < deadline;) {
        if (calls_pause_for(2 * MILLISECOND)) return true;
    }
    return false;
}

/* If a callback is switched off while a thread is inside that call, CUPTI loses track of the thread: it drops
   records in later recordings, and corrupts the heap after cuptiFinalize. So the callbacks stay on, idle,
   unless no thread is in a call. */
void cupti_detach(Parting parting) {
    buffers_reset(0);
    if (!subscriber) return;
    stayed_attached = true;
    /* Calls can only be seen through callbacks, and the window may never have opened. */
    if (parting == DETACH) cupti_enable_calls();
    if (!others_fall_quiet()) return;
    if (parting == DETACH) {
        /* NVIDIA asks that cuptiFinalize run in the exit callback of a CUDA call: here, a harmless one. */
        int (*get_context)(void **) = driver_function("cuCtxGetCurrent");
        void *context;
        finalize_here = true;
        if (get_context && !cuptiEnableCallback(1, subscriber, ABI_CB_DOMAIN_DRIVER_API, ABI_DRIVER_TRACE_CBID_cuCtxGetCurrent))
            get_context(&context);
        /* No callback comes while CUDA is not initialised, and then nothing needs synchronising. */
        cupti_finalize_if_asked();
        if (finalize_result) return;
        stayed_attached = false;
    } else if ((unsubscribe_result = cuptiUnsubscribe(subscriber))) {
        return;
    }
    subscriber = NULL;
}

/* Why the last recording could not leave CUPTI, or NULL. */
EXPORT const char *gp_parting_failure(void) {
    return finalize_result ? failure("cuptiFinalize", finalize_result) : failure("cuptiUnsubscribe", unsubscribe_result);
}

EXPORT int gp_is_subscribed(void) { return subscriber != NULL; }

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
