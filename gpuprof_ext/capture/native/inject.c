/* Recording a program that has no Python. The driver calls in here, if CUDA_INJECTION64_PATH names this
   library, and injection.py says through the environment what to record. */
#include "collector.h"

#include <errno.h>
#include <inttypes.h>
#include <link.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

enum { MULTIPROCESSOR_COUNT = 16 };

static pid_t recording_process;
static uint64_t timeout_ns;

static char *fit_for_json(char *text) {
    for (char *letter = text; *letter; letter++) {
        if (*letter < ' ' || *letter > '~' || *letter == '"' || *letter == '\\') *letter = '_';
    }
    return text;
}

static void note_process(void) {
    char json[768], host[128] = "", name[128];
    struct timespec wall;
    gethostname(host, sizeof host - 1);
    snprintf(name, sizeof name, "%s", program_invocation_short_name);
    clock_gettime(CLOCK_REALTIME, &wall);
    snprintf(json, sizeof json,
             "{\"collector\": \"native\", \"pid\": %d, \"host\": \"%s\", \"name\": \"%s\", \"cupti\": %u, "
             "\"max_buffer\": %" PRIu64 ", \"epoch_offset\": %" PRId64 "}",
             (int)getpid(), fit_for_json(host), fit_for_json(name), cupti_version(), config.max_bytes,
             (int64_t)wall.tv_sec * 1000000000 + wall.tv_nsec - (int64_t)now());
    gp_note(json);
}

static void note_rank(void) {
    const char *const variables[] = {"RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"};
    char json[32];
    unsigned rank;
    for (size_t index = 0; index < COUNT(variables); index++) {
        const char *value = getenv(variables[index]);
        if (!value || sscanf(value, "%u", &rank) != 1) continue;
        snprintf(json, sizeof json, "{\"rank\": %u}", rank);
        gp_note(json);
        return;
    }
}

/* On its own thread, because the driver is still starting when it calls InitializeInjection. */
static void *note_gpus(void *unused) {
    int (*start)(unsigned) = driver_function("cuInit");
    int (*get_name)(char *, int, int) = driver_function("cuDeviceGetName");
    int (*get_attribute)(int *, int, int) = driver_function("cuDeviceGetAttribute");
    char json[256], name[128];
    int multiprocessors;
    if (!start || !get_name || !get_attribute || start(0)) return unused;
    for (int gpu = 0; !get_name(name, sizeof name, gpu) && !get_attribute(&multiprocessors, MULTIPROCESSOR_COUNT, gpu); gpu++) {
        snprintf(json, sizeof json, "{\"gpus\": [{\"index\": %d, \"name\": \"%s\", \"multiprocessors\": %d}]}", gpu,
                 fit_for_json(name), multiprocessors);
        gp_note(json);
    }
    return unused;
}

static pthread_t gpu_noter;
static bool noting_gpus;

static void finish(void) {
    if (getpid() != recording_process) return;
    if (noting_gpus) pthread_join(gpu_noter, NULL);
    gp_close();
    if (gp_wait(DRAINED, timeout_ns) != DRAINED) gp_give_up();
    gp_release(STAY_ATTACHED, 1000 * MILLISECOND);
}

static int find_loaded_cupti(struct dl_phdr_info *library, size_t size, void *path) {
    (void)size;
    if (!strstr(library->dlpi_name, "/libcupti.so")) return 0;
    *(const char **)path = library->dlpi_name;
    return 1;
}

EXPORT int InitializeInjection(void) {
    const char *folder = getenv("GPUPROF_INJECT_FOLDER"), *numbers = getenv("GPUPROF_INJECT_SETTINGS");
    char path[4096], host[128] = "";
    Config wanted = {.cupti = getenv("GPUPROF_INJECT_CUPTI"), .file = path};
    dl_iterate_phdr(find_loaded_cupti, &wanted.cupti);
    /* A process that records through Python has started before now. The folder goes when the trace ends. */
    if (generation || !folder || access(folder, W_OK) || !numbers || !wanted.cupti) return 1;
    if (sscanf(numbers, "%" SCNu64 " %" SCNu64 " %" SCNu64 " %" SCNu64 " %u %u %u %u %u", &timeout_ns,
               &wanted.warmup_ns, &wanted.duration_ns, &wanted.max_bytes, &wanted.kernels, &wanted.copies,
               &wanted.memsets, &wanted.runtime_calls, &wanted.ranges) != 9)
        return 1;
    gethostname(host, sizeof host - 1);
    snprintf(path, sizeof path, "%s/%s-%d.raw", folder, host, (int)getpid());

    const char *failure = gp_start(&wanted);
    if (failure) {
        fprintf(stderr, "gpuprof: %s runs untraced: %s.\n", program_invocation_short_name, failure);
        return 1;
    }
    recording_process = getpid();
    note_process();
    note_rank();
    noting_gpus = !pthread_create(&gpu_noter, NULL, note_gpus, NULL);
    atexit(finish);
    return 1;
}
