/* The part of CUPTI's interface that the collector uses. A test holds it against CUPTI's headers. */
#pragma once
#include <stdint.h>

#include "record_layouts.h"

enum {
    ABI_CB_DOMAIN_DRIVER_API = 1,
    ABI_CB_DOMAIN_RUNTIME_API = 2,
    ABI_CB_DOMAIN_RESOURCE = 3,
    ABI_CBID_RESOURCE_GRAPHNODE_CREATED = 13,
    ABI_CBID_RESOURCE_GRAPHNODE_CLONED = 20,
    ABI_API_ENTER = 0,
    ABI_API_EXIT = 1,
    ABI_DRIVER_TRACE_CBID_cuCtxGetCurrent = 304,
    ABI_ACTIVITY_FLAG_FLUSH_FORCED = 1,
    ABI_ERROR_MAX_LIMIT_REACHED = 12,
    ABI_ERROR_INVALID_KIND = 21,
    /* Above every callback id of either domain. */
    CALLBACK_ID_LIMIT = 2048,
};

typedef struct {
    uint32_t callbackSite;
    const char *functionName;
    const void *functionParams;
    void *functionReturnValue;
    const char *symbolName;
    void *context;
    uint32_t contextUid;
    uint64_t *correlationData;
    uint32_t correlationId;
} CallbackData;

typedef struct { void *context, *stream, *resourceDescriptor; } ResourceData;
typedef struct { void *graph, *originalGraph, *node, *originalNode; } GraphData;

#define CUPTI_FUNCTIONS(X)                                                                   \
    X(cuptiGetVersion, (uint32_t *))                                                         \
    X(cuptiGetResultString, (int, const char **))                                            \
    X(cuptiSubscribe, (void **, void (*)(void *, uint32_t, uint32_t, const void *), void *)) \
    X(cuptiUnsubscribe, (void *))                                                            \
    X(cuptiGetCallbackName, (uint32_t, uint32_t, const char **))                             \
    X(cuptiEnableCallback, (uint32_t, void *, uint32_t, uint32_t))                           \
    X(cuptiGetStreamIdEx, (void *, void *, uint8_t, uint32_t *))                             \
    X(cuptiGetGraphNodeId, (void *, uint64_t *))                                             \
    X(cuptiActivityRegisterTimestampCallback, (uint64_t (*)(void)))                          \
    X(cuptiActivityRegisterCallbacks, (void (*)(uint8_t **, size_t *, size_t *),             \
                                       void (*)(void *, uint32_t, uint8_t *, size_t, size_t))) \
    X(cuptiActivityEnable, (uint32_t))                                                       \
    X(cuptiActivityDisable, (uint32_t))                                                      \
    X(cuptiActivityFlushAll, (uint32_t))                                                     \
    X(cuptiActivityGetNextRecord, (uint8_t *, size_t, void **))                              \
    X(cuptiActivityGetNumDroppedRecords, (void *, uint32_t, size_t *))                       \
    X(cuptiFinalize, (void))
