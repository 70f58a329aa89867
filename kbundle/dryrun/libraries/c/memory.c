/* Device memory is the host's, mapped and left untouched. It costs nothing until Python computes a
 * value there, so no allocation is too large. */
#include "dry.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_SUPPORTED = 801, MOST_DEVICES = 256 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *allocations;
static size_t used[MOST_DEVICES];

/* All the memory that a kernel can reach lies between these. */
uintptr_t dry_lowest = UINTPTR_MAX, dry_highest;

static void acquire(void) { pthread_mutex_lock(&lock); }

static void release(void) { pthread_mutex_unlock(&lock); }

__attribute__((constructor)) static void survive_forks(void) {
    pthread_atfork(acquire, release, release);
}

/* Ranges that overlap are equal. */
static int compare(const void *left, const void *right) {
    const Allocation *a = left, *b = right;
    return a->start + a->size <= b->start ? -1 : b->start + b->size <= a->start;
}

static size_t cost(const Allocation *allocation) {
    return allocation->place == DEVICE && allocation->backing == OWN ? allocation->size : 0;
}

void dry_count(int device, ptrdiff_t bytes) { acquire(), used[device] += bytes, release(); }

static int add(Allocation allocation) {
    Allocation *kept = malloc(sizeof *kept);
    *kept = allocation;
    kept->id = (uintptr_t)dry_handle();
    uintptr_t start = (uintptr_t)allocation.start, end = start + allocation.size;
    acquire();
    if (start < dry_lowest) dry_lowest = start;
    if (end > dry_highest) dry_highest = end;
    bool added = *(Allocation **)tsearch(kept, &allocations, compare) == kept;
    used[allocation.device] += cost(&allocation);
    release();
    if (!added) free(kept);
    return added ? 0 : INVALID_VALUE;
}

static Allocation find(const void *address, bool removing) {
    Allocation key = {(char *)address, 1}, result = {0};
    acquire();
    Allocation **node = tfind(&key, &allocations, compare), *found = node ? *node : NULL;
    if (found) result = *found;
    if (found && removing) {
        used[found->device] -= cost(found);
        tdelete(&key, &allocations, compare);
        free(found);
    }
    release();
    return result;
}

Allocation dry_find(const void *address) { return find(address, false); }

/* Whether CUDA allocated the memory at this address. */
bool dry_is_allocated(const void *address) {
    Allocation found = dry_find(address);
    return found.start && !found.registered;
}

bool dry_is_shared(const void *address) { return dry_find(address).is_shared; }

int dry_share(const void *address) {
    Allocation key = {(char *)address, 1}, before = {0};
    acquire();
    Allocation **node = tfind(&key, &allocations, compare);
    if (node && (*node)->place >= DEVICE) before = **node, (*node)->is_shared = true;
    release();
    if (!before.start) return INVALID_VALUE;
    if (before.is_shared || !dry_hooks.share) return 0;
    return dry_hooks.share(before.start, before.size) ? NOT_SUPPORTED : 0;
}

/* How many bytes of pinned memory there are from this address to the end of its allocation. */
size_t dry_pinned_from(const char *address) {
    Allocation found = dry_find(address);
    return found.place == PINNED ? found.start + found.size - address : 0;
}

/* Never less than a tenth, since a program that sizes a cache by it must get one. */
size_t dry_available(int device, size_t total) {
    return used[device] < total - total / 10 ? total - used[device] : total / 10;
}

/* In a kernel's struct of arguments, a small int may lie beside padding that holds the high half of
 * an old pointer. Together they read as an address near a multiple of 4 GiB, and a tensor there
 * would count as written by that kernel. A large allocation holds few real values, if any. */
static bool is_easily_mistaken(const char *mapped, size_t size) {
    uintptr_t start = (uintptr_t)mapped, margin = 16 << 20;
    return size < 256 << 20 && (start - margin) >> 32 != (start + size + margin) >> 32;
}

static int allocate(void **address, Allocation wanted, size_t alignment) {
    if (!dry_hooks.write) return dry_refuse("allocate device memory without torch", NOT_SUPPORTED);
    if (!wanted.size) GIVE(address, NULL);
    size_t page = getpagesize(), spare = alignment - page;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *mapped;
    do /* A rejected range stays mapped, so that it is not offered again. */
        mapped = mmap(NULL, wanted.size + spare, PROT_READ | PROT_WRITE, flags, -1, 0);
    while (mapped != MAP_FAILED && is_easily_mistaken(mapped, wanted.size + spare));
    if (mapped == MAP_FAILED) return OUT_OF_MEMORY;
    size_t head = -(uintptr_t)mapped % alignment;
    *address = wanted.start = mapped + head;
    if (head) munmap(mapped, head);
    if (head < spare) munmap(wanted.start + wanted.size + -wanted.size % page, spare - head);
    madvise(wanted.start, wanted.size, MADV_NOHUGEPAGE); /* Or one real number would cost 2 MB. */
    return add(wanted);
}

int dry_allocate(void **address, size_t size, Place place, int device) {
    return allocate(address, (Allocation){NULL, size, place, device}, getpagesize());
}

int dry_reserve(void **address, size_t size, size_t alignment, Backing backing, int device) {
    Allocation wanted = {NULL, size, DEVICE, device, .backing = backing};
    return allocate(address, wanted, alignment);
}

int dry_free(void *address) {
    if (!address) return 0;
    if (dry_find(address).start != address) return INVALID_VALUE;
    return munmap(address, find(address, true).size) ? INVALID_VALUE : 0;
}

int dry_pin(void *address, size_t size, int device) {
    return add((Allocation){address, size, PINNED, device, .registered = true});
}

int dry_unpin(void *address) { return find(address, true).start ? 0 : INVALID_VALUE; }

/* Zeroes memory. A device's whole pages are given back instead of being written. */
void dry_zero(char *address, size_t size) {
    size_t page = getpagesize(), head = -(uintptr_t)address % page;
    size_t whole =
        size > head && dry_find(address).place == DEVICE ? (size - head) / page * page : 0;
    if (!whole) head = size;
    else madvise(address + head, whole, MADV_DONTNEED);
    memset(address, 0, head);
    memset(address + head + whole, 0, size - head - whole);
}
