/* What a test can do that no CUDA program can. native.py declares the same functions. */
#pragma once

#include "double.h"

typedef enum { LAUNCHES, WAITS, VIOLATIONS, CUBINS, VARIABLES } Log;

#pragma GCC visibility push(default)
/* `gpus` has a line for each: capability, SMs, opt-in shared memory, L2 size, memory, name. */
void double_reset(const char *gpus, int version);
void double_set_quiet(bool on);
void double_set_player(Player player);
void double_set_timing(double tick, double host_delay, double fill);
void double_violate(const char *text);
bool double_fail_next(const char *name, CUresult error);
bool double_holds(CUdeviceptr address, size_t size);
size_t double_allocated(void);
/* These two return NULL past the end. */
const void *double_item(Log log, size_t index);
const char *double_calls(size_t index, size_t *calls);
#pragma GCC visibility pop
