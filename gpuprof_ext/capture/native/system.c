/* The clock, threads and the driver's symbols. */
#include "collector.h"

#include <dlfcn.h>
#include <signal.h>
#include <time.h>

uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

void make_condition(pthread_cond_t *condition) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

void wait_until(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t deadline) {
    struct timespec time = {(time_t)(deadline / 1000000000), (long)(deadline % 1000000000)};
    if (deadline == NEVER) pthread_cond_wait(condition, lock);
    else pthread_cond_timedwait(condition, lock, &time);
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

void *driver_function(const char *name) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    void *function = driver ? dlsym(driver, name) : NULL;
    if (driver) dlclose(driver);
    return function;
}
