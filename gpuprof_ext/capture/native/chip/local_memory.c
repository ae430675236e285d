/* A kernel's local memory, which CUPTI's records always give as 0. The driver is asked at its launch. */
#include "../collector.h"

enum { LOCAL_SIZE_BYTES = 3 };

static int (*_Atomic of_function)(int *, int, void *), (*_Atomic of_kernel)(int *, int, void *, int);
static int (*_Atomic get_device)(int *);

uint8_t kernel_place(const char *call) {
    bool launches = strstr(call, "cuLaunchKernel") == call || strstr(call, "cuLaunchCooperativeKernel") == call;
    if (!launches || strstr(call, "MultiDevice")) return 0;
    of_kernel = driver_function("cuKernelGetAttribute");
    get_device = driver_function("cuCtxGetDevice");
    of_function = driver_function("cuFuncGetAttribute");
    return of_function ? 1 + !!strstr(call, "KernelEx") : 0;
}

/* A handle is a function of one context or, from the runtime, a kernel of a library. */
static uint32_t ask(void *handle) {
    int bytes, device;
    if (!of_function(&bytes, LOCAL_SIZE_BYTES, handle)) return (uint32_t)bytes + 1;
    if (!of_kernel || !get_device || get_device(&device)) return 0;
    return of_kernel(&bytes, LOCAL_SIZE_BYTES, handle, device) ? 0 : (uint32_t)bytes + 1;
}

uint32_t local_memory(void *handle, const char *name, uint32_t generation) {
    /* An unloaded kernel's handle can come back as another's. */
    static _Thread_local struct { void *handle; const char *name; uint32_t generation, answer; } known[512];
    size_t at = (uintptr_t)handle * GOLDEN_RATIO >> 55;
    /* Two kernels of a loop that shared a place would ask the driver at each launch. */
    for (int tries = 0; tries < 4 && known[at].handle != handle && known[at].generation == generation; tries++)
        at = (at + 1) % COUNT(known);
    if (known[at].handle != handle || known[at].name != name || known[at].generation != generation) {
        known[at].handle = handle, known[at].name = name, known[at].generation = generation;
        known[at].answer = ask(handle);
    }
    return known[at].answer;
}
