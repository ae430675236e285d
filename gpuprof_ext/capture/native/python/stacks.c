/* The Python stack under a CUDA call, read from the calling thread's own frames.

   A thread's frames cannot change while that thread is inside a C call, with or without the GIL; Python's
   faulthandler reads them the same way. So code that launches nothing pays nothing, and no hook competes
   with a debugger or coverage, or makes torch.compile compile again. */
#include "frames.h"

#define MOST_SCOPES 64
#define MOST_CALLS_FOR_A_NAME 200
#define NAMED (NONE - 1)

/* A file's role is one of these too: that of its telling function, if it has one. */
enum { OWN_CODE = FRAME_ROLE_COUNT, SHELL_CODE };
#define ROLE_BITS 4

/* What tells one node of the tree of stacks from another. */
typedef struct { uint32_t parent, file, function, lines, first_line; int offset; } NodeKey;
typedef struct { const char *code; NodeKey key; uint32_t role; uint64_t invocation; } Level;
typedef struct { const char *address, *type; } ModuleKey;

Interpreter python;
static Table files, functions, line_tables, nodes;
/* A module's value is NAMED, or how often Python was asked to name it. */
static Table modules;

/* What is known of code objects, by address. `identity` tells one from its successor at that address. */
typedef struct { _Alignas(64) Level level; uintptr_t identity; bool described; } Known;
static Known known[1024];
/* The stack that is being read, innermost first. */
static Level levels[MAX_DEPTH];
/* In front of `nodes`. A model's step empties the processor's caches, and this takes one load where that takes three. */
static struct { _Alignas(32) NodeKey key; uint32_t node; } likely[4096];
static uint32_t resets;

/* A call of a module or an optimizer. The frames outside it cannot change while it lasts, so they are read once.
   `node` ends with it, and is 0 where it must be read again: an optimizer's frame has a line, which moves on. */
typedef struct { uint64_t invocation; uint32_t node, depth, root, modules; } Scope;
/* Those of this thread's last call, outermost first. */
static _Thread_local struct { uint32_t count, resets; Scope scopes[MOST_SCOPES]; } before;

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

static const struct { const char *path, *function; uint32_t role; } TELLING[] = {
    /* Beyond the traced code lie only the magic and the kernel's event loop. */
    {"/IPython/core/interactiveshell.py", "run_code", SHELL_CODE},
    {"/torch/nn/modules/module.py", "_wrapped_call_impl", MODULE_FRAME},
    {"/torch/optim/optimizer.py", "wrapper", OPTIMIZER_FRAME},
    {"/torch/autograd/graph.py", "_engine_run_backward", ENGINE_FRAME},
    {"/torch/autograd/function.py", "apply", APPLY_FRAME},
};

static uint32_t role_of_file(const char *path) {
    if (mentions(path, python.own_paths)) return OWN_CODE;
    for (size_t index = 0; index < COUNT(TELLING); index++) {
        if (strstr(path, TELLING[index].path)) return TELLING[index].role;
    }
    /* Inductor names its files by a hash. */
    const char *name = strrchr(path, '/');
    if (name && name[1] == 'c' && strspn(name + 1, "abcdefghijklmnopqrstuvwxyz0123456789") == 52) return COMPILED_FRAME;
    return mentions(path, python.library_paths) ? LIBRARY_FRAME : USER_FRAME;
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
        entry->value = store_text(STRINGS, utf8, size) << ROLE_BITS | role_of_file(utf8);
    }
    return entry ? entry->value : OWN_CODE;
}

static bool is_named(const char *code, const char *name) {
    Text text = text_of(AT(char *, code, python.name));
    return text.count == strlen(name) && !memcmp(text.data, name, text.count);
}

static uint32_t role_of_code(const char *code, uint32_t file_role) {
    if (file_role == OWN_CODE && is_named(code, "run_code")) return SHELL_CODE;
    for (size_t index = 0; index < COUNT(TELLING); index++) {
        if (file_role == TELLING[index].role) return is_named(code, TELLING[index].function) ? file_role : LIBRARY_FRAME;
    }
    return file_role;
}

/* From 3.12 on, each code object has a serial number. Before that, the address of its file's name is good
   enough to know a library's code by, but not to describe code. */
static Known *recognise(const char *code) {
    Known *entry = &known[((uintptr_t)code * GOLDEN_RATIO >> 40) % COUNT(known)];
    bool numbered = python.version != ABSENT;
    uintptr_t identity = numbered ? AT(uint32_t, code, python.version) : AT(uintptr_t, code, python.filename);
    if (entry->level.code != code || entry->identity != identity || !identity) {
        uint32_t file = look_up(&files, AT(char *, code, python.filename));
        Level level = {code, {.file = file >> ROLE_BITS}, role_of_code(code, file & ((1 << ROLE_BITS) - 1)), 0};
        bool lasting = numbered || (level.role != USER_FRAME && level.role != COMPILED_FRAME);
        *entry = (Known){level, lasting ? identity : 0, false};
    }
    return entry;
}

static Level level_at(Known *entry, int offset) {
    const char *code = entry->level.code;
    NodeKey *key = &entry->level.key;
    if (!entry->described) {
        const char *lines = AT(char *, code, python.line_table);
        key->function = look_up(&functions, AT(char *, code, python.name)) >> ROLE_BITS;
        key->lines = table_serial(&line_tables, lines + BYTES_DATA, AT(size_t, lines, OBJECT_SIZE));
        key->first_line = AT(uint32_t, code, python.first_line);
        entry->described = python.version != ABSENT;
    }
    key->offset = offset;
    return entry->level;
}

static Entry *module_entry(const char *module, const char *type) {
    return table_find(&modules, &(ModuleKey){module, type}, sizeof(ModuleKey));
}

static uint32_t serial_of(const Entry *module) { return module ? (uint32_t)(module - (Entry *)modules.entries.bytes) : NONE; }

/* A module has no line: its instance's number goes there. `code` is its type. */
static Level module_level(const char *module) {
    const char *type = AT(char *, module, OBJECT_TYPE);
    return (Level){type, {.file = NONE, .lines = serial_of(module_entry(module, type))}, MODULE_FRAME, 0};
}

static FrameRecord record_of(const Level *level) {
    NodeKey key = level->key;
    if (level->role == MODULE_FRAME) {
        const char *type = AT(char *, level->code, TYPE_NAME);
        return (FrameRecord){key.parent, NONE, store_text(STRINGS, type, strlen(type)), key.lines, MODULE_FRAME};
    }
    int line = python.line_at(level->code, key.offset);
    return (FrameRecord){key.parent, key.file, key.function, line < 0 ? key.first_line : (uint32_t)line, level->role};
}

static uint32_t child_of(uint32_t parent, Level *level) {
    NodeKey *key = &level->key;
    key->parent = parent;
    uint64_t mixed = ((uint64_t)parent << 40) + ((uint64_t)key->lines << 20) + (uint32_t)key->offset;
    __typeof__(*likely) *guess = &likely[(mixed * GOLDEN_RATIO >> 40) % COUNT(likely)];
    if (guess->node && !memcmp(&guess->key, key, sizeof *key)) return guess->node;
    Entry *entry = table_find(&nodes, key, sizeof *key);
    if (entry && entry->value == NONE) {
        FrameRecord record = record_of(level);
        entry->value = store_append(FRAMES, &record, sizeof record);
    }
    guess->key = *key;
    return guess->node = entry ? entry->value + 1 : 0;
}

/* Each call makes a new dictionary of keywords, and up to 3.13 each dictionary has a number of its own. */
static uint64_t invocation_of(const char *frame, int keywords) {
    const char *dict = untagged(frame, python.locals + (uint64_t)keywords * sizeof dict);
    return dict && AT(void *, dict, OBJECT_TYPE) == python.dict_type ? AT(uint64_t, dict, DICT_TAG) : 0;
}

/* How many of the last call's scopes lead up to this one, if it was among them. */
static uint32_t place_before(uint64_t invocation) {
    uint32_t count = before.count;
    while (count && before.scopes[count - 1].invocation != invocation) count--;
    return count;
}

static bool wants_name(uint32_t module) {
    uint32_t *asked = module == NONE ? NULL : &((Entry *)modules.entries.bytes)[module].value;
    return asked && *asked != NAMED && *asked + 1 < MOST_CALLS_FOR_A_NAME && (++*asked, true);
}

/* Fills `levels`, up to a scope that is already known. Returns their number; `*outer` is that of the known scopes. */
static uint32_t read_levels(const char *frame, bool keep_libraries, uint32_t *outer) {
    bool as_usual = keep_libraries == python.keep_libraries && before.resets == resets;
    uint32_t depth = 0;
    for (; frame && depth < MAX_DEPTH; frame = AT(char *, frame, python.previous)) {
        Position position = position_in(&python, frame);
        if (!position.code || AT(void *, position.code, OBJECT_TYPE) != python.code_type) continue;
        Known *entry = recognise(position.code);
        uint32_t role = entry->level.role;
        if (role == SHELL_CODE) break;
        if (role == OWN_CODE || (role == LIBRARY_FRAME && !keep_libraries)) continue;
        bool is_module = role == MODULE_FRAME;
        if (is_module && !untagged(frame, python.locals)) continue;
        uint64_t invocation = is_module || role == OPTIMIZER_FRAME ? invocation_of(frame, is_module ? 2 : 1) : 0;
        uint32_t place = invocation && as_usual ? place_before(invocation) : 0;
        if (place && before.scopes[place - 1].node && before.scopes[place - 1].depth + depth < MAX_DEPTH) {
            *outer = place;
            break;
        }
        levels[depth] = is_module ? module_level(untagged(frame, python.locals)) : level_at(entry, position.offset);
        levels[depth++].invocation = invocation;
    }
    return depth;
}

Stack python_stack(Reading reading) {
    Stack stack = {.continued = NONE, .thread_state = python.thread_state ? python.thread_state() : NULL};
    const char *frame = stack.thread_state ? AT(char *, stack.thread_state, python.top) : NULL;
    if (frame && python.top_indirection != ABSENT) frame = AT(char *, frame, python.top_indirection);
    if (!frame) return stack;
    bool keep_libraries = python.keep_libraries || reading == OF_A_WAIT;
    uint32_t scopes = 0, depth = read_levels(frame, keep_libraries, &scopes);
    bool reusable = keep_libraries == python.keep_libraries && depth < MAX_DEPTH;

    Scope now = scopes ? before.scopes[scopes - 1] : (Scope){.root = NONE};
    for (Level *level = levels + depth; level-- > levels; now.depth++) {
        now.node = child_of(now.node, level);
        if (level->role == MODULE_FRAME && !now.modules++) now.root = level->key.lines;
        bool is_scope = level->role == MODULE_FRAME || level->role == OPTIMIZER_FRAME;
        if (!is_scope || reading == OF_A_RANGE || scopes == MOST_SCOPES) continue;
        Scope *scope = &before.scopes[scopes];
        if (stack.continued == NONE && scope->invocation != level->invocation) stack.continued = scopes;
        *scope = now;
        scope->invocation = level->invocation;
        if (!reusable || level->role != MODULE_FRAME) scope->node = 0;
        scopes++;
    }
    if (reading != OF_A_RANGE) before.count = scopes, before.resets = resets;
    stack.wants_names = now.modules > 1 && wants_name(now.root);
    stack.node = now.node;
    return stack;
}

uint32_t stack_of(const Position *positions, size_t count) {
    size_t depth = 0;
    for (const Position *position = positions; position < positions + count; position++) {
        Known *entry = recognise(position->code);
        if (entry->level.role == SHELL_CODE) break;
        if (entry->level.role == USER_FRAME || entry->level.role == LIBRARY_FRAME)
            levels[depth++] = level_at(entry, position->offset);
    }
    uint32_t node = 0;
    while (depth) node = child_of(node, &levels[--depth]);
    return node;
}

void stacks_reset(void) {
    Table *tables[] = {&files, &functions, &line_tables, &nodes, &modules};
    for (size_t index = 0; index < COUNT(tables); index++) table_clear(tables[index]);
    memset(known, 0, sizeof known);
    memset(likely, 0, sizeof likely);
    resets++;
}

/* NULL stops the reading of frames. The strings must live until then. */
void gp_read_frames(const void *interpreter) {
    pthread_mutex_lock(&host_lock);
    python = interpreter ? *(const Interpreter *)interpreter : (Interpreter){0};
    pthread_mutex_unlock(&host_lock);
}

/* Returns the number by which frames know a module that Python has named. Once it is dead, another that
   takes its address gets a new number. */
EXPORT uint32_t gp_name_module(const char *module, const char *type, int is_dead) {
    pthread_mutex_lock(&host_lock);
    Entry *entry = python.thread_state ? module_entry(module, type) : NULL;
    if (entry) entry->value = NAMED;
    if (entry && is_dead) memset(modules.keys.bytes + entry->offset, 0, entry->size);
    uint32_t serial = serial_of(entry);
    pthread_mutex_unlock(&host_lock);
    return serial;
}
