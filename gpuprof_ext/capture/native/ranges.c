/* Named ranges on host threads: NVTX's, gp.annotate's, and the calls of backward(). */
#include "collector.h"

#define MAX_NESTING 128

typedef struct { RangeRecord record; uint64_t sequence; const void *domain; uint32_t index; } OpenRange;

/* A range is stored only once the window is open, so that a long warm-up costs no memory,
   and yet a range that began during it is there. */
static _Thread_local struct {
    OpenRange open[MAX_NESTING];
    uint32_t depth, stored, too_deep, generation;
} mine;

static bool listening(void) {
    Phase current = window.phase;
    return current != IDLE && current <= CLOSED;
}

static void forget_earlier_recordings(void) {
    if (mine.generation == window.generation) return;
    mine.generation = window.generation;
    mine.depth = mine.stored = mine.too_deep = 0;
}

void ranges_catch_up(void) {
    forget_earlier_recordings();
    for (; mine.stored < mine.depth; mine.stored++) {
        OpenRange *range = &mine.open[mine.stored];
        range->index = store_append(RANGES, &range->record, sizeof range->record);
        SequenceRecord sequence = {range->sequence, range->index, 0};
        if (range->sequence != NEVER) store_append(SEQUENCES, &sequence, sizeof sequence);
    }
}

/* torch writes "aten::mm, seq = 5, op_id = 7, sizes = [[2, 3], [3, 4]], input_op_ids = [...]". */
static RangeRecord describe(const char *text) {
    const char *id = strstr(text, ", op_id = ");
    if (!id) return (RangeRecord){0, this_thread(), store_text(STRINGS, text, strlen(text)), NONE, PLAIN_RANGE};
    const char *sequence = strstr(text, ", seq = "), *sizes = strstr(id, "sizes = ");
    size_t size = (size_t)((sequence && sequence < id ? sequence : id) - text);
    RangeRecord record = {0, this_thread(), store_text(STRINGS, text, size), NONE, TORCH_RANGE};
    if (sizes) {
        sizes += strlen("sizes = ");
        const char *end = strstr(sizes, ", input_op_ids");
        record.extra = store_text(STRINGS, sizes, end ? (size_t)(end - sizes) : strlen(sizes));
    }
    return record;
}

/* Without a text, the range is a call of backward(), and carries the stack that made it. */
void range_push(const void *domain, const char *text) {
    if (!listening()) return;
    pthread_mutex_lock(&host_lock);
    forget_earlier_recordings();
    if (mine.depth == MAX_NESTING || !window_has_room()) {
        mine.too_deep++;
    } else {
        RangeRecord record = text ? describe(text) : (RangeRecord){0, this_thread(), NONE, python_stack(OF_A_RANGE).node, BACKWARD_RANGE};
        record.start = now();
        const char *sequence = record.role == TORCH_RANGE ? strstr(text, ", seq = ") : NULL;
        uint64_t number = sequence ? strtoull(sequence + strlen(", seq = "), NULL, 10) : NEVER;
        mine.open[mine.depth++] = (OpenRange){record, number, domain, NONE};
        if (window_admits(record.start, false)) ranges_catch_up();
    }
    pthread_mutex_unlock(&host_lock);
}

static void store_end(uint32_t index) {
    RangeEndRecord record = {now(), index};
    if (index != NONE) store_append(RANGE_ENDS, &record, sizeof record);
}

/* Each domain has its own stack, so this need not end the innermost range. */
void range_pop(const void *domain) {
    if (!listening()) return;
    pthread_mutex_lock(&host_lock);
    forget_earlier_recordings();
    if (window.phase == OPEN) ranges_catch_up();
    uint32_t level = mine.depth;
    while (level && mine.open[level - 1].domain != domain) level--;
    if (mine.too_deep) {
        mine.too_deep--;
    } else if (level) {
        store_end(mine.open[level - 1].index);
        memmove(&mine.open[level - 1], &mine.open[level], (mine.depth-- - level) * sizeof(OpenRange));
        if (level <= mine.stored) mine.stored--;
    }
    pthread_mutex_unlock(&host_lock);
}

/* A range that any thread may end, in any order. */
EXPORT uint64_t gp_range_start(const char *text) {
    uint64_t ticket = 0;
    if (!listening()) return 0;
    pthread_mutex_lock(&host_lock);
    if (window_has_room()) {
        RangeRecord record = describe(text);
        record.start = now();
        ticket = (uint64_t)window.generation << 32 | store_append(RANGES, &record, sizeof record);
    }
    pthread_mutex_unlock(&host_lock);
    return ticket;
}

EXPORT void gp_range_end(uint64_t ticket) {
    if (!listening()) return;
    pthread_mutex_lock(&host_lock);
    if (ticket >> 32 == window.generation) store_end((uint32_t)ticket);
    pthread_mutex_unlock(&host_lock);
}

static const char BACKWARD_DOMAIN;

EXPORT void gp_backward_begins(void) { range_push(&BACKWARD_DOMAIN, NULL); }
EXPORT void gp_backward_ends(void) { range_pop(&BACKWARD_DOMAIN); }
