/* Which moments are recorded: the warm-up, the window and its cap. */
#include "collector.h"

#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

Window window;

void window_enter(Phase next) {
    window.phase = next;
    pthread_cond_broadcast(&window.changed);
}

void window_begin(const Config *config) {
    window.config = *config;
    window.wants_ranges = config->ranges;
    window.wants_runtime_calls = config->runtime_calls;
    window.generation++;
    window.status = (StatusRecord){0};
    window.arm_at = config->warmup_ns == NEVER ? NEVER : now() + config->warmup_ns;
    window.close_at = NEVER;
    window_enter(WARMING);
}

static void open_window(uint64_t time) {
    window.status.opened = time;
    window.close_at = window.config.duration_ns ? time + window.config.duration_ns : NEVER;
    window_enter(OPEN);
}

void window_arm(void) {
    if (window.phase != WARMING) return;
    /* A timed window waits for the first launch, so that loading data does not use it up. */
    if (window.config.duration_ns) window_enter(ARMED);
    else open_window(now());
}

void window_close(CloseReason reason) {
    if (window.phase == IDLE || window.phase >= CLOSED) return;
    uint64_t time = now();
    window.status.closed = time < window.close_at ? time : window.close_at;
    window.status.reason = time < window.close_at ? reason : BY_DURATION;
    window_enter(CLOSED);
}

bool window_is_full(void) {
    /* The last eighth is left for records of work that is already launched. */
    uint64_t cap = window.config.max_bytes;
    return bytes_stored + bytes_lent > cap - cap / 8 || out_of_memory;
}

bool window_has_room(void) {
    if (window_is_full()) window_close(BY_CAP);
    return window.phase != IDLE && window.phase < CLOSED;
}

bool window_admits(uint64_t time, bool launches_work) {
    if (window.phase == ARMED && launches_work) open_window(time);
    if (time >= window.close_at) window_close(BY_DURATION);
    return window_has_room() && window.phase == OPEN;
}

uint32_t this_thread(void) {
    static _Thread_local struct { uint32_t id, generation; } thread;
    if (thread.generation != window.generation) {
        char name[17] = "";
        prctl(PR_GET_NAME, name);
        thread.generation = window.generation;
        thread.id = (uint32_t)syscall(SYS_gettid);
        ThreadRecord record = {thread.id, store_text(STRINGS, name, strlen(name))};
        store_append(THREADS, &record, sizeof record);
    }
    return thread.id;
}
