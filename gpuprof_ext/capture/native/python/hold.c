/* Holds Python's main thread between two bytecodes, where it is inside no CUDA call (see threads.py).

   Python's own locks will not do: a signal would end the wait, and its exception would be lost. */
#include "../collector.h"

#define LONGEST_HOLD (4000 * MILLISECOND)

static struct { pthread_mutex_t lock; pthread_cond_t changed; bool queued, wanted, held; } hold;

/* Returns whether gp_stand_still must be queued. It still is, if the main thread has run no Python since. */
EXPORT int gp_want_hold(int wanted) {
    pthread_mutex_lock(&hold.lock);
    bool must_queue = wanted && !hold.queued;
    hold.wanted = wanted;
    hold.queued |= must_queue;
    pthread_cond_broadcast(&hold.changed);
    pthread_mutex_unlock(&hold.lock);
    return must_queue;
}

EXPORT int gp_stand_still(void) {
    pthread_mutex_lock(&hold.lock);
    hold.held = true;
    pthread_cond_broadcast(&hold.changed);
    for (uint64_t deadline = now() + LONGEST_HOLD; hold.wanted && now() < deadline;)
        wait_until(&hold.changed, &hold.lock, deadline);
    hold.held = hold.queued = false;
    pthread_mutex_unlock(&hold.lock);
    return 0;
}

EXPORT int gp_await_hold(uint64_t timeout_ns) {
    pthread_mutex_lock(&hold.lock);
    for (uint64_t deadline = now() + timeout_ns; !hold.held && now() < deadline;)
        wait_until(&hold.changed, &hold.lock, deadline);
    bool held = hold.held;
    pthread_mutex_unlock(&hold.lock);
    return held;
}

/* Also in a forked child, where nobody would end the hold. */
static void reset(void) {
    pthread_mutex_init(&hold.lock, NULL);
    make_condition(&hold.changed);
    hold.queued = hold.wanted = hold.held = false;
}

__attribute__((constructor)) static void set_up(void) {
    reset();
    pthread_atfork(NULL, NULL, reset);
}
