/* Host calls, from CUPTI's callback API. This is the hot path: it runs twice for each launch. */
#include "collector.h"

#include <sys/syscall.h>
#include <unistd.h>

#include "abi/cupti.h"

InFlight in_flight;
Graphs graphs;

typedef struct { uint16_t traits; uint8_t kernel_place; uint32_t name; /* one more than the index in STRINGS */ } Call;

static Call calls[2][CALLBACK_ID_LIMIT];
static Table events;

/* What is watched for as long as the subscription lasts, since it decides whether CUPTI may be left. */
static struct {
    _Atomic uint32_t subscription;
    _Atomic int captures_open, threads_in_calls;
    _Atomic bool call_began, made_condition;
    uint32_t *callers, caller_count; /* under host_lock */
} seen;

/* What a thread remembers from a call's entry to its exit. CUPTI's own correlationData is not relied on,
   since callbacks are switched on while other threads are in the middle of calls. */
typedef struct { uint32_t domain, correlation; uint64_t start, ticket; } OpenCall;

static _Thread_local struct {
    OpenCall open[4];
    uint32_t count, depth, subscription;
    /* A runtime call and the driver calls inside it share an id. Only the outer one is kept. */
    uint32_t outer_correlation;
    uint32_t local_memory; /* of the kernel that the driver has just launched */
} mine;

static uint32_t result_of(const CallbackData *data) { return *(const uint32_t *)data->functionReturnValue; }

/* Under host_lock, so that it needs no locked instruction of its own. */
static void count_in(_Atomic int *count, int change) {
    atomic_store_explicit(count, atomic_load_explicit(count, memory_order_relaxed) + change, memory_order_release);
}

/* The period is a prime, so that it falls on every call of a loop in turn. */
static void time_a_few(uint32_t call, uint64_t began) {
    if (call % 31 == 30) store_append(TIMINGS, &(TimingRecord){now() - began}, sizeof(TimingRecord));
}

/* Returns a ticket for `record_return`, or 0 if the call is not recorded. */
static uint64_t record_call(const CallbackData *data, Call *call, uint64_t start) {
    uint32_t index = NONE;
    pthread_mutex_lock(&host_lock);
    if (window_admits(start, call->traits & LAUNCHES_WORK)) {
        if (!call->name) call->name = store_text(STRINGS, data->functionName, strlen(data->functionName)) + 1;
        ranges_catch_up();
        Stack stack = python_stack(call->traits & MAY_WAIT ? OF_A_WAIT : OF_A_LAUNCH);
        CallRecord record = {start, data->correlationId, call->name - 1, this_thread(), stack.node};
        index = store_append(CALLS, &record, sizeof record);
        note_context(start, record.thread, stack);
        note_caller(call->traits & LAUNCHES_WORK ? start : 0, record.thread, stack);
    }
    if (index != NONE) {
        count_in(&in_flight.calls, 1);
        if (!(call->traits & POLLS)) time_a_few(index, start);
        if (call->traits & LAUNCHES_WORK) count_in(&in_flight.launches, 1);
    }
    uint64_t ticket = index == NONE ? 0 : (uint64_t)window.generation << 32 | index;
    pthread_mutex_unlock(&host_lock);
    return ticket;
}

static void record_return(const CallbackData *data, uint16_t traits, uint64_t ticket) {
    ReturnRecord record = {now(), (uint32_t)ticket, NONE, result_of(data), traits & LAUNCHES_WORK ? mine.local_memory : 0};
    void *const *handles = data->functionParams;
    if (traits & (STREAM_FIRST | STREAM_SECOND) && !record.result && window.phase <= CLOSED)
        record.stream = cupti_stream_id(data->context, handles[!!(traits & STREAM_SECOND)], traits & PER_THREAD_STREAM);
    pthread_mutex_lock(&host_lock);
    /* A call can outlive the recording in which it began. */
    if (ticket >> 32 == window.generation) {
        if (traits & (EVENT_FIRST | EVENT_SECOND) && !record.result)
            record.event = table_serial(&events, &handles[!!(traits & EVENT_SECOND)], sizeof *handles) + 1;
        store_append(RETURNS, &record, sizeof record);
        if (!(traits & POLLS)) time_a_few(record.call, record.end);
        count_in(&in_flight.calls, -1);
        if (traits & LAUNCHES_WORK) count_in(&in_flight.launches, -1);
    }
    pthread_mutex_unlock(&host_lock);
}

static void on_entry(uint32_t domain, const CallbackData *data, Call *call) {
    Phase phase = window.phase;
    bool inner = mine.outer_correlation && data->correlationId == mine.outer_correlation;
    if (inner || (phase != ARMED && phase != OPEN)) return;
    if (domain == ABI_CB_DOMAIN_RUNTIME_API && !window.wants_runtime_calls) return;
    if (domain == ABI_CB_DOMAIN_RUNTIME_API) mine.outer_correlation = data->correlationId;
    mine.local_memory = 0;
    uint64_t start = now(), ticket = call->traits & POLLS ? 0 : record_call(data, call, start);
    mine.open[mine.count++ % COUNT(mine.open)] = (OpenCall){domain, data->correlationId, start, ticket};
}

static void on_exit_from(uint32_t domain, const CallbackData *data, Call *call) {
    uint32_t result = result_of(data);
    if (domain == ABI_CB_DOMAIN_RUNTIME_API) mine.outer_correlation = 0;
    if (result && is_fatal(result)) in_flight.fault = result;
    if (call->traits & BEGINS_CAPTURE && !result) seen.captures_open++;
    if (call->traits & ENDS_CAPTURE && seen.captures_open > 0) seen.captures_open--;
    if (call->traits & MAKES_CONDITION) seen.made_condition = true;
    if (call->kernel_place && !result && window.phase == OPEN) {
        void *const *parameters = data->functionParams;
        mine.local_memory = local_memory(parameters[call->kernel_place - 1], data->symbolName, window.generation);
    }

    OpenCall *last = &mine.open[(mine.count - 1) % COUNT(mine.open)];
    if (last->domain != domain || last->correlation != data->correlationId) return;
    last->domain = 0;
    mine.count--;
    /* A loop can poll millions of times. Only the poll that finds the work done is kept. */
    uint64_t ticket = call->traits & POLLS && !result ? record_call(data, call, last->start) : last->ticket;
    if (ticket) record_return(data, call->traits, ticket);
}

static void meet_this_thread(void) {
    mine.subscription = seen.subscription;
    mine.depth = 0;
    pthread_mutex_lock(&host_lock);
    uint32_t *callers = realloc(seen.callers, (seen.caller_count + 1) * sizeof *callers);
    if (callers) (seen.callers = callers)[seen.caller_count++] = (uint32_t)syscall(SYS_gettid);
    pthread_mutex_unlock(&host_lock);
}

static void on_call(void *unused, uint32_t domain, uint32_t id, const void *callback_data) {
    const CallbackData *data = callback_data;
    (void)unused;
    if (domain == ABI_CB_DOMAIN_RESOURCE) on_graph_node(id, callback_data);
    if (domain - 1 >= COUNT(calls) || id >= CALLBACK_ID_LIMIT) return;
    Call *call = &calls[domain - 1][id];
    if (!call->traits) {
        if (data->callbackSite == ABI_API_EXIT) cupti_finalize_if_asked();
        return;
    }
    if (mine.subscription != seen.subscription) meet_this_thread();
    if (call->traits & REPLAYS_GRAPH && graphs.state != GRAPH_NEEDS_CUPTI) {
        if (graphs.records_on) atomic_compare_exchange_strong(&graphs.state, &(GraphState){NO_GRAPH}, GRAPH_TRACED);
        else if (graphs.state == GRAPH_TRACED) graphs.state = GRAPH_NEEDS_CUPTI;
    }
    if (data->callbackSite == ABI_API_ENTER) {
        if (!mine.depth++) seen.threads_in_calls++;
        if (!seen.call_began) seen.call_began = true;
        on_entry(domain, data, call);
    } else {
        on_exit_from(domain, data, call);
        if (mine.depth && !--mine.depth) seen.threads_in_calls--;
    }
}

const char *calls_subscribe(void) {
    for (uint32_t domain = 1; domain <= COUNT(calls) && !seen.subscription; domain++) {
        for (uint32_t id = 1; id < CALLBACK_ID_LIMIT; id++) {
            const char *name = cupti_call_name(domain, id);
            calls[domain - 1][id].traits = name ? traits_of(name) : 0;
            calls[domain - 1][id].kernel_place = name ? kernel_place(name) : 0;
        }
    }
    bool is_new;
    const char *message = cupti_subscribe(on_call, &is_new);
    /* Calls and captures under the last subscription may never be seen to end. */
    if (is_new) {
        seen.subscription++;
        seen.threads_in_calls = seen.captures_open = 0;
    }
    return message;
}

/* Switches the callbacks of the calls that have one of these traits. A CUPTI that is newer than the driver
   names calls that it then refuses, so one success in a domain is enough. */
const char *calls_switch(uint16_t traits, bool on) {
    for (uint32_t domain = 1; domain <= (on && !window.wants_runtime_calls ? 1 : COUNT(calls)); domain++) {
        const char *message = NULL;
        bool succeeded = false;
        for (uint32_t id = 1; id < CALLBACK_ID_LIMIT; id++) {
            if (calls[domain - 1][id].traits & traits) succeeded |= !(message = cupti_switch_call(domain, id, on));
        }
        if (message && !succeeded) return message;
    }
    return NULL;
}

bool calls_pause_for(uint64_t ns) {
    seen.call_began = false;
    bool outside = !seen.threads_in_calls;
    usleep((useconds_t)(ns / 1000));
    return outside && !seen.call_began;
}

void calls_reset(void) {
    for (size_t index = 0; index < COUNT(calls) * CALLBACK_ID_LIMIT; index++)
        calls[index / CALLBACK_ID_LIMIT][index % CALLBACK_ID_LIMIT].name = 0;
    table_clear(&events);
    in_flight.calls = in_flight.launches = 0;
    in_flight.fault = 0;
}

EXPORT int gp_captures_open(void) { return seen.captures_open; }

EXPORT GraphState gp_graph_state(void) { return graphs.state; }

/* Whether a graph got a conditional node since this was last asked. */
EXPORT int gp_made_condition(void) { return atomic_exchange(&seen.made_condition, false); }

/* Hands out each thread that has called CUDA under a subscription, once; then 0. */
EXPORT uint32_t gp_next_caller(void) {
    pthread_mutex_lock(&host_lock);
    uint32_t thread = seen.caller_count ? seen.callers[--seen.caller_count] : 0;
    pthread_mutex_unlock(&host_lock);
    return thread;
}
