/* The lock, the handles and the memory behind them.
 *
 * A handle is a serial number, never a pointer, so a stale one can neither crash nor name a newer
 * object. Objects are freed only by a reset, so a pointer to a destroyed one stays readable. */
#include "double.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>

enum { HANDLE_STEP = 16 };

Driver driver;
unsigned epoch;
atomic_bool quiet;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
/* Above 32 bits, to catch a handle that is squeezed through an int. */
static uintptr_t first_handle = 0x100000000;

void lock(void) { pthread_mutex_lock(&mutex); }

void unlock(void) { pthread_mutex_unlock(&mutex); }

void unlock_scope(int *scope) { unlock(); }

static void enter_forked_child(void) {
    driver.forked |= driver.initialised;
    driver.initialised = false;
    unlock();
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(lock, unlock, enter_forked_child);
}

typedef struct Block {
    struct Block *next;
    max_align_t data[];
} Block;

static Block *blocks;

void *keep(size_t size) {
    Block *block = calloc(1, sizeof *block + size);
    if (!block) abort();
    block->next = blocks;
    blocks = block;
    return block->data;
}

void *keep_copy(const void *source, size_t size) { return memcpy(keep(size), source, size); }

void insert(List *list, size_t index, void *item) {
    if (list->count == list->capacity) {
        list->capacity = 2 * list->capacity + 8;
        void **items = keep(list->capacity * sizeof item);
        if (list->count) memcpy(items, list->items, list->count * sizeof item);
        list->items = items;
    }
    memmove(list->items + index + 1, list->items + index, (list->count++ - index) * sizeof item);
    list->items[index] = item;
}

void append(List *list, void *item) { insert(list, list->count, item); }

void drop(List *list, const void *item) {
    size_t index = 0;
    while (list->items[index] != item)
        index++;
    memmove(list->items + index, list->items + index + 1, (--list->count - index) * sizeof item);
}

void *create(Kind kind, size_t size, Object *parent, Context *context) {
    Object *object = keep(size);
    uintptr_t handle = first_handle + driver.objects.count * HANDLE_STEP;
    *object =
        (Object){.handle = (void *)handle, .kind = kind, .parent = parent, .context = context};
    append(&driver.objects, object);
    return object;
}

bool alive(const Object *object) {
    return object && !object->destroyed && (!object->parent || alive(object->parent));
}

void *find(const void *handle, Kind kind) {
    size_t index = ((uintptr_t)handle - first_handle) / HANDLE_STEP;
    Object *object = index < driver.objects.count ? driver.objects.items[index] : NULL;
    return alive(object) && object->handle == handle && object->kind == kind ? object : NULL;
}

Thread *this_thread(void) {
    static _Thread_local Thread thread;
    static uint64_t threads;
    if (thread.epoch != epoch) thread = (Thread){.id = ++threads, .epoch = epoch};
    return &thread;
}

void violate(const char *format, ...) {
    char *text;
    va_list arguments;
    va_start(arguments, format);
    if (vasprintf(&text, format, arguments) < 0) abort();
    va_end(arguments);
    append(&driver.violations, keep_copy(text, strlen(text) + 1));
    /* A child process may end with nobody having read its list. */
    fprintf(stderr, "CUDA double: violation: %s\n", text);
    free(text);
}

void forget_state(void) {
    /* A player on another thread may still be reading its launch: leave those blocks for later. */
    while (blocks && !driver.playing) {
        Block *block = blocks;
        blocks = block->next;
        free(block);
    }
    first_handle += driver.objects.count * HANDLE_STEP;
    driver = (Driver){.playing = driver.playing};
    epoch++;
}
