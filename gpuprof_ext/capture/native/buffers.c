/* The buffers that CUPTI fills with records of GPU work. */
#include "collector.h"

#include "cupti_abi.h"

#define LARGEST_BUFFER (UINT64_C(1) << 20)

/* What follows a buffer's bytes. The records of a surplus buffer are only counted. */
typedef struct { uint32_t era, surplus; } Tag;

_Atomic int buffers_out;
_Atomic bool buffer_refused, refusing_is_safe;
_Atomic uint64_t surplus_records;

static _Atomic uint64_t buffer_size;
/* Under gpu_lock. A buffer ends with the era in which it went out, since it can outlive its recording. */
static uint32_t era;
static uint64_t cap;
/* A buffer is asked for inside a launch. One that is already in memory spares that launch the page faults. */
static uint8_t *spares[3];
static size_t spare_count;

uint64_t bytes_in_use(void) { return bytes_stored + (uint64_t)buffers_out * buffer_size; }

/* A cap of 0 ends the recording's use of buffers. */
void buffers_reset(uint64_t max_bytes) {
    pthread_mutex_lock(&gpu_lock);
    era++;
    cap = max_bytes;
    buffers_out = 0;
    buffer_refused = false;
    surplus_records = 0;
    buffer_size = cap && cap / 32 < LARGEST_BUFFER ? cap / 32 & ~UINT64_C(7) : LARGEST_BUFFER;
    while (spare_count) free(spares[--spare_count]);
    while (cap && spare_count < COUNT(spares) && (spares[spare_count] = malloc(buffer_size + sizeof(Tag))))
        explicit_bzero(spares[spare_count++], buffer_size);
    pthread_mutex_unlock(&gpu_lock);
}

void on_buffer_wanted(uint8_t **buffer, size_t *size, size_t *max_records) {
    *buffer = NULL;
    *size = *max_records = 0;
    pthread_mutex_lock(&gpu_lock);
    /* The window closes below the cap, so only work that is already launched can overflow it. */
    Tag tag = {era, bytes_in_use() + buffer_size > cap};
    if (!tag.surplus || !refusing_is_safe)
        *buffer = spare_count ? spares[--spare_count] : malloc(buffer_size + sizeof tag);
    if (*buffer) {
        *size = buffer_size;
        memcpy(*buffer + *size, &tag, sizeof tag);
        buffers_out += cap > 0;
    } else {
        buffer_refused = true;
    }
    pthread_mutex_unlock(&gpu_lock);
}

static void keep(const void *record) {
    uint32_t kind;
    memcpy(&kind, record, sizeof kind);
    if (kind == ABI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
        /* The name points into CUPTI, which frees it on detaching. Its index takes its place. */
        char copy[KERNEL_SIZE];
        const char *name;
        memcpy(copy, record, sizeof copy);
        memcpy(&name, copy + KERNEL_NAME_OFFSET, sizeof name);
        uint64_t index = name ? store_text(KERNEL_NAMES, name, strlen(name)) : NONE;
        memcpy(copy + KERNEL_NAME_OFFSET, &index, sizeof index);
        store_append(KERNELS, copy, sizeof copy);
    }
    if (kind == ABI_ACTIVITY_KIND_MEMCPY) store_append(COPIES, record, COPY_SIZE);
    if (kind == ABI_ACTIVITY_KIND_MEMCPY2) store_append(PEER_COPIES, record, PEER_COPY_SIZE);
    if (kind == ABI_ACTIVITY_KIND_MEMSET) store_append(MEMSETS, record, MEMSET_SIZE);
}

void on_buffer_full(void *context, uint32_t stream, uint8_t *buffer, size_t size, size_t valid) {
    (void)context, (void)stream;
    if (!buffer) return;
    pthread_mutex_lock(&gpu_lock);
    Tag tag;
    memcpy(&tag, buffer + size, sizeof tag);
    bool current = cap && tag.era == era;
    for (void *record = NULL; current && valid && cupti_next_record(buffer, valid, &record);) {
        if (tag.surplus) surplus_records++;
        else keep(record);
    }
    if (current && spare_count < COUNT(spares)) spares[spare_count++] = buffer;
    else free(buffer);
    buffers_out -= current;
    pthread_mutex_unlock(&gpu_lock);
}
