/* Host calls, from CUPTI's callback API. This is the hot path: it runs twice for each launch. */
#include "collector.h"

#include "cupti_abi.h"

enum { RECORDED = 1, LAUNCHES_WORK = 2, NAMES_STREAM = 4, PER_THREAD_STREAM = 8, POLLS = 16, DETACH_TRIGGER = 32 };

_Atomic int calls_in_flight, launches_in_flight;
_Atomic uint32_t device_fault;

static uint8_t traits[2][CALLBACK_ID_LIMIT];
static uint32_t names[2][CALLBACK_ID_LIMIT]; /* one more than the index in STRINGS */

static bool mentions(const char *name, const char *const *words) {
    for (; *words; words++) {
        if (strstr(name, *words)) return true;
    }
    return false;
}

#define MENTIONS(name, ...) mentions(name, (const char *const[]){__VA_ARGS__, NULL})

/* Calls are chosen by name, so that a new CUDA's calls need no new table. */
void calls_learn(uint32_t domain, uint32_t id, const char *name) {
    uint8_t *trait = &traits[domain - 1][id];
    if (!strcmp(name, "cuCtxGetCurrent")) *trait = DETACH_TRIGGER;
    if (MENTIONS(name, "Node", "Occupancy", "LaunchHostFunc")) return;
    if (MENTIONS(name, "Launch", "Memcpy", "Memset")) *trait = RECORDED | LAUNCHES_WORK;
    if (MENTIONS(name, "Synchronize", "Malloc", "MemAlloc", "Free", "HostAlloc", "HostRegister", "WaitEvent",
                 "BeginCapture", "EndCapture", "GraphInstantiate", "ModuleLoad", "LibraryLoad", "cuLink", "MemCreate"))
        *trait = RECORDED;
    if (MENTIONS(name, "EventQuery", "StreamQuery")) *trait = RECORDED | POLLS;
    if (MENTIONS(name, "StreamSynchronize", "StreamWaitEvent", "StreamQuery")) *trait |= NAMES_STREAM;
    if (MENTIONS(name, "_ptsz")) *trait |= PER_THREAD_STREAM;
}

bool calls_wanted(uint32_t domain, uint32_t id, bool detaching) {
    return traits[domain - 1][id] & (detaching ? LAUNCHES_WORK | DETACH_TRIGGER : RECORDED);
}

void calls_reset(void) {
    memset(names, 0, sizeof names);
    calls_in_flight = launches_in_flight = 0;
    device_fault = 0;
}

/* After one of these, the context is lost and pending records never complete. The runtime and the driver
   number them alike: an illegal address, a time-out, a failed assertion, and the faults from 714 to 719. */
static bool is_fatal(uint32_t result) {
    return result == 700 || result == 702 || result == 710 || (result >= 714 && result <= 719);
}

static uint32_t result_of(const CallbackData *call) { return *(const uint32_t *)call->functionReturnValue; }

/* Returns a ticket for `leave`, or 0 if the call is not recorded. */
static uint64_t enter(const CallbackData *call, uint8_t trait, uint32_t *name, uint64_t start) {
    uint32_t index = NONE;
    pthread_mutex_lock(&host_lock);
    if (window_admits(start, trait & LAUNCHES_WORK)) {
        if (!*name) *name = store_text(STRINGS, call->functionName, strlen(call->functionName)) + 1;
        ranges_catch_up();
        CallRecord record = {start, call->correlationId, *name - 1, this_thread(), python_stack()};
        index = store_append(CALLS, &record, sizeof record);
    }
    if (index != NONE) {
        calls_in_flight++;
        if (trait & LAUNCHES_WORK) launches_in_flight++;
    }
    uint64_t ticket = index == NONE ? 0 : (uint64_t)generation << 32 | index;
    pthread_mutex_unlock(&host_lock);
    return ticket;
}

static void leave(const CallbackData *call, uint8_t trait, uint64_t ticket) {
    ReturnRecord record = {now(), (uint32_t)ticket, NONE, result_of(call), 0};
    if (trait & NAMES_STREAM && !record.result && phase <= CLOSED) {
        void *stream = *(void *const *)call->functionParams;
        record.stream = cupti_stream_id(call->context, stream, trait & PER_THREAD_STREAM);
    }
    pthread_mutex_lock(&host_lock);
    /* A call can outlive the recording in which it began. */
    if (ticket >> 32 == generation) {
        store_append(RETURNS, &record, sizeof record);
        calls_in_flight--;
        if (trait & LAUNCHES_WORK) launches_in_flight--;
    }
    pthread_mutex_unlock(&host_lock);
}

void on_call(void *unused, uint32_t domain, uint32_t id, const void *data) {
    /* A runtime call and the driver calls inside it share an id. Only the outer one is kept. */
    static _Thread_local uint32_t outer_correlation;
    const CallbackData *call = data;
    (void)unused;
    if (domain - 1 >= COUNT(traits) || id >= CALLBACK_ID_LIMIT) return;
    uint8_t trait = traits[domain - 1][id];
    uint32_t *name = &names[domain - 1][id];
    uint64_t *kept = call->correlationData;

    if (call->callbackSite == ABI_API_ENTER) {
        Phase current = phase;
        bool inner = outer_correlation && call->correlationId == outer_correlation;
        *kept = trait & RECORDED && !inner && (current == ARMED || current == OPEN) ? now() : 0;
        if (*kept && !(trait & POLLS)) *kept = enter(call, trait, name, *kept);
        if (domain == ABI_CB_DOMAIN_RUNTIME_API) outer_correlation = call->correlationId;
        return;
    }
    if (domain == ABI_CB_DOMAIN_RUNTIME_API) outer_correlation = 0;
    if (is_fatal(result_of(call))) device_fault = result_of(call);
    /* A loop can poll millions of times. Only the poll that finds the work done is kept. */
    if (*kept && trait & POLLS) *kept = result_of(call) ? 0 : enter(call, trait, name, *kept);
    if (*kept) leave(call, trait, *kept);
    cupti_finalize_if_asked();
}
