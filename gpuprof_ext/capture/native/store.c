/* The recording in memory: streams of records for Python to take, and for a file if one is wanted.

   What all its readers have had is freed, so a recording that is taken in pieces can go on for ever. */
#include "collector.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#define WARM_BYTES (256 * 1024)

pthread_mutex_t host_lock = PTHREAD_MUTEX_INITIALIZER, gpu_lock = PTHREAD_MUTEX_INITIALIZER;
_Atomic uint64_t bytes_stored, bytes_lent;
_Atomic bool out_of_memory;

static const char FILE_MAGIC[16] = "gpuprof raw v1\n";

typedef enum { TAKER, SPILLER } Reader;

static struct { Bytes data; size_t read[2]; uint32_t count; } streams[STREAM_COUNT];
static Table strings, kernel_names;
static bool accepting; /* written under both locks */
static _Atomic int file = -1;
static _Atomic bool stops_spilling;

static pthread_mutex_t *lock_of(Stream stream) { return KERNEL_NAMES <= stream && stream <= MEMSETS ? &gpu_lock : &host_lock; }

static void *extend(Bytes *array, size_t size) {
    if (array->size + size > array->capacity || !array->bytes) {
        size_t capacity = 2 * (array->size + size) + 4096;
        char *bytes = realloc(array->bytes, capacity);
        if (!bytes) {
            out_of_memory = true;
            return NULL;
        }
        array->bytes = bytes;
        array->capacity = capacity;
    }
    array->size += size;
    atomic_fetch_add_explicit(&bytes_stored, size, memory_order_relaxed);
    return array->bytes + array->size - size;
}

static void release(Bytes *array) {
    bytes_stored -= array->size;
    free(array->bytes);
    *array = (Bytes){0};
}

static uint32_t hash_of(const char *key, size_t size) {
    uint64_t hash = size, word;
    for (; size; key += sizeof word, size -= size < sizeof word ? size : sizeof word) {
        word = 0;
        if (size >= sizeof word) memcpy(&word, key, sizeof word);
        else memcpy(&word, key, size);
        hash = (hash ^ word) * GOLDEN_RATIO;
        hash ^= hash >> 32;
    }
    return (uint32_t)hash;
}

static bool rehash(Table *table, uint32_t count) {
    uint32_t slot_count = table->slot_count ? 4 * table->slot_count : 1024;
    uint32_t *slots = calloc(slot_count, sizeof *slots);
    if (!slots) return !(out_of_memory = true);
    for (uint32_t index = 0; index < count; index++) {
        uint32_t slot = ((Entry *)table->entries.bytes)[index].hash;
        while (slots[slot & (slot_count - 1)]) slot++;
        slots[slot & (slot_count - 1)] = index + 1;
    }
    free(table->slots);
    table->slots = slots;
    table->slot_count = slot_count;
    return true;
}

static Entry *holding(Table *table, uint32_t number, const void *key, size_t size) {
    Entry *entry = number ? (Entry *)table->entries.bytes + number - 1 : NULL;
    return entry && entry->size == size && !memcmp(table->keys.bytes + entry->offset, key, size) ? entry : NULL;
}

Entry *table_find(Table *table, const void *key, size_t size) {
    uint32_t *recent = &table->recent[((uintptr_t)key >> 4) % COUNT(table->recent)];
    Entry *entry = holding(table, *recent, key, size);
    if (entry) return entry;

    uint32_t count = (uint32_t)(table->entries.size / sizeof(Entry)), hash = hash_of(key, size), *slot;
    if (2 * count >= table->slot_count && !rehash(table, count)) return NULL;
    for (uint32_t probe = hash; *(slot = &table->slots[probe & (table->slot_count - 1)]); probe++) {
        if ((entry = holding(table, *slot, key, size))) {
            *recent = *slot;
            return entry;
        }
    }
    size_t offset = table->keys.size;
    char *copy = offset + size < UINT32_MAX ? extend(&table->keys, size) : NULL;
    if (!copy || !(entry = extend(&table->entries, sizeof(Entry)))) return NULL;
    memcpy(copy, key, size);
    *entry = (Entry){(uint32_t)offset, (uint32_t)size, hash, NONE};
    *recent = *slot = count + 1;
    return entry;
}

uint32_t table_serial(Table *table, const void *key, size_t size) {
    Entry *entry = table_find(table, key, size);
    return entry ? (uint32_t)(entry - (Entry *)table->entries.bytes) : NONE;
}

void table_clear(Table *table) {
    release(&table->keys);
    release(&table->entries);
    free(table->slots);
    memset(table, 0, sizeof *table);
}

uint32_t store_append(Stream stream, const void *record, size_t size) {
    void *place = accepting ? extend(&streams[stream].data, size) : NULL;
    if (!place) return NONE;
    memcpy(place, record, size);
    /* Else the unlock that follows would wait for a line of memory to arrive. */
    __builtin_prefetch((char *)place + 128, 1);
    return streams[stream].count++;
}

/* Each distinct text is stored once, with a closing zero. */
uint32_t store_text(Stream stream, const char *text, size_t size) {
    Entry *entry = accepting ? table_find(stream == STRINGS ? &strings : &kernel_names, text, size) : NULL;
    if (!entry) return NONE;
    char *place = entry->value == NONE ? extend(&streams[stream].data, size + 1) : NULL;
    if (place) {
        memcpy(place, text, size);
        place[size] = 0;
        entry->value = streams[stream].count++;
    }
    return entry->value;
}

static void reset(bool accept) {
    pthread_mutex_lock(&host_lock);
    pthread_mutex_lock(&gpu_lock);
    for (Stream stream = 0; stream < STREAM_COUNT; stream++) release(&streams[stream].data);
    memset(streams, 0, sizeof streams);
    table_clear(&strings);
    table_clear(&kernel_names);
    /* Touched now, the first pages cost no launch a fault. */
    const Stream busiest[] = {CALLS, RETURNS, CONTEXTS, FRAMES};
    for (size_t index = 0; index < COUNT(busiest) && accept; index++) {
        Bytes *data = &streams[busiest[index]].data;
        if ((data->bytes = malloc(WARM_BYTES))) explicit_bzero(data->bytes, data->capacity = WARM_BYTES);
    }
    out_of_memory = false;
    accepting = accept;
    pthread_mutex_unlock(&gpu_lock);
    pthread_mutex_unlock(&host_lock);
}

void gp_note(const char *json) {
    pthread_mutex_lock(&host_lock);
    store_append(NOTES, json, strlen(json) + 1);
    pthread_mutex_unlock(&host_lock);
}

static size_t unread(Stream stream, Reader reader) { return streams[stream].data.size - streams[stream].read[reader]; }

size_t store_untaken(void) {
    size_t size = 0;
    for (Stream stream = 0; stream < STREAM_COUNT; stream++) {
        pthread_mutex_lock(lock_of(stream));
        size += unread(stream, TAKER);
        pthread_mutex_unlock(lock_of(stream));
    }
    return size;
}

static void read_into(char *out, size_t size, Stream stream, Reader reader) {
    Bytes *data = &streams[stream].data;
    size_t *read = streams[stream].read;
    memcpy(out, data->bytes + read[reader], size);
    read[reader] += size;
    if (file < 0) read[SPILLER] = read[TAKER];
    size_t done = read[TAKER] < read[SPILLER] ? read[TAKER] : read[SPILLER];
    read[TAKER] -= done, read[SPILLER] -= done;
    data->size -= done, bytes_stored -= done;
    if (!data->size) release(data);
    else if (done) memmove(data->bytes, data->bytes + done, data->size);
}

/* Moves what fits into `out`, and returns how much there was to take. Indices go on counting. */
size_t gp_take(int stream, char *out, size_t room) {
    pthread_mutex_lock(lock_of(stream));
    size_t size = unread(stream, TAKER);
    if (room && size) read_into(out, room < size ? room : size, stream, TAKER);
    pthread_mutex_unlock(lock_of(stream));
    return size;
}

void store_forget_file(void) {
    int open_file = atomic_exchange(&file, -1);
    if (open_file >= 0) close(open_file);
}

static bool write_all(const char *bytes, size_t size) {
    while (size) {
        ssize_t written = write(file, bytes, size);
        if (written < 0 && errno == EINTR) continue;
        if (written <= 0) return false;
        bytes += written;
        size -= (size_t)written;
    }
    return true;
}

/* Appends what is new as chunks: a stream's number, a size, and that many bytes.
   The bytes are copied first, so that a slow disk holds up no launch. */
void store_spill(void) {
    bool whole = file >= 0 && !stops_spilling;
    /* Backwards, so that the status, which marks a recording as complete, follows the records. */
    for (int stream = STREAM_COUNT - 1; stream >= 0 && whole; stream--) {
        pthread_mutex_lock(lock_of(stream));
        uint64_t header[2] = {(uint64_t)stream, unread(stream, SPILLER)};
        char *chunk = header[1] ? malloc(sizeof header + header[1]) : NULL;
        if (chunk) {
            memcpy(chunk, header, sizeof header);
            read_into(chunk + sizeof header, header[1], stream, SPILLER);
        }
        pthread_mutex_unlock(lock_of(stream));
        if (header[1]) whole = chunk && write_all(chunk, sizeof header + header[1]);
        free(chunk);
    }
    if (!whole) store_forget_file();
}

/* The file stays as that of a killed process is. Only the thread that writes may close it. */
EXPORT void gp_stop_spilling(void) { stops_spilling = true; }

bool store_open(const char *path) {
    stops_spilling = false;
    reset(true);
    if (path) file = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    return !path || write_all(FILE_MAGIC, sizeof FILE_MAGIC);
}

void store_discard(void) {
    store_forget_file();
    reset(false);
}

/* Python's strings and NVTX's wide ones are arrays of code points, `width` bytes each. */
size_t encode_utf8(char *out, size_t room, const void *characters, size_t count, int width) {
    size_t size = 0;
    for (size_t index = 0; index < count && size + 4 <= room; index++) {
        uint32_t point = width == 1   ? ((const uint8_t *)characters)[index]
                         : width == 2 ? ((const uint16_t *)characters)[index]
                                      : ((const uint32_t *)characters)[index];
        if (!point) point = '?';
        int tail = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
        out[size++] = (char)(tail ? (0xFF80u >> tail) | (point >> 6 * tail) : point);
        while (tail--) out[size++] = (char)(0x80 | ((point >> 6 * tail) & 0x3F));
    }
    return size;
}
