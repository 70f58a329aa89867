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

static int add(Allocation allocation) {
    Allocation *kept = malloc(sizeof *kept);
    *kept = allocation;
    kept->id = (uintptr_t)dry_handle();
    uintptr_t start = (uintptr_t)allocation.start, end = start + allocation.size;
    acquire();
    if (start < dry_lowest) dry_lowest = start;
    if (end > dry_highest) dry_highest = end;
    bool added = *(Allocation **)tsearch(kept, &allocations, compare) == kept;
    if (allocation.place == DEVICE) used[allocation.device] += allocation.size;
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
        if (found->place == DEVICE) used[found->device] -= found->size;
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

/* How many bytes of pinned memory there are from this address to the end of its allocation. */
size_t dry_pinned_from(const char *address) {
    Allocation found = dry_find(address);
    return found.place == PINNED ? found.start + found.size - address : 0;
}

/* Never less than a tenth, since a program that sizes a cache by it must get one. */
size_t dry_available(int device, size_t total) {
    return used[device] < total - total / 10 ? total - used[device] : total / 10;
}

int dry_allocate(void **address, size_t size, Place place, int device) {
    if (!dry_hooks.write) return dry_refuse("allocate device memory without torch", NOT_SUPPORTED);
    if (!size) GIVE(address, NULL);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *start = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (start == MAP_FAILED) return OUT_OF_MEMORY;
    madvise(start, size, MADV_NOHUGEPAGE); /* Or one real number would cost 2 MB. */
    *address = start;
    return add((Allocation){start, size, place, device});
}

int dry_free(void *address) {
    if (!address) return 0;
    if (dry_find(address).start != address) return INVALID_VALUE;
    return munmap(address, find(address, true).size) ? INVALID_VALUE : 0;
}

int dry_pin(void *address, size_t size) {
    return add((Allocation){address, size, PINNED, .registered = true});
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
