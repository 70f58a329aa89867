// Runs a grid on one host thread: blocks in sequence, and a block's threads as fibers.
//
// Each warp runs as far as it can before the next one starts, which is the schedule most likely
// to expose a missing barrier.
#include <dlfcn.h>
#include <setjmp.h>
#include <ucontext.h>

#include "entry.h"

constexpr unsigned WARP_SIZE = 32;
constexpr unsigned MAX_THREADS = 1024;
constexpr unsigned MAX_SHARED = 227 * 1024;
constexpr unsigned STACK_BYTES = 64 * 1024;
constexpr unsigned char POISON = 0xff;  // NaN in every floating-point type

dim3 threadIdx, blockIdx, blockDim, gridDim;
alignas(16) thread_local float dynamic_shared[MAX_SHARED / sizeof(float)];

// GCC calls the initialiser of a thread_local declared extern in a template, even if it has none.
extern "C" void _ZTH14dynamic_shared() {}

namespace {

enum class State { finished, at_barrier, at_shuffle };

struct Fiber {
    jmp_buf context;
    bool created;
    State state;
    unsigned mask;
    int distance;
    float offered, received;
    alignas(16) char stack[STACK_BYTES];
};

Fiber fibers[MAX_THREADS];
Fiber* current;
jmp_buf scheduler;
const shim::Entry* entry;
const void* const* arguments;

// swapcontext makes a system call at each switch, so ucontext only gives a fiber its stack.
void suspend(State state) {
    current->state = state;
    if (!_setjmp(current->context)) _longjmp(scheduler, 1);
}

void fiber_main() {
    for (;;) {
        entry->call(entry->kernel, arguments);
        suspend(State::finished);
    }
}

void resume(unsigned thread) {
    current = &fibers[thread];
    threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y,
                 thread / blockDim.x / blockDim.y};
    if (_setjmp(scheduler)) return;
    if (current->created) _longjmp(current->context, 1);

    ucontext_t start;
    getcontext(&start);
    start.uc_stack.ss_sp = current->stack;
    start.uc_stack.ss_size = STACK_BYTES;
    start.uc_link = nullptr;
    makecontext(&start, fiber_main, 0);
    current->created = true;
    setcontext(&start);
}

// Runs the lanes from `first` to `end` until each has finished or reached a barrier.
const char* run_warp(unsigned first, unsigned end, bool starting) {
    for (unsigned thread = first; thread < end; ++thread) {
        if (starting || fibers[thread].state == State::at_barrier) resume(thread);
    }
    for (;;) {
        unsigned shuffling = 0;
        for (unsigned thread = first; thread < end; ++thread) {
            if (fibers[thread].state == State::at_shuffle) shuffling |= 1u << (thread - first);
        }
        if (!shuffling) return nullptr;

        for (unsigned thread = first; thread < end; ++thread) {
            Fiber& fiber = fibers[thread];
            if (fiber.state != State::at_shuffle) continue;
            if (fiber.mask & ~shuffling) return "a lane named in a shuffle's mask never reached it";
            const unsigned partner = ((thread - first) ^ fiber.distance) % WARP_SIZE;
            fiber.received = fiber.mask >> partner & 1 ? fibers[first + partner].offered : NAN;
        }
        for (unsigned thread = first; thread < end; ++thread) {
            if (shuffling >> (thread - first) & 1) resume(thread);
        }
    }
}

const char* run_block(unsigned threads) {
    for (bool starting = true;; starting = false) {
        for (unsigned first = 0; first < threads; first += WARP_SIZE) {
            if (const char* error = run_warp(first, min(first + WARP_SIZE, threads), starting)) {
                // Fibers stopped in the middle of this kernel must not resume in the next launch.
                for (Fiber& fiber : fibers) fiber.created = false;
                return error;
            }
        }
        bool waiting = false;
        for (unsigned thread = 0; thread < threads; ++thread) {
            waiting |= fibers[thread].state == State::at_barrier;
        }
        if (!waiting) return nullptr;
    }
}

}  // namespace

void __syncthreads() { suspend(State::at_barrier); }

float __shfl_xor_sync(unsigned mask, float value, int distance) {
    current->mask = mask;
    current->offered = value;
    current->distance = distance;
    suspend(State::at_shuffle);
    return current->received;
}

extern "C" const char* shim_symbol(const shim::Entry* of) {
    Dl_info info;
    return dladdr(reinterpret_cast<void*>(of->kernel), &info) ? info.dli_sname : nullptr;
}

// Returns null, or what went wrong.
extern "C" const char* shim_launch(const shim::Entry* kernel, const dim3* grid, const dim3* block,
                                   unsigned shared, const void* const* values) {
    const unsigned threads = block->x * block->y * block->z;
    if (threads == 0 || threads > MAX_THREADS) return "a block has 1 to 1024 threads";
    if (shared > MAX_SHARED) return "no device has that much shared memory";
    entry = kernel;
    arguments = values;
    gridDim = *grid;
    blockDim = *block;

    memset(dynamic_shared, POISON, MAX_SHARED);
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z) {
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
                memset(dynamic_shared, POISON, shared);
                if (const char* error = run_block(threads)) return error;
            }
        }
    }
    const auto* bytes = reinterpret_cast<const unsigned char*>(dynamic_shared);
    for (unsigned i = shared; i < MAX_SHARED; ++i) {
        if (bytes[i] != POISON) return "it wrote past its dynamic shared memory";
    }
    return nullptr;
}
