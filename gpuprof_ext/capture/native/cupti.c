/* The one gate to libcupti. */
#include "collector.h"

#include <dlfcn.h>
#include <stdio.h>

#include "abi/cupti.h"

#define DECLARE(name, arguments) int(*name) arguments;

static struct {
    CUPTI_FUNCTIONS(DECLARE)
    void *subscriber;
    _Atomic Bond bond;
    _Atomic int reading_result, finalize_result, unsubscribe_result;
} cupti;
static _Thread_local bool finalize_here;

static const char *failure(const char *call, int result) {
    static _Thread_local char message[256];
    const char *name = NULL;
    if (!result) return NULL;
    cupti.cuptiGetResultString(result, &name);
    snprintf(message, sizeof message, "%s returned %s (%d)", call, name ? name : "an unknown error", result);
    return message;
}

#define CALL(name, ...) failure(#name, cupti.name(__VA_ARGS__))

const char *cupti_load(const char *path) {
    void *library = dlopen(path, RTLD_NOW | RTLD_NODELETE);
    if (!library) return "dlopen could not load libcupti";
#define RESOLVE(name, arguments) \
    if (!(*(void **)&cupti.name = dlsym(library, #name))) return "libcupti has no " #name;
    if (!cupti.cuptiFinalize) {
        CUPTI_FUNCTIONS(RESOLVE)
    }
    dlclose(library);
    return NULL;
}

uint32_t cupti_version(void) {
    uint32_t version = 0;
    cupti.cuptiGetVersion(&version);
    return version;
}

const char *cupti_call_name(uint32_t domain, uint32_t id) {
    const char *name = NULL;
    return cupti.cuptiGetCallbackName(domain, id, &name) ? NULL : name;
}

const char *cupti_subscribe(CallHandler *handler, bool *is_new) {
    void *fresh;
    int result = cupti.cuptiSubscribe(&fresh, handler, NULL);
    cupti.finalize_result = cupti.unsubscribe_result = 0;
    if ((*is_new = !result)) cupti.subscriber = fresh, cupti.bond = SUBSCRIBED;
    /* The subscription that is in the way can be our own, kept from the last recording. */
    return cupti.bond == SUBSCRIBED ? NULL : failure("cuptiSubscribe", result);
}

const char *cupti_register(BufferGiver *giver, BufferTaker *taker) {
    cupti.reading_result = 0;
    /* CUPTI's own clock is the wall clock, which can step. */
    const char *message = CALL(cuptiActivityRegisterTimestampCallback, now);
    return message ? message : CALL(cuptiActivityRegisterCallbacks, giver, taker);
}

const char *cupti_switch_call(uint32_t domain, uint32_t id, bool on) {
    return CALL(cuptiEnableCallback, on, cupti.subscriber, domain, id);
}

const char *cupti_switch_kind(uint32_t kind, bool on) {
    return on ? CALL(cuptiActivityEnable, kind) : CALL(cuptiActivityDisable, kind);
}

const char *cupti_flush(bool forced) { return CALL(cuptiActivityFlushAll, forced ? ABI_ACTIVITY_FLAG_FLUSH_FORCED : 0); }

const char *cupti_dropped(size_t *count) { return CALL(cuptiActivityGetNumDroppedRecords, NULL, 0, count); }

bool cupti_next_record(uint8_t *buffer, size_t valid, void **record) {
    int result = cupti.cuptiActivityGetNextRecord(buffer, valid, record);
    /* These two mark the end of a buffer's complete records. */
    if (result && result != ABI_ERROR_MAX_LIMIT_REACHED && result != ABI_ERROR_INVALID_KIND) cupti.reading_result = result;
    return !result;
}

const char *cupti_reading_failure(void) { return failure("cuptiActivityGetNextRecord", cupti.reading_result); }

uint32_t cupti_stream_id(void *context, void *stream, bool per_thread) {
    uint32_t id;
    return cupti.cuptiGetStreamIdEx(context, stream, per_thread, &id) ? NONE : id;
}

uint64_t cupti_node_id(void *node) {
    uint64_t id;
    return node && !cupti.cuptiGetGraphNodeId(node, &id) ? id : 0;
}

void cupti_unsubscribe(void) {
    if (!(cupti.unsubscribe_result = cupti.cuptiUnsubscribe(cupti.subscriber))) cupti.bond = ATTACHED;
}

void cupti_finalize_if_asked(void) {
    if (!finalize_here) return;
    finalize_here = false;
    if (!(cupti.finalize_result = cupti.cuptiFinalize())) cupti.bond = DETACHED;
}

/* NVIDIA asks that cuptiFinalize run in the exit callback of a CUDA call: here, a harmless one. */
void cupti_finalize(void) {
    int (*get_context)(void **) = driver_function("cuCtxGetCurrent");
    void *context;
    finalize_here = true;
    if (get_context && !cupti_switch_call(ABI_CB_DOMAIN_DRIVER_API, ABI_DRIVER_TRACE_CBID_cuCtxGetCurrent, true))
        get_context(&context);
    /* No callback comes while CUDA is not initialised, and then nothing needs synchronising. */
    cupti_finalize_if_asked();
}

Bond gp_bond(void) { return cupti.bond; }

/* Why CUPTI could not be left, or NULL. */
EXPORT const char *gp_parting_failure(void) {
    return cupti.finalize_result ? failure("cuptiFinalize", cupti.finalize_result)
                                 : failure("cuptiUnsubscribe", cupti.unsubscribe_result);
}
