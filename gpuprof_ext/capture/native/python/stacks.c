/* The Python stack under a CUDA call, read from the calling thread's own frames.

   A thread's frames cannot change while that thread is inside a C call, with or without the GIL; Python's
   faulthandler reads them the same way. So code that launches nothing pays nothing, and no hook competes
   with a debugger or coverage. The offsets come from frames.py, which checks them against the interpreter. */
#include "../collector.h"

#define MAX_DEPTH 256
#define ABSENT UINT64_MAX

typedef struct {
    void *(*thread_state)(void);        /* PyGILState_GetThisThreadState */
    int (*line_at)(const void *, int);  /* PyCode_Addr2Line */
    const void *code_type;
    uint64_t top, top_indirection, previous, code, instruction, locals, owner;
    uint64_t bytecode, filename, name, line_table, first_line, version;
    uint64_t ascii_text, wide_text;
    uint64_t keep_libraries, keep_modules;
    /* Each is a run of strings, ended by an empty one, to look for in a file's path. */
    const char *own_paths, *library_paths;
} Interpreter;

/* These hold in every version. */
enum { OBJECT_TYPE = 8, OBJECT_SIZE = 16, TYPE_NAME = 24, BYTES_DATA = 32, TEXT_STATE = 32, OWNED_BY_C = 3 };

typedef enum { USER_FILE, LIBRARY_FILE, OWN_FILE, SHELL_FILE, MODULE_FILE } FileRole;
#define ROLE_BITS 3

/* What tells one node of the tree of stacks from another. */
typedef struct { uint32_t parent, file, function, lines, first_line; int offset; } NodeKey;
typedef struct { const char *code; NodeKey key; uint32_t role; } Level;

static Interpreter python;
static Table files, functions, line_tables, nodes, modules;

/* What is known of code objects, by address. `identity` tells one from its successor at that address. */
typedef struct { Level level; uintptr_t identity; bool skipped; } Known;
static Known known[1024];
/* The last stack, outermost first. The next one mostly begins alike. */
static struct { NodeKey key; uint32_t node; } last[MAX_DEPTH];

#define AT(type, base, offset) (*(type const *)((const char *)(base) + (offset)))

/* From 3.14 on, the low bits of a reference in a frame are tags. */
static const char *untagged(const char *frame, uint64_t offset) {
    return (const char *)(AT(uintptr_t, frame, offset) & ~(uintptr_t)3);
}

typedef struct { const char *data; size_t count; int width; } Text;

static Text text_of(const char *object) {
    uint8_t state = AT(uint8_t, object, TEXT_STATE);
    bool compact = state & 0x20, ascii = state & 0x40;
    if (!compact) return (Text){"?", 1, 1};
    return (Text){object + (ascii ? python.ascii_text : python.wide_text), AT(size_t, object, OBJECT_SIZE),
                  state >> 2 & 7};
}

static bool mentions(const char *path, const char *parts) {
    for (; *parts; parts += strlen(parts) + 1) {
        if (strstr(path, parts)) return true;
    }
    return false;
}

static FileRole role_of(const char *path) {
    if (mentions(path, python.own_paths)) return OWN_FILE;
    if (strstr(path, "/IPython/core/interactiveshell.py")) return SHELL_FILE;
    if (strstr(path, "/torch/nn/modules/module.py")) return MODULE_FILE;
    return mentions(path, python.library_paths) ? LIBRARY_FILE : USER_FILE;
}

/* The text's index in STRINGS, above its role as a file. Tables go by content, never by address: IPython
   frees each statement's code, and the next one often takes its place. */
static uint32_t look_up(Table *table, const char *object) {
    Text text = text_of(object);
    Entry *entry = table_find(table, text.data, text.count * (size_t)text.width);
    if (entry && entry->value == NONE) {
        char utf8[1024];
        size_t size = encode_utf8(utf8, sizeof utf8 - 1, text.data, text.count, text.width);
        utf8[size] = 0;
        entry->value = store_text(STRINGS, utf8, size) << ROLE_BITS | role_of(utf8);
    }
    return entry ? entry->value : OWN_FILE;
}

static bool is_named(const char *code, const char *name) {
    Text text = text_of(AT(char *, code, python.name));
    return text.count == strlen(name) && !memcmp(text.data, name, text.count);
}

static uint32_t node_of(const Level *level) {
    Entry *entry = table_find(&nodes, &level->key, sizeof level->key);
    if (!entry) return 0;
    if (entry->value == NONE) {
        NodeKey key = level->key;
        /* A module has no line: its instance's number goes there. */
        int line = level->code ? python.line_at(level->code, key.offset) : (int)key.lines;
        FrameRecord record = {key.parent, key.file, key.function, line < 0 ? key.first_line : (uint32_t)line, level->role};
        entry->value = store_append(FRAMES, &record, sizeof record);
    }
    return entry->value + 1;
}

static Level module_level(const char *module) {
    const char *type = AT(char *, AT(char *, module, OBJECT_TYPE), TYPE_NAME);
    uint32_t name = store_text(STRINGS, type, strlen(type)), instance = table_serial(&modules, &module, sizeof module);
    return (Level){NULL, {0, NONE, name, instance, 0, 0}, MODULE_FRAME};
}

static Level code_level(const char *code, uint32_t file, FrameRole role) {
    const char *lines = AT(char *, code, python.line_table);
    NodeKey key = {0, file, look_up(&functions, AT(char *, code, python.name)) >> ROLE_BITS,
                   table_serial(&line_tables, lines + BYTES_DATA, AT(size_t, lines, OBJECT_SIZE)),
                   AT(uint32_t, code, python.first_line), 0};
    return (Level){code, key, role};
}

/* From 3.12 on, each code object has a serial number. Before that, the address of its file's name is good
   enough to know a library's code by, but not the user's. */
static uintptr_t identity_of(const char *code) {
    return python.version == ABSENT ? AT(uintptr_t, code, python.filename) : AT(uint32_t, code, python.version);
}

static int offset_in_code(const char *frame, const char *code) {
    if (python.bytecode == ABSENT) return 2 * AT(int, frame, python.instruction);
    return (int)(AT(char *, frame, python.instruction) - (code + python.bytecode));
}

uint32_t python_stack(void) {
    static Level levels[MAX_DEPTH];
    const char *frame = python.thread_state ? python.thread_state() : NULL;
    if (frame) frame = AT(char *, frame, python.top);
    if (frame && python.top_indirection != ABSENT) frame = AT(char *, frame, python.top_indirection);

    size_t depth = 0;
    for (; frame && depth < MAX_DEPTH; frame = AT(char *, frame, python.previous)) {
        if (python.owner != ABSENT && AT(uint8_t, frame, python.owner) >= OWNED_BY_C) continue;
        const char *code = untagged(frame, python.code);
        if (!code || AT(void *, code, OBJECT_TYPE) != python.code_type) continue;
        Known *entry = &known[((uintptr_t)code * GOLDEN_RATIO >> 40) % COUNT(known)];
        uintptr_t identity = identity_of(code);
        if (entry->level.code != code || entry->identity != identity || !identity) {
            uint32_t file = look_up(&files, AT(char *, code, python.filename));
            FileRole role = file & ((1 << ROLE_BITS) - 1);
            /* Beyond the traced code lie only the magic and the kernel's event loop. */
            if ((role == SHELL_FILE || role == OWN_FILE) && is_named(code, "run_code")) break;
            if (role == MODULE_FILE && python.keep_modules && is_named(code, "_wrapped_call_impl")) {
                if (untagged(frame, python.locals)) levels[depth++] = module_level(untagged(frame, python.locals));
                continue;
            }
            bool skipped = role == OWN_FILE || (role != USER_FILE && !python.keep_libraries);
            Level level = {.code = code};
            if (!skipped) level = code_level(code, file >> ROLE_BITS, role == USER_FILE ? USER_FRAME : LIBRARY_FRAME);
            *entry = (Known){level, skipped || python.version != ABSENT ? identity : 0, skipped};
        }
        if (entry->skipped) continue;
        levels[depth] = entry->level;
        levels[depth++].key.offset = offset_in_code(frame, code);
    }

    uint32_t node = 0;
    for (size_t at = 0; at < depth; at++) {
        Level *level = &levels[depth - 1 - at];
        level->key.parent = node;
        if (!last[at].node || memcmp(&last[at].key, &level->key, sizeof level->key)) {
            last[at].key = level->key;
            last[at].node = node_of(level);
        }
        node = last[at].node;
    }
    return node;
}

void stacks_reset(void) {
    Table *tables[] = {&files, &functions, &line_tables, &nodes, &modules};
    for (size_t index = 0; index < COUNT(tables); index++) table_clear(tables[index]);
    memset(known, 0, sizeof known);
    memset(last, 0, sizeof last);
}

/* NULL stops the reading of frames. The strings must live until then. */
EXPORT void gp_read_frames(const void *interpreter) {
    pthread_mutex_lock(&host_lock);
    python = interpreter ? *(const Interpreter *)interpreter : (Interpreter){0};
    pthread_mutex_unlock(&host_lock);
}
