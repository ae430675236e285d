/* A recording's life: warm-up, the window, draining and detaching.

   All that can block in CUPTI after the start runs on one watcher thread. Python only waits for it, with a
   deadline, so a flush that never returns cannot take the kernel with it. Nothing synchronises the device. */
#include "collector.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define TICK (20 * MILLISECOND)
#define LONGEST_UNFLUSHED (1000 * MILLISECOND)
#define NEVER UINT64_MAX

_Atomic Phase phase;
_Atomic uint32_t generation;
_Atomic bool ranges_wanted, declines_injection;
Config config;

static const char FILE_MAGIC[16] = "gpuprof raw v1\n";

/* Under host_lock. */
static pthread_cond_t changed;
static StatusRecord status;
static uint64_t arm_at, close_at;
static Parting parting;

/* Keeps attaching, enabling and disabling apart. */
static pthread_mutex_t switch_lock = PTHREAD_MUTEX_INITIALIZER;
/* Keeps the watcher's flushes away while CUPTI is left for a fork. Taken before switch_lock. */
static pthread_mutex_t flush_lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local bool stands_aside;
static bool inherited_cupti;
static _Atomic bool giving_up;
static int file = -1;
static _Thread_local struct { uint32_t id, generation; } thread;

uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

uint32_t this_thread(void) {
    if (thread.generation != generation) {
        char name[17] = "";
        prctl(PR_GET_NAME, name);
        thread.generation = generation;
        thread.id = (uint32_t)syscall(SYS_gettid);
        ThreadRecord record = {thread.id, store_text(STRINGS, name, strlen(name))};
        store_append(THREADS, &record, sizeof record);
    }
    return thread.id;
}

static void enter_phase(Phase next) {
    phase = next;
    pthread_cond_broadcast(&changed);
}

static void sleep_until(uint64_t deadline) {
    struct timespec time = {(time_t)(deadline / 1000000000), (long)(deadline % 1000000000)};
    if (deadline == NEVER) pthread_cond_wait(&changed, &host_lock);
    else pthread_cond_timedwait(&changed, &host_lock, &time);
}

static void open_window(uint64_t time) {
    status.opened = time;
    close_at = config.duration_ns ? time + config.duration_ns : NEVER;
    enter_phase(OPEN);
}

void window_close(CloseReason reason) {
    if (phase == IDLE || phase >= CLOSED) return;
    uint64_t time = now();
    status.closed = time < close_at ? time : close_at;
    status.reason = time < close_at ? reason : BY_DURATION;
    enter_phase(CLOSED);
}

bool window_has_room(void) {
    /* The last eighth is left for records of work that is already launched. */
    if (bytes_in_use() > config.max_bytes - config.max_bytes / 8 || out_of_memory) window_close(BY_CAP);
    return phase != IDLE && phase < CLOSED;
}

bool window_admits(uint64_t time, bool launches_work) {
    if (phase == ARMED && launches_work) open_window(time);
    if (time >= close_at) window_close(BY_DURATION);
    return window_has_room() && phase == OPEN;
}

void gp_note(const char *json) {
    pthread_mutex_lock(&host_lock);
    store_append(NOTES, json, strlen(json) + 1);
    pthread_mutex_unlock(&host_lock);
}

static bool note_failure(const char *message) {
    char json[320];
    if (!message) return false;
    snprintf(json, sizeof json, "{\"failure\": \"%s\"}", message);
    gp_note(json);
    return true;
}

static const char *enable(void) {
    const char *message = cupti_enable_records(true);
    return message ? message : cupti_enable_calls();
}

/* Needs switch_lock. */
static const char *arm(void) {
    if (phase != WARMING) return NULL;
    const char *message = enable();
    pthread_mutex_lock(&host_lock);
    if (message) window_close(BY_FAILURE);
    /* A timed window waits for the first launch, so that loading data does not use it up. */
    if (phase == WARMING && config.duration_ns) enter_phase(ARMED);
    if (phase == WARMING) open_window(now());
    pthread_mutex_unlock(&host_lock);
    return message;
}

EXPORT void gp_arm(void) {
    pthread_mutex_lock(&switch_lock);
    note_failure(arm());
    pthread_mutex_unlock(&switch_lock);
}

static void close_file(void) {
    if (file >= 0) close(file);
    file = -1;
}

static void spill(void) {
    if (file >= 0 && !store_spill(file)) close_file();
}

typedef struct { uint64_t flushed_at, stored_at_tick, stored_at_flush; } Flushing;

/* A fault on the GPU takes with it the times of all that was not flushed; so does a killed process.
   But a flush holds up launches, so it is made when they pause, and otherwise only rarely. */
static void flush_if_due(Flushing *last) {
    uint64_t stored = bytes_stored;
    bool paused = stored == last->stored_at_tick && (stored != last->stored_at_flush || buffers_out);
    if (paused || now() - last->flushed_at > LONGEST_UNFLUSHED) {
        pthread_mutex_lock(&flush_lock);
        cupti_flush(false); /* A failure is noted by the last flush, which fetches the same records. */
        pthread_mutex_unlock(&flush_lock);
        spill();
        last->flushed_at = now();
        last->stored_at_flush = stored = bytes_stored;
    }
    last->stored_at_tick = stored;
}

static void await_close(void) {
    uint64_t tick = now();
    Flushing flushing = {.flushed_at = tick};
    pthread_mutex_lock(&host_lock);
    while (phase < CLOSED) {
        uint64_t due = phase == WARMING ? arm_at : close_at;
        sleep_until(due < tick ? due : tick);
        if (now() >= close_at) window_close(BY_DURATION);
        pthread_mutex_unlock(&host_lock);
        if (phase == WARMING && now() >= arm_at) gp_arm();
        if (now() >= tick && phase < CLOSED) {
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
    /* A launch under way has yet to get its record. But it may never be seen to return. */
    for (uint64_t deadline = now() + 1000 * MILLISECOND; launches_in_flight && !giving_up && now() < deadline;) usleep(100);
    pthread_mutex_lock(&switch_lock);
    note_failure(cupti_enable_records(false));
    pthread_mutex_unlock(&switch_lock);

    for (useconds_t pause = 100; !note_failure(cupti_flush(false)); pause += pause < 5000 ? pause / 4 : 0) {
        if (!buffers_out || giving_up || device_fault) break;
        usleep(pause);
    }
    bool finished = !buffers_out;
    if (!finished) note_failure(cupti_flush(true));
    note_failure(cupti_reading_failure());
    /* A call that waited for that work returns about now. */
    for (int tries = 0; calls_in_flight && tries < 50; tries++) usleep(200);
    return finished;
}

static void *watch(void *unused) {
    prctl(PR_SET_NAME, "gpuprof");
    await_close();
    bool finished = drain();
    uint64_t dropped;
    bool uncounted = note_failure(cupti_dropped(&dropped));
    if (dropped && !buffer_refused && !surplus_records && !out_of_memory)
        gp_note(uncounted ? "{\"no_drop_seen\": true}" : "{\"dropped_by_cupti\": true}");

    pthread_mutex_lock(&host_lock);
    status.dropped = out_of_memory ? UINT64_MAX : dropped;
    status.gave_up = !finished;
    status.fault = device_fault;
    store_append(STATUS, &status, sizeof status);
    pthread_mutex_unlock(&host_lock);
    spill();

    pthread_mutex_lock(&host_lock);
    enter_phase(DRAINED);
    while (parting == UNDECIDED) sleep_until(NEVER);
    /* Detaching would wait for a kernel that is still running, and hold up every launch meanwhile. */
    Parting how = finished ? parting : STAY_ATTACHED;
    pthread_mutex_unlock(&host_lock);
    spill();
    close_file();
    store_discard();
    cupti_detach(how);

    pthread_mutex_lock(&host_lock);
    enter_phase(IDLE);
    pthread_mutex_unlock(&host_lock);
    return unused;
}

bool start_thread(pthread_t *started, void *(*run)(void *)) {
    sigset_t all, before;
    /* Signals are for the program's own threads. */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool running = !pthread_create(started, NULL, run, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return running;
}

static const char *open_file(const char *path) {
    file = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    bool written = file >= 0 && write(file, FILE_MAGIC, sizeof FILE_MAGIC) == sizeof FILE_MAGIC;
    return written ? NULL : "open could not create the raw recording's file";
}

/* Returns NULL, or what failed; nothing is then left running. */
const char *gp_start(const Config *wanted) {
    Phase idle = IDLE;
    pthread_t watcher;
    if (inherited_cupti) return "it was forked while CUPTI was attached";
    if (!atomic_compare_exchange_strong(&phase, &idle, DRAINED)) return "the last recording has not ended";
    /* Until CUPTI has somewhere to put records, no other thread may arm it, or detach it for a fork. */
    pthread_mutex_lock(&switch_lock);
    store_open();
    pthread_mutex_lock(&host_lock);
    config = *wanted;
    ranges_wanted = config.ranges;
    generation++;
    calls_reset();
    status = (StatusRecord){0};
    arm_at = config.warmup_ns == NEVER ? NEVER : now() + config.warmup_ns;
    close_at = NEVER;
    parting = UNDECIDED;
    giving_up = false;
    enter_phase(WARMING);
    pthread_mutex_unlock(&host_lock);

    const char *message = config.file ? open_file(config.file) : NULL;
    if (!message) message = cupti_attach();
    if (!message && !config.warmup_ns) message = arm();
    if (!message && !start_thread(&watcher, watch)) message = "pthread_create could not start a thread";
    if (!message) pthread_detach(watcher);
    if (message) {
        cupti_abandon();
        close_file();
        phase = IDLE;
        store_discard();
    }
    pthread_mutex_unlock(&switch_lock);
    return message;
}

void gp_close(void) {
    pthread_mutex_lock(&host_lock);
    window_close(BY_REQUEST);
    pthread_mutex_unlock(&host_lock);
}

void gp_give_up(void) { giving_up = true; }

/* Waits for a phase, and returns the one reached. */
int gp_wait(int wanted, uint64_t timeout_ns) {
    uint64_t deadline = now() + timeout_ns;
    pthread_mutex_lock(&host_lock);
    while (phase != (Phase)wanted && phase != IDLE && now() < deadline) sleep_until(deadline);
    Phase reached = phase;
    pthread_mutex_unlock(&host_lock);
    return (int)reached;
}

/* Lets the watcher free the recording and leave CUPTI, and waits for it. */
void gp_release(Parting wanted, uint64_t timeout_ns) {
    pthread_mutex_lock(&host_lock);
    parting = wanted;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&host_lock);
    gp_wait(IDLE, timeout_ns);
}

/* Before a fork, and only while CUDA has not started: there are no records yet, and no context to disturb.
   The forking thread must then call gp_come_back. */
EXPORT void gp_step_aside(void) {
    if (phase == IDLE) return;
    for (uint64_t deadline = now() + 1000 * MILLISECOND; pthread_mutex_trylock(&flush_lock); usleep(100)) {
        if (now() > deadline) return;
    }
    pthread_mutex_lock(&switch_lock);
    stands_aside = WARMING <= phase && phase < CLOSED;
    if (stands_aside) {
        cupti_enable_records(false);
        cupti_detach(DETACH);
    } else {
        pthread_mutex_unlock(&switch_lock);
        pthread_mutex_unlock(&flush_lock);
    }
}

EXPORT void gp_come_back(void) {
    if (!stands_aside) return;
    stands_aside = false;
    const char *message = cupti_attach();
    if (!message && phase != WARMING) message = enable();
    if (note_failure(message)) {
        pthread_mutex_lock(&host_lock);
        window_close(BY_FAILURE);
        pthread_mutex_unlock(&host_lock);
    }
    pthread_mutex_unlock(&switch_lock);
    pthread_mutex_unlock(&flush_lock);
}

static void make_condition(void) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&changed, &attributes);
    pthread_condattr_destroy(&attributes);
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
    make_condition();
    close_file();
    gp_read_frames(NULL);
    phase = IDLE;
    stands_aside = declines_injection = false;
    inherited_cupti = gp_is_subscribed();
}

__attribute__((constructor)) static void set_up(void) {
    make_condition();
    pthread_atfork(before_fork, after_fork, after_fork_in_child);
}
