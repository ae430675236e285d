/* The stack that added each node to a CUDA graph. A replayed kernel's record names its node. */
#include "collector.h"

#include "abi/cupti.h"

void on_graph_node(uint32_t id, const void *resource) {
    const GraphData *graph = ((const ResourceData *)resource)->resourceDescriptor;
    bool cloned = id == ABI_CBID_RESOURCE_GRAPHNODE_CLONED;
    /* Also in a warm-up, which is when graphs are captured. */
    if (window.phase == IDLE || window.phase >= CLOSED) return;
    GraphNodeRecord record = {cupti_node_id(graph->node), cloned ? cupti_node_id(graph->originalNode) : 0, now(), 0, 0};
    pthread_mutex_lock(&host_lock);
    if (record.node && window_has_room()) {
        Stack stack = cloned ? (Stack){0} : python_stack(OF_A_RANGE);
        record.thread = this_thread(), record.stack = stack.node;
        if (!cloned) note_context(record.start, record.thread, stack), note_caller(0, record.thread, stack);
        store_append(GRAPH_NODES, &record, sizeof record);
    }
    pthread_mutex_unlock(&host_lock);
}

/* Without them, replayed kernels only lack their lines. */
void switch_graph_nodes(bool on) {
    cupti_switch_call(ABI_CB_DOMAIN_RESOURCE, ABI_CBID_RESOURCE_GRAPHNODE_CREATED, on);
    cupti_switch_call(ABI_CB_DOMAIN_RESOURCE, ABI_CBID_RESOURCE_GRAPHNODE_CLONED, on);
}
