/* Host calls, from CUPTI's callback API. This is the hot path: it runs twice for each launch. */
#include "collector.h"

#include <unistd.h>

#include "cupti_abi.h"

enum { RECORDED = 1, LAUNCHES_WORK = 2, NAMES_STREAM = 4, PER_THREAD_STREAM = 8, POLLS = 16 };
enum { BEGINS_CAPTURE = 32, ENDS_CAPTURE = 64 };

_Atomic int calls_in_flight, launches_in_flight;
_Atomic uint32_t device_fault;
static _Atomic int captures_open, threads_in_calls;
static _Atomic uint32_t subscription;
static _Atomic bool call_began, runtime_calls_wanted;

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
    if (MENTIONS(name, "Node", "Occupancy", "LaunchHostFunc")) return;
    if (MENTIONS(name, "Launch", "Memcpy", "Memset")) *trait = RECORDED | LAUNCHES_WORK;
    if (MENTIONS(name, "Synchronize", "Malloc", "MemAlloc", "Free", "HostAlloc", "HostRegister", "WaitEvent",
                 "BeginCapture", "EndCapture", "GraphInstantiate", "ModuleLoad", "LibraryLoad", "cuLink", "MemCreate",
                 "ConditionalHandleCreate"))
        *trait = RECORDED;
    if (MENTIONS(name, "EventQuery", "StreamQuery")) *trait = RECORDED | POLLS;
    if (MENTIONS(name, "StreamSynchronize", "StreamWaitEvent", "StreamQuery")) *trait |= NAMES_STREAM;
    if (MENTIONS(name, "cuStreamBeginCapture")) *trait |= BEGINS_CAPTURE;
    if (MENTIONS(name, "cuStreamEndCapture")) *trait |= ENDS_CAPTURE;
    if (MENTIONS(name, "_ptsz")) *trait |= PER_THREAD_STREAM;
}

bool calls_wanted(uint32_t domain, uint32_t id) { return traits[domain - 1][id] & RECORDED; }

bool calls_pause_for(uint64_t ns) {
    call_began = false;
    bool outside = !threads_in_calls;
    usleep((useconds_t)(ns / 1000));
    return outside && !call_began;
}

/* For a new subscription: calls under the last one may never be seen to end. */
void calls_forget_threads(void) {
    subscription++;
    threads_in_calls = 0;
}

EXPORT int gp_captures_open(void) { return captures_open; }

void calls_reset(void) {
    memset(names, 0, sizeof names);
    calls_in_flight = launches_in_flight = captures_open = 0;
    runtime_calls_wanted = config.runtime_calls;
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

/* What a thread remembers from a call's entry to its exit. CUPTI's own correlationData is not relied on,
   since callbacks are switched on while other threads are in the middle of calls. */
typedef struct { uint32_t domain, correlation; uint64_t start, ticket; } OpenCall;

static _Thread_local struct {
    OpenCall open[4];
    uint32_t count, depth, subscription;
    /* A runtime call and the driver calls inside it share an id. Only the outer one is kept. */
    uint32_t outer_correlation;
} mine;

static void on_entry(uint32_t domain, const CallbackData *call, uint8_t trait, uint32_t *name) {
    Phase current = phase;
    bool inner = mine.outer_correlation && call->correlationId == mine.outer_correlation;
    if (inner || (current != ARMED && current != OPEN)) return;
    if (domain == ABI_CB_DOMAIN_RUNTIME_API && !runtime_calls_wanted) return;
    if (domain == ABI_CB_DOMAIN_RUNTIME_API) mine.outer_correlation = call->correlationId;
    uint64_t start = now(), ticket = trait & POLLS ? 0 : enter(call, trait, name, start);
    mine.open[mine.count++ % COUNT(mine.open)] = (OpenCall){domain, call->correlationId, start, ticket};
}

static void on_exit_from(uint32_t domain, const CallbackData *call, uint8_t trait, uint32_t *name) {
    uint32_t result = result_of(call);
    if (domain == ABI_CB_DOMAIN_RUNTIME_API) mine.outer_correlation = 0;
    if (is_fatal(result)) device_fault = result;
    if (trait & BEGINS_CAPTURE && !result) captures_open++;
    if (trait & ENDS_CAPTURE && captures_open > 0) captures_open--;

    OpenCall *last = &mine.open[(mine.count - 1) % COUNT(mine.open)];
    if (last->domain != domain || last->correlation != call->correlationId) return;
    last->domain = 0;
    mine.count--;
    /* A loop can poll millions of times. Only the poll that finds the work done is kept. */
    uint64_t ticket = trait & POLLS && !result ? enter(call, trait, name, last->start) : last->ticket;
    if (ticket) leave(call, trait, ticket);
}

void on_call(void *unused, uint32_t domain, uint32_t id, const void *data) {
    const CallbackData *call = data;
    (void)unused;
    if (domain - 1 >= COUNT(traits) || id >= CALLBACK_ID_LIMIT) return;
    uint8_t trait = traits[domain - 1][id];
    if (!(trait & RECORDED)) {
        if (call->callbackSite == ABI_API_EXIT) cupti_finalize_if_asked();
        return;
    }
    if (mine.subscription != subscription) {
        mine.subscription = subscription;
        mine.depth = 0;
    }
    if (call->callbackSite == ABI_API_ENTER) {
        if (!mine.depth++) threads_in_calls++;
        if (!call_began) call_began = true;
        on_entry(domain, call, trait, &names[domain - 1][id]);
    } else {
        on_exit_from(domain, call, trait, &names[domain - 1][id]);
        if (mine.depth && !--mine.depth) threads_in_calls--;
    }
}
