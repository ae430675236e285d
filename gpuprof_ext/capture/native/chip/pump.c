/* Moves a GPU's counter samples into a ring, from which Python takes them when it gets to it.

   CUPTI decodes all that is waiting at once, and loses what does not fit the image, so no round may wait for the
   GIL. Decoding and evaluating each take over half of a sample's time: two workers take turns at the first.
   counters/pump.py prepares the calls, and holds the same layouts. */
#include "../collector.h"

#include <signal.h>
#include <unistd.h>

/* A smaller round takes mostly a fixed time, which says nothing of the host's pace. */
enum { TELLING_SAMPLES = 50 };

typedef struct { Pump *pump; PumpWorker *worker; pthread_mutex_t *turn; } Shift;

static bool succeeds(Pump *pump, const PumpCall *call) {
    int result = call->function(call->parameters);
    if (result && !atomic_exchange(&pump->result, (uint64_t)result)) pump->failed = call->function;
    return !result;
}

static void gather(Pump *pump, const PumpCall *call, char *ring, size_t size, uint64_t first, size_t count) {
    for (size_t at = 0; at < count && !pump->result; at++) {
        *call->index = at;
        if (succeeds(pump, call)) memcpy(ring + (first + at) % pump->room * size, call->answer, size);
    }
}

/* Returns how many samples the worker's image now holds for the ring. */
static size_t decode(Pump *pump, PumpWorker *worker) {
    while (now() < pump->due && !pump->stopping) usleep(2000);
    pump->due = now() + pump->period_ns;
    if ((pump->stopped = pump->stopping)) succeeds(pump, &pump->stop);
    if (!succeeds(pump, &worker->decode) || !succeeds(pump, &worker->count)) return 0;
    size_t count = *(const size_t *)worker->count.answer;
    /* The samples' times show the gap. */
    return pump->reserved + count - pump->taken > pump->room ? 0 : count;
}

static void *work(void *argument) {
    const Shift *shift = argument;
    Pump *pump = shift->pump;
    PumpWorker *worker = shift->worker;
    while (!pump->stopped && !pump->result && succeeds(pump, &worker->clear)) {
        pthread_mutex_lock(shift->turn);
        uint64_t first = pump->reserved;
        bool is_first = !pump->due;
        size_t count = pump->stopped || pump->result ? 0 : decode(pump, worker);
        pump->reserved += count;
        gather(pump, &worker->time, pump->times, 2 * sizeof(uint64_t), first, count);
        /* CUPTI sets itself up in the first round, and stops in the last. */
        if (!is_first && !pump->stopped && count >= TELLING_SAMPLES) {
            pump->decoding_ns += now() - (pump->due - pump->period_ns);
            pump->decoded += count;
        }
        pthread_mutex_unlock(shift->turn);
        gather(pump, &worker->evaluate, pump->values, pump->metrics * sizeof(double), first, count);
        while (count && pump->written != first && !pump->result) usleep(200);
        if (count && !pump->result) pump->written = first + count;
    }
    return NULL;
}

/* Starts the sampling, and stops it before it returns. */
void gp_pump(Pump *pump) {
    pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    Shift shifts[] = {{pump, &pump->workers[0], &turn}, {pump, &pump->workers[1], &turn}};
    pthread_t second;
    sigset_t all;
    /* Signals are for the program's own threads. */
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    if (!succeeds(pump, &pump->start)) return;
    pump->started = true;
    bool has_second = !pthread_create(&second, NULL, work, &shifts[1]);
    work(&shifts[0]);
    if (has_second) pthread_join(second, NULL);
    if (!pump->stopped) succeeds(pump, &pump->stop);
}
