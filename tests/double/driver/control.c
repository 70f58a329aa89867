/* Sets the double up, from the environment or from a test, and shows the test its state. */
#include "control.h"

#include <stdio.h>

static void read_gpus(const char *text) {
    for (int used; driver.gpu_count < MAX_DEVICES; driver.gpu_count++, text += used) {
        Gpu *gpu = &driver.gpus[driver.gpu_count];
        if (sscanf(text, "%d %d %d %d %zu %127[^\n]%n", &gpu->capability, &gpu->sm_count,
                   &gpu->shared_optin, &gpu->l2_size, &gpu->memory, gpu->name, &used) != 6)
            return;
    }
}

void double_reset(const char *gpus, int version) {
    LOCK();
    release_allocations(NULL, NULL);
    forget_state();
    forget_calls();
    quiet = false;
    driver.version = version;
    read_gpus(gpus);
}

__attribute__((constructor)) static void read_environment(void) {
    const char *gpus = getenv("CUDA_DOUBLE_GPUS");
    const char *version = getenv("CUDA_DOUBLE_VERSION");
    const char *quietly = getenv("CUDA_DOUBLE_QUIET");
    double_reset(gpus ? gpus : "", version ? atoi(version) : CUDA_VERSION);
    quiet = quietly && atoi(quietly);
}

void double_set_quiet(bool on) { quiet = on; }

void double_set_player(Player player) {
    LOCK();
    driver.player = player;
}

void double_set_timing(double tick, double host_delay, double fill) {
    LOCK();
    driver.timing = (Timing){tick, host_delay, fill};
}

void double_violate(const char *text) {
    LOCK();
    violate("%s", text);
}

bool double_holds(CUdeviceptr address, size_t size) {
    LOCK();
    return find_allocation(address, size) != NULL;
}

size_t double_allocated(void) {
    LOCK();
    size_t total = 0;
    for (CUdevice device = 0; device < driver.gpu_count; device++)
        if (driver.contexts[device]) total += driver.contexts[device]->allocated;
    return total;
}

static const void *item_at(const List *list, size_t index) {
    return index < list->count ? list->items[index] : NULL;
}

const void *double_item(Log log, size_t index) {
    LOCK();
    switch (log) {
    case LAUNCHES: return item_at(&driver.launches, index);
    case WAITS: return item_at(&driver.waits, index);
    case VIOLATIONS: return item_at(&driver.violations, index);
    case CUBINS:
        EACH (Library, library, driver.libraries)
            if (alive(&library->object) && index-- == 0) return &library->cubin;
        break;
    case VARIABLES:
        EACH (Allocation, allocation, driver.allocations)
            if (allocation->origin == VARIABLE && index-- == 0) return &allocation->variable;
        break;
    }
    return NULL;
}
