/* This library as NVTX's tool, named by NVTX_INJECTION64_PATH.

   CUPTI could take that role, but it forgets domains and registered names when it detaches, and which copy
   of it the process will use is not yet known when the extension loads. */
#include "collector.h"

#include <search.h>
#include <wchar.h>

#include "abi/nvtx.h"

#define LONGEST_NAME 1024

static _Atomic uint64_t pushes_seen;

/* Lets Python find out whether a library's NVTX calls arrive. */
EXPORT uint64_t gp_nvtx_pushes(void) { return pushes_seen; }

static const char *narrow(const wchar_t *text, char buffer[static LONGEST_NAME]) {
    buffer[text ? encode_utf8(buffer, LONGEST_NAME - 1, text, wcslen(text), sizeof *text) : 0] = 0;
    return buffer;
}

static const char *message_of(const EventAttributes *event, char buffer[static LONGEST_NAME]) {
    if (!event || event->messageType == ABI_NVTX_MESSAGE_UNKNOWN) return NULL;
    /* A registered string's handle is our own copy of its text. */
    return event->messageType == ABI_NVTX_MESSAGE_TYPE_UNICODE ? narrow(event->message, buffer) : event->message;
}

static bool wanted(void) { return window.phase != IDLE && window.wants_ranges; }

static int push(const void *domain, const char *text) {
    atomic_fetch_add_explicit(&pushes_seen, 1, memory_order_relaxed);
    if (wanted()) range_push(domain, text ? text : "");
    /* What the call returns without a tool. */
    return ABI_NVTX_NO_PUSH_POP_TRACKING;
}

static int domain_pop(const void *domain) {
    if (wanted()) range_pop(domain);
    return ABI_NVTX_NO_PUSH_POP_TRACKING;
}

static uint64_t start_a(const char *text) { return wanted() ? gp_range_start(text ? text : "") : 0; }

#define SCRATCH ((char[LONGEST_NAME]){0})

static int domain_push(const void *domain, const EventAttributes *event) { return push(domain, message_of(event, SCRATCH)); }
static int push_ex(const EventAttributes *event) { return domain_push(NULL, event); }
static int push_a(const char *text) { return push(NULL, text); }
static int push_w(const wchar_t *text) { return push(NULL, narrow(text, SCRATCH)); }
static int pop(void) { return domain_pop(NULL); }
static uint64_t start_ex(const EventAttributes *event) { return start_a(message_of(event, SCRATCH)); }
static uint64_t start_w(const wchar_t *text) { return start_a(narrow(text, SCRATCH)); }
static uint64_t domain_start(const void *domain, const EventAttributes *event) { return (void)domain, start_ex(event); }
static void domain_end(const void *domain, uint64_t ticket) { (void)domain, gp_range_end(ticket); }

/* A handle is the one lasting copy of its text, so equal names give equal handles. */
static const char *handle_a(const char *text) {
    static void *handles;
    pthread_mutex_lock(&host_lock);
    char *copy = strdup(text ? text : "");
    char **found = copy ? tsearch(copy, &handles, (int (*)(const void *, const void *))strcmp) : NULL;
    const char *handle = found ? *found : NULL;
    if (handle != copy) free(copy);
    pthread_mutex_unlock(&host_lock);
    return handle;
}

static const char *handle_w(const wchar_t *text) { return handle_a(narrow(text, SCRATCH)); }
static const char *register_a(const void *domain, const char *text) { return (void)domain, handle_a(text); }
static const char *register_w(const void *domain, const wchar_t *text) { return (void)domain, handle_w(text); }

static const struct { int module; unsigned id; void *function; } HOOKS[] = {
#define CORE(name, function) {ABI_NVTX_CB_MODULE_CORE, ABI_NVTX_CBID_CORE_##name, (void *)function}
#define CORE2(name, function) {ABI_NVTX_CB_MODULE_CORE2, ABI_NVTX_CBID_CORE2_##name, (void *)function}
    CORE(RangeStartEx, start_ex),
    CORE(RangeStartA, start_a),
    CORE(RangeStartW, start_w),
    CORE(RangeEnd, gp_range_end),
    CORE(RangePushEx, push_ex),
    CORE(RangePushA, push_a),
    CORE(RangePushW, push_w),
    CORE(RangePop, pop),
    CORE2(DomainRangeStartEx, domain_start),
    CORE2(DomainRangeEnd, domain_end),
    CORE2(DomainRangePushEx, domain_push),
    CORE2(DomainRangePop, domain_pop),
    CORE2(DomainRegisterStringA, register_a),
    CORE2(DomainRegisterStringW, register_w),
    CORE2(DomainCreateA, handle_a),
    CORE2(DomainCreateW, handle_w),
};

/* Each library that holds a copy of NVTX calls this once, at its first NVTX call. */
EXPORT int InitializeInjectionNvtx2(const void *(*export_table)(uint32_t)) {
    const ExportTableCallbacks *callbacks = export_table(ABI_NVTX_ETID_CALLBACKS);
    if (!callbacks) return 0;
    for (size_t index = 0; index < COUNT(HOOKS); index++) {
        void ***table;
        unsigned size;
        if (callbacks->GetModuleFunctionTable(HOOKS[index].module, &table, &size) && HOOKS[index].id < size)
            *table[HOOKS[index].id] = HOOKS[index].function;
    }
    return 1;
}
