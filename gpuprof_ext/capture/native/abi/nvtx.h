/* The part of NVTX's tool interface that the collector uses. A test holds it against NVTX's headers. */
#pragma once
#include <stddef.h>
#include <stdint.h>

enum {
    ABI_NVTX_NO_PUSH_POP_TRACKING = -2,
    ABI_NVTX_MESSAGE_UNKNOWN = 0,
    ABI_NVTX_MESSAGE_TYPE_UNICODE = 2,
    ABI_NVTX_ETID_CALLBACKS = 1,
    ABI_NVTX_CB_MODULE_CORE = 1,
    ABI_NVTX_CB_MODULE_CORE2 = 5,
    ABI_NVTX_CBID_CORE_RangeStartEx = 4,
    ABI_NVTX_CBID_CORE_RangeStartA = 5,
    ABI_NVTX_CBID_CORE_RangeStartW = 6,
    ABI_NVTX_CBID_CORE_RangeEnd = 7,
    ABI_NVTX_CBID_CORE_RangePushEx = 8,
    ABI_NVTX_CBID_CORE_RangePushA = 9,
    ABI_NVTX_CBID_CORE_RangePushW = 10,
    ABI_NVTX_CBID_CORE_RangePop = 11,
    ABI_NVTX_CBID_CORE2_DomainRangeStartEx = 2,
    ABI_NVTX_CBID_CORE2_DomainRangeEnd = 3,
    ABI_NVTX_CBID_CORE2_DomainRangePushEx = 4,
    ABI_NVTX_CBID_CORE2_DomainRangePop = 5,
    ABI_NVTX_CBID_CORE2_DomainRegisterStringA = 10,
    ABI_NVTX_CBID_CORE2_DomainRegisterStringW = 11,
    ABI_NVTX_CBID_CORE2_DomainCreateA = 12,
    ABI_NVTX_CBID_CORE2_DomainCreateW = 13,
};

typedef struct {
    uint64_t unread[4]; /* version, category, colour and payload */
    int32_t messageType;
    const void *message;
} EventAttributes;

typedef struct {
    size_t struct_size;
    int (*GetModuleFunctionTable)(int module, void ****table, unsigned *size);
} ExportTableCallbacks;
