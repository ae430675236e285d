/* A recording's life: starting, flushing, draining and ending.

   All that can block in CUPTI after the start runs on threads of our own. Python only waits for them, with a
   deadline, so a flush that never returns cannot take the kernel with it. Nothing synchronises the device. */
#include "collector.h"

#include <stdio.h>
#include <sys/prctl.h>
#include <unistd.h>

#define TICK (20 * MILLISECOND)
#define LONGEST_UNFLUSHED (1000 * MILLISECOND)
/* Covers the wait for other threads to leave CUDA, and detaching from an idle GPU. */
#define LONGEST_LEAVING (300 * MILLISECOND)
#define LONGEST_WAIT_FOR_HOLD (1000 * MILLISECOND)
#define WITH_HOST_LOCK(statements) do { pthread_mutex_lock(&host_lock); statements; pthread_mutex_unlock(&host_lock); } while (0)

_Atomic bool declines_injection;

/* Keeps attaching, enabling and disabling apart. */
static pthread_mutex_t switch_lock = PTHREAD_MUTEX_INITIALIZER;
/* Keeps the watcher's flushes away while CUPTI is left for a fork. Taken before switch_lock. */
static pthread_mutex_t flush_lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    _Atomic bool may_drain, giving_up, released;
    _Atomic Parting parting;
    Phase before_leaving;
    bool inherited_cupti;
} life;
static _Thread_local bool stands_aside;

static void sleep_until(uint64_t deadline) { wait_until(&window.changed, &host_lock, deadline); }

static bool note_failure(const char *message) {
    char json[320];
    if (!message) return false;
    snprintf(json, sizeof json, "{\"failure\": \"%s\"}", message);
    gp_note(json);
    return true;
}

static const char *enable(void) {
    const char *message = switch_records(true);
    return message ? message : calls_switch(RECORDED, true);
}

/* Needs switch_lock. */
static const char *arm(void) {
    if (window.phase != WARMING) return NULL;
    const char *message = enable();
    WITH_HOST_LOCK(if (message) window_close(BY_FAILURE); window_arm());
    return message;
}

EXPORT void gp_arm(void) {
    pthread_mutex_lock(&switch_lock);
    note_failure(arm());
    pthread_mutex_unlock(&switch_lock);
}

typedef struct { uint64_t flushed_at, stored_at_tick, stored_at_flush; } Flushing;

/* A fault on the GPU takes with it the times of all that was not flushed; so does a killed process.
   But a flush holds up launches, so it is made when they pause, and otherwise only rarely. */
static void flush_if_due(Flushing *last) {
    uint64_t stored = bytes_stored;
    bool paused = stored == last->stored_at_tick && (stored != last->stored_at_flush || lending.out);
    if (paused || now() - last->flushed_at > LONGEST_UNFLUSHED) {
        pthread_mutex_lock(&flush_lock);
        cupti_flush(false); /* A failure is noted by the last flush, which fetches the same records. */
        pthread_mutex_unlock(&flush_lock);
        store_spill();
        last->flushed_at = now();
        last->stored_at_flush = stored = bytes_stored;
    }
    last->stored_at_tick = stored;
}

static void await_close(void) {
    uint64_t tick = now();
    Flushing flushing = {.flushed_at = tick};
    pthread_mutex_lock(&host_lock);
    while (window.phase < CLOSED) {
        uint64_t due = window.phase == WARMING ? window.arm_at : window.close_at;
        sleep_until(due < tick ? due : tick);
        if (now() >= window.close_at) window_close(BY_DURATION);
        pthread_mutex_unlock(&host_lock);
        if (window.phase == WARMING && now() >= window.arm_at) gp_arm();
        if (now() >= tick && window.phase < CLOSED) {
            flush_if_due(&flushing);
            tick = now() + TICK;
        }
        pthread_mutex_lock(&host_lock);
    }
    pthread_mutex_unlock(&host_lock);
}

/* Returns whether the window's work finished. An unforced flush hands over only buffers whose records are
   all complete, so the GPU is done when no buffer is out. */
static bool drain(void) {
    /* Python first holds the code, so that it replays no graph between here and the detach. */
    uint64_t patience = window.config.drains_on_request ? LONGEST_WAIT_FOR_HOLD : 0;
    for (uint64_t deadline = now() + patience; !life.may_drain && now() < deadline;) usleep(100);
    /* A launch under way has yet to get its record. But it may never be seen to return. */
    for (uint64_t deadline = now() + 1000 * MILLISECOND; in_flight.launches && !life.giving_up && now() < deadline;)
        usleep(100);
    pthread_mutex_lock(&switch_lock);
    note_failure(switch_records(false));
    pthread_mutex_unlock(&switch_lock);

    for (useconds_t pause = 100; !note_failure(cupti_flush(false)); pause += pause < 5000 ? pause / 4 : 0) {
        if (!lending.out || life.giving_up || in_flight.fault) break;
        usleep(pause);
    }
    bool finished = !lending.out;
    if (!finished) note_failure(cupti_flush(true));
    note_failure(cupti_reading_failure());
    /* A call that waited for that work returns about now. */
    for (int tries = 0; in_flight.calls && tries < 50; tries++) usleep(200);
    return finished;
}

/* UINT64_MAX where nobody can say how many. */
static uint64_t count_dropped(void) {
    size_t counted = 0;
    bool uncounted = note_failure(cupti_dropped(&counted));
    bool lacked_room = lending.refused || lending.surplus_records || out_of_memory;
    if (!lacked_room && (counted || uncounted))
        gp_note(uncounted ? "{\"no_drop_seen\": true}" : "{\"dropped_by_cupti\": true}");
    return uncounted || out_of_memory || (lending.refused && !counted) ? UINT64_MAX : counted + lending.surplus_records;
}

static void discard(void) {
    buffers_reset(0);
    store_discard();
    WITH_HOST_LOCK(stacks_reset(); calls_reset());
}

static void *watch(void *unused) {
    prctl(PR_SET_NAME, "gpuprof");
    await_close();
    bool finished = drain();
    uint64_t dropped = count_dropped();

    pthread_mutex_lock(&host_lock);
    window.status.dropped = dropped;
    window.status.gave_up = !finished;
    window.status.fault = in_flight.fault;
    store_append(STATUS, &window.status, sizeof window.status);
    pthread_mutex_unlock(&host_lock);
    store_spill();

    WITH_HOST_LOCK(window_enter(DRAINED); while (!life.released || window.phase == LEAVING) sleep_until(NEVER));
    store_spill();
    discard();
    WITH_HOST_LOCK(window_enter(IDLE));
    return unused;
}

/* Returns NULL, or what failed; nothing is then left running. */
const char *gp_start(const Config *wanted) {
    pthread_t watcher;
    if (life.inherited_cupti) return "it was forked while CUPTI was attached";
    if (!atomic_compare_exchange_strong(&window.phase, &(Phase){IDLE}, LEAVING)) return "the last recording has not ended";
    /* Until CUPTI has somewhere to put records, no other thread may arm it, or detach it for a fork. */
    pthread_mutex_lock(&switch_lock);
    const char *message = store_open(wanted->file) ? NULL : "open could not create the raw recording's file";
    graphs.state = NO_GRAPH; /* Python remembers. */
    life.may_drain = life.giving_up = life.released = false;
    WITH_HOST_LOCK(stacks_reset(); calls_reset(); window_begin(wanted));

    if (!message) message = attach();
    if (!message && !wanted->warmup_ns) message = arm();
    if (!message && !start_thread(&watcher, watch)) message = "pthread_create could not start a thread";
    if (message) {
        static _Thread_local char first_failure[256];
        snprintf(first_failure, sizeof first_failure, "%s", message);
        message = first_failure;
        if (gp_bond() == SUBSCRIBED) switch_records(false), cupti_flush(true), leave(STAY_ATTACHED);
        WITH_HOST_LOCK(window_enter(IDLE));
        discard();
    } else {
        pthread_detach(watcher);
    }
    pthread_mutex_unlock(&switch_lock);
    return message;
}

void gp_close(void) { WITH_HOST_LOCK(window_close(BY_REQUEST)); }

EXPORT void gp_close_at_cap(void) { WITH_HOST_LOCK(window_close(BY_CAP)); }

EXPORT uint64_t gp_opened(void) {
    uint64_t opened;
    WITH_HOST_LOCK(opened = window.status.opened);
    return opened;
}

/* Whether there is this much to take. False once the window has closed. */
EXPORT int gp_await_records(uint64_t bytes, uint64_t timeout_ns) {
    for (uint64_t deadline = now() + timeout_ns; now() < deadline;) {
        int phase = gp_wait(CLOSED, TICK);
        if (phase == IDLE || phase >= CLOSED) break;
        if (bytes_stored >= bytes && store_untaken() >= bytes) return true;
    }
    return false;
}

/* Whether records are still being made, a moment after gp_drain. */
EXPORT int gp_records_stay_on(uint64_t timeout_ns) {
    for (uint64_t deadline = now() + timeout_ns; graphs.records_on && now() < deadline;) usleep(50);
    return graphs.records_on;
}

void gp_drain(void) {
    gp_close();
    life.may_drain = true;
}

void gp_give_up(void) { life.giving_up = true; }

/* Waits for a phase, and returns the one reached. CLOSED can pass too soon to be seen. */
int gp_wait(int wanted, uint64_t timeout_ns) {
    uint64_t deadline = now() + timeout_ns;
    pthread_mutex_lock(&host_lock);
    while (window.phase != (Phase)wanted && window.phase != IDLE && now() < deadline) {
        if (wanted == CLOSED && window.phase > CLOSED) break;
        sleep_until(deadline);
    }
    Phase reached = window.phase;
    pthread_mutex_unlock(&host_lock);
    return (int)reached;
}

/* Lets the watcher free the recording, and waits for it. */
void gp_release(uint64_t timeout_ns) {
    WITH_HOST_LOCK(life.released = true; pthread_cond_broadcast(&window.changed));
    gp_wait(IDLE, timeout_ns);
}

static void *part(void *unused) {
    leave(life.parting);
    WITH_HOST_LOCK(window_enter(life.before_leaving));
    return unused;
}

/* Once a recording is drained, or between two. gp_bond then tells how far it got. */
void gp_leave(Parting parting) {
    pthread_t leaver;
    pthread_mutex_lock(&host_lock);
    if (window.phase == IDLE || (window.phase == DRAINED && !life.released)) {
        life.before_leaving = window.phase;
        life.parting = parting;
        if (start_thread(&leaver, part)) pthread_detach(leaver), window_enter(LEAVING);
    }
    for (uint64_t deadline = now() + LONGEST_LEAVING; window.phase == LEAVING && now() < deadline;) sleep_until(deadline);
    pthread_mutex_unlock(&host_lock);
}

/* Before a fork, and only while CUDA has not started: there are no records yet, and no context to disturb.
   The forking thread must then call gp_come_back. */
EXPORT void gp_step_aside(void) {
    if (window.phase == IDLE) return;
    for (uint64_t deadline = now() + 1000 * MILLISECOND; pthread_mutex_trylock(&flush_lock); usleep(100)) {
        if (now() > deadline) return;
    }
    pthread_mutex_lock(&switch_lock);
    stands_aside = WARMING <= window.phase && window.phase < CLOSED;
    if (stands_aside) {
        switch_records(false);
        buffers_reset(0);
        leave(DETACH);
    } else {
        pthread_mutex_unlock(&switch_lock);
        pthread_mutex_unlock(&flush_lock);
    }
}

EXPORT void gp_come_back(void) {
    if (!stands_aside) return;
    stands_aside = false;
    const char *message = attach();
    if (!message && window.phase != WARMING) message = enable();
    if (note_failure(message)) WITH_HOST_LOCK(window_close(BY_FAILURE));
    pthread_mutex_unlock(&switch_lock);
    pthread_mutex_unlock(&flush_lock);
}

static void before_fork(void) {
    pthread_mutex_lock(&host_lock);
    pthread_mutex_lock(&gpu_lock);
}

static void after_fork(void) {
    pthread_mutex_unlock(&gpu_lock);
    pthread_mutex_unlock(&host_lock);
}

/* The child has no watcher, and must not write to its parent's file. */
static void after_fork_in_child(void) {
    after_fork();
    pthread_mutex_init(&switch_lock, NULL);
    pthread_mutex_init(&flush_lock, NULL);
    make_condition(&window.changed);
    store_forget_file();
    gp_read_frames(NULL);
    window.phase = IDLE;
    stands_aside = declines_injection = false;
    life.inherited_cupti = gp_bond() != DETACHED;
}

__attribute__((constructor)) static void set_up(void) {
    make_condition(&window.changed);
    pthread_atfork(before_fork, after_fork, after_fork_in_child);
}
