/* Many threads call CUDA and NVTX while recordings start, close, fill up and end. For the sanitizers. */
#include "../../gpuprof_ext/capture/native/collector.h"

#include <assert.h>
#include <stdio.h>
#include <unistd.h>

enum { THREAD_COUNT = 12, ROUNDS = 30, OWN_LAUNCHES = 50 };

void standin_launch(const char *name, uint64_t ns, uint32_t stream);
void standin_replay(const char *name, uint32_t kernels);
void standin_copy(uint64_t bytes, uint8_t direction, uint8_t source, uint8_t destination);
int standin_synchronize(uint32_t stream);
int standin_query(void);
void standin_allocate(void);
void standin_set(const char *name, long value);
long standin_get(const char *name);
void gp_arm(void);
void gp_step_aside(void);
void gp_come_back(void);

static _Atomic bool done;
static pthread_rwlock_t busy = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;

static void *call(void *number) {
    char name[96];
    for (unsigned turn = 0; !done; turn++) {
        pthread_rwlock_rdlock(&busy);
        snprintf(name, sizeof name, "aten::op%u, seq = 1, op_id = %u, sizes = [[%u]]", turn % 3000, turn, turn % 7);
        uint64_t ticket = gp_range_start("free");
        range_push(NULL, name);
        range_push(name, "another domain");
        standin_launch(turn % 2 ? "odd" : "even", 10, (uint32_t)(uintptr_t)number);
        range_pop(NULL);
        standin_copy(turn, turn % 3, 1, 3);
        range_pop(name);
        if (turn % 8 == 0) standin_synchronize((uint32_t)(uintptr_t)number), standin_query();
        gp_range_end(ticket);
        /* As gp.step() does, whatever the recording is doing. */
        if (turn % 8 == 4) gp_arm();
        pthread_rwlock_unlock(&busy);
    }
    return NULL;
}

static void *allocate(void *unused) {
    standin_allocate();
    return unused;
}

static void hold_a_call(pthread_t *waiter) {
    standin_set("hang_allocation", 1);
    pthread_create(waiter, NULL, allocate, NULL);
    while (standin_get("hang_allocation") == 1) usleep(100);
}

/* As around forks before CUDA starts, while the watcher arms and flushes. */
static void step_aside_often(const char *cupti) {
    Config wanted = {cupti, NULL, 30 * MILLISECOND, 0, 1 << 20, 1, 1, 1, 1, 1, 0};
    const char *failure = gp_start(&wanted);
    assert(!failure);
    for (int turn = 0; turn < 20 || window.phase != OPEN; turn++) {
        gp_step_aside();
        assert(!standin_get("attached"));
        gp_come_back();
        gp_note("{}");
        usleep(turn % 5 ? 100 : 45000);
    }
    standin_launch("own", 10, 0);
    gp_drain();
    int reached = gp_wait(DRAINED, 20000 * MILLISECOND);
    assert(reached == DRAINED && gp_take(KERNELS, NULL, 0));
    gp_release(20000 * MILLISECOND);
    gp_leave(DETACH);
    gp_wait(IDLE, 20000 * MILLISECOND);
}

int main(int count, char **arguments) {
    pthread_t threads[THREAD_COUNT];
    assert(count == 3);
    standin_set("registration_ms", 2);
    /* The first rounds have a CUPTI that must never be refused a buffer. */
    standin_set("version", 26);
    step_aside_often(arguments[1]);
    for (uintptr_t index = 0; index < THREAD_COUNT; index++) pthread_create(&threads[index], NULL, call, (void *)(index + 1));

    for (int round = 0; round < ROUNDS; round++) {
        const uint64_t warmups[] = {0, MILLISECOND, UINT64_MAX};
        Config wanted = {arguments[1], round % 2 ? arguments[2] : NULL, warmups[round % 3],
                         round % 4 ? 0 : 5 * MILLISECOND, round % 5 ? 1 << 28 : 1 << 20, 1, 1, 1, round % 2, 1, round % 8 == 0};
        if (round == ROUNDS / 2) standin_set("version", 130001);
        bool fresh = !standin_get("attached"), overflows = round % 10 == 5;
        const char *failure = gp_start(&wanted);
        assert(!failure);
        gp_arm();
        for (int launch = 0; launch < OWN_LAUNCHES; launch++) standin_launch("own", 10, 0);
        if (overflows) standin_replay("node", 10000);
        usleep(round == 1 ? 250000 : 15000);
        for (int stream = THREADS; stream <= RANGE_ENDS; stream++) gp_take(stream, (char[4800]){0}, 4800);
        gp_drain();
        int reached = gp_wait(DRAINED, 20000 * MILLISECOND);
        StatusRecord status;
        size_t size = gp_take(STATUS, (char *)&status, sizeof status);
        assert(reached == DRAINED && gp_take(KERNELS, NULL, 0) && size == sizeof status);
        assert(!(fresh && round % 5 && status.dropped));

        /* The lock plays the GIL. Without it, one thread stays inside a call, and the callbacks must stay on. */
        bool quiet = round % 3 < 2;
        pthread_t waiter;
        if (quiet) pthread_rwlock_wrlock(&busy);
        else hold_a_call(&waiter);
        gp_release(20000 * MILLISECOND);
        graphs.state = NO_GRAPH;
        gp_leave(round % 2 ? STAY_ATTACHED : DETACH);
        gp_wait(IDLE, 20000 * MILLISECOND);
        assert(gp_bond() == (!quiet ? SUBSCRIBED : round % 2 ? ATTACHED : DETACHED));
        if (quiet) pthread_rwlock_unlock(&busy);
        else standin_set("hang_allocation", 0), pthread_join(waiter, NULL);
        assert(window.phase == IDLE);
    }
    done = true;
    for (int index = 0; index < THREAD_COUNT; index++) pthread_join(threads[index], NULL);
    puts("survived");
    return 0;
}
