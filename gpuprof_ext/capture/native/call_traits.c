/* What a CUDA call does, told from its name, so that a new CUDA's calls need no new table. */
#include "collector.h"

static bool mentions(const char *name, const char *const *words) {
    for (; *words; words++) {
        if (strstr(name, *words)) return true;
    }
    return false;
}

#define MENTIONS(...) mentions(call, (const char *const[]){__VA_ARGS__, NULL})

uint16_t traits_of(const char *call) {
    uint16_t traits = 0;
    if (MENTIONS("Node", "Occupancy")) return 0;
    if (MENTIONS("Launch", "Memcpy", "Memset")) traits = RECORDED | LAUNCHES_WORK;
    if (MENTIONS("Synchronize", "WaitEvent", "Malloc", "MemAlloc", "Free", "HostAlloc", "HostRegister", "MemCreate",
                 "MemMap", "MemUnmap", "MemRelease", "MemSetAccess", "MemAddressReserve", "BeginCapture", "EndCapture",
                 "GraphInstantiate", "ConditionalHandleCreate", "ModuleLoad", "LibraryLoad", "cuLink"))
        traits = RECORDED;
    if (MENTIONS("EventQuery", "StreamQuery")) traits = RECORDED | POLLS;
    if (MENTIONS("LaunchHostFunc", "StreamAddCallback", "StreamWaitValue", "StreamWriteValue", "StreamBatchMemOp"))
        traits = RECORDED | STREAM_FIRST;
    if (MENTIONS("EventRecord")) traits = RECORDED | EVENT_FIRST | STREAM_SECOND;
    if (MENTIONS("StreamWaitEvent")) traits |= STREAM_FIRST | EVENT_SECOND;
    if (MENTIONS("StreamSynchronize", "StreamQuery")) traits |= STREAM_FIRST;
    if (MENTIONS("EventSynchronize", "EventQuery")) traits |= EVENT_FIRST;
    if (MENTIONS("cuStreamBeginCapture")) traits |= BEGINS_CAPTURE;
    if (MENTIONS("cuStreamEndCapture")) traits |= ENDS_CAPTURE;
    if (MENTIONS("cuGraphConditionalHandleCreate")) traits |= MAKES_CONDITION;
    if (MENTIONS("Synchronize", "Memcpy", "Malloc", "MemAlloc", "Free", "HostAlloc")) traits |= MAY_WAIT;
    if (MENTIONS("cuGraphLaunch")) traits |= REPLAYS_GRAPH;
    if (traits && MENTIONS("_ptsz")) traits |= PER_THREAD_STREAM;
    return traits;
}

/* After one of these, the context is lost and pending records never complete: cuda.h says of each that the
   process must be launched again. The runtime and the driver number them alike. */
bool is_fatal(uint32_t result) {
    return result == 226 || result == 700 || result == 702 || result == 710 || (result >= 714 && result <= 719) ||
           result == 721 || result == 810 || result == 911;
}
