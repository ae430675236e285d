/* Recording a process that Python does not. The driver calls in here, if CUDA_INJECTION64_PATH names this
   library, and injection.py says through the environment what to record. remote/inbox.py explains the files. */
#include "collector.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <sys/stat.h>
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

/* As offset_of in clocks.py. */
static int64_t epoch_offset(void) {
    uint64_t quickest = UINT64_MAX;
    int64_t offset = 0;
    for (int tries = 0; tries < 4; tries++) {
        struct timespec wall;
        uint64_t before = now();
        clock_gettime(CLOCK_REALTIME, &wall);
        uint64_t taken = now() - before;
        if (taken >= quickest) continue;
        quickest = taken;
        offset = (int64_t)wall.tv_sec * 1000000000 + wall.tv_nsec - (int64_t)(before + taken / 2);
    }
    return offset;
}

static void note_process(void) {
    char json[768], host[128] = "", name[128];
    gethostname(host, sizeof host - 1);
    snprintf(name, sizeof name, "%s", program_invocation_short_name);
    snprintf(json, sizeof json,
             "{\"collector\": \"native\", \"pid\": %d, \"host\": \"%s\", \"name\": \"%s\", \"cupti\": %u, "
             "\"max_buffer\": %" PRIu64 ", \"epoch_offset\": %" PRId64 "}",
             (int)getpid(), fit_for_json(host), fit_for_json(name), cupti_version(), window.config.max_bytes, epoch_offset());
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

/* As driver.py spells it. Empty if unknown. */
static const char *uuid_of(int gpu, char text[static 41]) {
    int (*get_uuid)(unsigned char *, int) = driver_function("cuDeviceGetUuid_v2");
    unsigned char bytes[16];
    if (!get_uuid || get_uuid(bytes, gpu)) return "";
    char *end = stpcpy(text, "GPU");
    for (int at = 0; at < 16; at++) {
        if (at == 0 || (at >= 4 && at <= 10 && at % 2 == 0)) *end++ = '-';
        end += snprintf(end, 3, "%02x", bytes[at]);
    }
    return text;
}

/* On its own thread, because the driver is still starting when it calls InitializeInjection. */
static void *note_gpus(void *unused) {
    int (*start)(unsigned) = driver_function("cuInit");
    int (*get_name)(char *, int, int) = driver_function("cuDeviceGetName");
    int (*get_attribute)(int *, int, int) = driver_function("cuDeviceGetAttribute");
    char json[320], name[128], uuid[41];
    int multiprocessors;
    if (!start || !get_name || !get_attribute || start(0)) return unused;
    for (int gpu = 0; !get_name(name, sizeof name, gpu) && !get_attribute(&multiprocessors, MULTIPROCESSOR_COUNT, gpu); gpu++) {
        snprintf(json, sizeof json, "{\"gpus\": [{\"index\": %d, \"name\": \"%s\", \"uuid\": \"%s\", \"multiprocessors\": %d}]}",
                 gpu, fit_for_json(name), uuid_of(gpu, uuid), multiprocessors);
        gp_note(json);
    }
    return unused;
}

static pthread_t gpu_noter;
static bool noting_gpus;
static int parents_lock, own_lock;

static void hand_over(void) {
    if (noting_gpus) pthread_join(gpu_noter, NULL);
    gp_drain();
    /* The parent waits only while the file is touched: see remote/pulse.py. */
    for (uint64_t deadline = now() + timeout_ns; now() < deadline; futimens(own_lock, NULL)) {
        int reached = gp_wait(DRAINED, 100 * MILLISECOND);
        if (reached == DRAINED || reached == IDLE) break;
    }
    gp_give_up();
    gp_release(1000 * MILLISECOND);
    gp_leave(STAY_ATTACHED);
    close(own_lock);
}

/* At exit, or when the parent's trace ends, whichever is first. */
static void finish(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (getpid() == recording_process) pthread_once(&once, hand_over);
}

static bool lock(int file, int command, short kind) { return !fcntl(file, command, &(struct flock){.l_type = kind}); }

static void *follow_parent(void *unused) {
    if (lock(parents_lock, F_SETLKW, F_RDLCK)) finish();
    close(parents_lock);
    return unused;
}

static uint32_t followed_generation;

static void *close_with_parent(void *unused) {
    if (lock(parents_lock, F_SETLKW, F_RDLCK) && window.generation == followed_generation) gp_close();
    return unused;
}

/* For a process that records through Python: its window closes, and its records reach the file, even while a
   long call holds the GIL. */
EXPORT void gp_close_with_parent(int options_file) {
    pthread_t follower;
    parents_lock = options_file;
    followed_generation = window.generation;
    if (start_thread(&follower, close_with_parent)) pthread_detach(follower);
}

static const char *own_file(char path[static PATH_MAX], const char *folder, const char *suffix) {
    char host[128] = "";
    gethostname(host, sizeof host - 1);
    snprintf(path, PATH_MAX, "%s/%s-%d%s", folder, host, (int)getpid(), suffix);
    return path;
}

/* False if the parent's trace has already ended. */
static bool enter_inbox(const char *folder) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/options", folder);
    if ((parents_lock = open(path, O_RDONLY | O_CLOEXEC)) < 0) return false;
    bool is_open = !lock(parents_lock, F_SETLK, F_RDLCK);
    if (is_open && (own_lock = open(own_file(path, folder, ".busy"), O_WRONLY | O_CREAT | O_CLOEXEC, 0600)) >= 0) {
        lock(own_lock, F_SETLKW, F_WRLCK);
        return true;
    }
    close(parents_lock);
    return false;
}

static int find_loaded_cupti(struct dl_phdr_info *library, size_t size, void *path) {
    (void)size;
    if (!strstr(library->dlpi_name, "/libcupti.so")) return 0;
    *(const char **)path = library->dlpi_name;
    return 1;
}

EXPORT void gp_decline_injection(void) { declines_injection = true; }

EXPORT int InitializeInjection(void) {
    const char *folder = getenv("GPUPROF_INJECT_FOLDER"), *numbers = getenv("GPUPROF_INJECT_SETTINGS");
    char path[PATH_MAX];
    Config wanted = {.cupti = getenv("GPUPROF_INJECT_CUPTI"), .file = path};
    dl_iterate_phdr(find_loaded_cupti, &wanted.cupti);
    if (!folder || !numbers || !wanted.cupti) return 1;
    unlink(own_file(path, folder, ".idle"));
    /* A process that records through Python has started before now. It holds locks on the inbox's files,
       and would lose them if they were opened and closed here. */
    if (atomic_exchange(&declines_injection, true)) return 1;
    if (sscanf(numbers, "%" SCNu64 " %" SCNu64 " %" SCNu64 " %" SCNu64 " %u %u %u %u %u", &timeout_ns,
               &wanted.warmup_ns, &wanted.duration_ns, &wanted.max_bytes, &wanted.kernels, &wanted.copies,
               &wanted.memsets, &wanted.runtime_calls, &wanted.ranges) != 9)
        return 1;
    if (!enter_inbox(folder)) return 1;

    own_file(path, folder, ".raw");
    const char *failure = gp_start(&wanted);
    if (failure) {
        fprintf(stderr, "gpuprof: %s runs untraced: %s.\n", program_invocation_short_name, failure);
        close(own_lock);
        close(parents_lock);
        return 1;
    }
    recording_process = getpid();
    note_process();
    note_rank();
    noting_gpus = start_thread(&gpu_noter, note_gpus);
    pthread_t follower;
    if (start_thread(&follower, follow_parent)) pthread_detach(follower);
    atexit(finish);
    return 1;
}
