/* Which of autograd's nodes a call belongs to, in the forward pass and in the backward one (see autograd.py). */
#include "frames.h"

#include <link.h>

typedef struct {
    uint64_t (*next_number)(void);  /* at::sequence_number::peek */
    uint64_t (*thread_number)(void); /* at::RecordFunction::currentThreadId */
    /* Where libtorch's thread-local storage has the node that is being run, and where a node has its
       number and the thread that made it. All 0 while unknown. torch's own accessor would count a
       reference, and could take the GIL for that. */
    uint64_t node_slot, number, thread;
} Torch;

typedef struct { const char *data; size_t size; } Block;

static Torch torch; /* under host_lock */

static int find_block(struct dl_phdr_info *library, size_t size, void *block) {
    (void)size;
    if (!strstr(library->dlpi_name, "/libtorch_cpu.so")) return 0;
    for (int index = 0; index < library->dlpi_phnum; index++) {
        if (library->dlpi_phdr[index].p_type == PT_TLS)
            *(Block *)block = (Block){library->dlpi_tls_data, library->dlpi_phdr[index].p_memsz};
    }
    return 1;
}

/* This thread's, once it has used libtorch. */
EXPORT const char *gp_torch_storage(size_t *size) {
    static _Thread_local Block block;
    if (!block.data) dl_iterate_phdr(find_block, &block);
    *size = block.size;
    return block.data;
}

EXPORT void gp_read_autograd(const Torch *found) {
    pthread_mutex_lock(&host_lock);
    torch = *found;
    pthread_mutex_unlock(&host_lock);
}

void note_context(uint64_t time, uint32_t thread, Stack stack) {
    static _Thread_local struct { ContextRecord record; uint32_t generation; } last;
    ContextRecord now = {time, 0, NEVER, thread, stack.node, 0, 0, stack.continued, 0};
    if (torch.next_number && python.thread_state) {
        now.next_number = torch.next_number();
        now.torch_thread = last.record.torch_thread ? last.record.torch_thread : (uint32_t)torch.thread_number();
        size_t size;
        const char *storage = torch.number ? gp_torch_storage(&size) : NULL;
        const char *node = storage ? *(const char *const *)(storage + torch.node_slot) : NULL;
        if (node) {
            now.node_number = *(const uint64_t *)(node + torch.number);
            now.node_thread = (uint32_t)*(const uint64_t *)(node + torch.thread);
        }
    }
    bool same = last.generation == window.generation && now.next_number == last.record.next_number &&
                now.node_number == last.record.node_number && now.node_thread == last.record.node_thread;
    if (same && now.continued == NONE) return;
    last.record = now;
    last.generation = window.generation;
    store_append(CONTEXTS, &now, sizeof now);
}
