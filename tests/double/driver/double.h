/* The state that the entry points share. One lock guards all of it.
 *
 * Work runs when it is submitted, but counts as in flight until the program has waited for it.
 * Time is simulated, in microseconds. The host has a clock and so has each context, and no work
 * starts before the host has submitted it. */
#pragma once

#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "cubin.h"

#pragma GCC visibility push(default)
#include <cuda.h>
/* CUDA 13 bindings ask for these, and CUDA 12 headers lack them. */
CUresult cuCtxGetDevice_v2(CUdevice *device, CUcontext handle);
CUresult cuCtxSynchronize_v2(CUcontext handle);
/* As of CUDA 11.3. CUDA 13 headers lack it. */
CUresult cuStreamGetCaptureInfo_v2(CUstream handle, CUstreamCaptureStatus *status, cuuint64_t *id,
                                   CUgraph *graph, const CUgraphNode **dependencies, size_t *count);
#pragma GCC visibility pop

#define COUNT(array) (sizeof(array) / sizeof *(array))

#define REQUIRE(condition, error)       \
    do {                                \
        if (!(condition)) return error; \
    } while (0)

#define TRY(call)                                  \
    do {                                           \
        CUresult result = (call);                  \
        if (result != CUDA_SUCCESS) return result; \
    } while (0)

/* Holds the lock to the end of the scope. */
#define LOCK() __attribute__((cleanup(unlock_scope), unused)) int scope = (lock(), 0)

/* Opens an entry point: takes the lock, counts the call, and returns a planted failure. */
#define ENTER_UNINITIALISED() \
    LOCK();                   \
    TRY(count_call(__func__))

#define ENTER()            \
    ENTER_UNINITIALISED(); \
    REQUIRE(driver.initialised, CUDA_ERROR_NOT_INITIALIZED)

/* Declares `context`: the thread's current one, which must be usable. */
#define ENTER_CONTEXT()                   \
    ENTER();                              \
    Context *context = current_context(); \
    TRY(check_context(context))

/* Declares `stream`, whose context must be usable. */
#define ENTER_STREAM(handle) \
    ENTER();                 \
    Stream *stream;          \
    TRY(find_stream(handle, &stream))

/* Loops over a List, which must not change meanwhile. */
#define EACH(Type, item, list)                                                         \
    for (Type * item, **item##_slot = (Type **)(list).items;                           \
         item##_slot != (Type **)(list).items + (list).count && (item = *item##_slot); \
         item##_slot++)

enum { MAX_DEVICES = 16, MAX_CONTEXT_DEPTH = 64, WARP = 32 };
enum { MAX_THREADS = 1024, REGISTER_FILE = 65536, DEFAULT_SHARED = 48 * 1024 };
static const Dim MAX_GRID = {INT32_MAX, 65535, 65535}, MAX_BLOCK = {1024, 1024, 64};

typedef struct {
    void **items;
    size_t count, capacity;
} List;

typedef struct {
    char name[128];
    int capability, sm_count, shared_optin, l2_size;
    size_t memory;
} Gpu;

typedef enum {
    CONTEXT,
    POOL,
    STREAM,
    EVENT,
    LIBRARY,
    MODULE,
    INSTANCE,
    KERNEL,
    FUNCTION,
    GRAPH,
    NODE,
    EXEC,
    USER_OBJECT
} Kind;

typedef struct Context Context;

/* The head of everything that has a handle. It dies with its parent, and with its context. */
typedef struct Object {
    void *handle;
    Kind kind;
    bool destroyed;
    struct Object *parent;
    Context *context;
} Object;

/* A library, or a module: a library that is tied to one context. */
typedef struct {
    Object object;
    Cubin cubin;
    List kernels;
    Object *instances[MAX_DEVICES]; /* Alive while the variables are on that device. */
    size_t in_flight;
} Library;

/* Function attributes; -1 where not set. */
typedef struct {
    int max_dynamic_shared, large_clusters;
} Settings;
static const Settings UNSET = {-1, -1};

typedef struct {
    Object object;
    Library *library;
    const KernelInfo *info;
    Settings settings[MAX_DEVICES];
    struct Function *functions[MAX_DEVICES];
} Kernel;

typedef struct Function {
    Object object;
    Kernel *kernel;
    Settings settings;
} Function;

/* A step of a stream. Waiting for it also waits for `previous` and `awaited`. */
typedef struct Work {
    struct Work *previous, *awaited, *next_unvisited;
    Library *library;
    double ends;
    bool finished, hung;
} Work;

typedef struct {
    Object object;
    List nodes, user_objects;
} Graph;

typedef struct {
    Graph *graph;
    struct Stream *origin;
    uint64_t thread;
    CUstreamCaptureMode mode;
    bool invalidated, ended;
} Capture;

typedef struct Stream {
    Object object;
    unsigned flags;
    Work *tail;
    Capture *capture;
} Stream;

struct Context {
    Object object;
    CUdevice device;
    const Gpu *gpu;
    Object *pool;
    Stream *legacy;
    List streams;
    int retains;
    size_t allocated, printf_buffer;
    double clock; /* When all its work so far ends. */
    bool faulted, hung;
};

/* Mirrored in native.py, as are Variable and Wait. */
typedef struct {
    const Cubin *cubin;
    const KernelInfo *info;
    void *library;
    const char *arguments; /* Each at its offset in the parameter table. */
    CUstream stream;
    Dim grid, block, cluster;
    unsigned shared;
    CUdevice device;
    bool cooperative, dependent, from_graph;
} Launch;

typedef struct {
    const char *symbol;
    void *library;
    CUdeviceptr address;
    size_t size;
    CUdevice device;
} Variable;

typedef struct {
    CUstream waiting, recorded;
} Wait;

/* What a stream runs, or a graph holds. */
typedef struct {
    enum { LAUNCH, COPY, FILL } kind;
    Function *function;
    Launch launch;
    char *destination;
    const char *source;
    size_t size;
    uint32_t pattern;
} Operation;

typedef enum { PLAIN, STREAM_ORDERED, CAPTURED, VARIABLE } Origin;

typedef struct {
    CUdeviceptr address;
    size_t size;
    Context *context;
    Origin origin;
    Variable variable;
} Allocation;

typedef struct {
    uint64_t id;
    unsigned epoch;
    int depth;
    Context *stack[MAX_CONTEXT_DEPTH];
    Stream *streams[MAX_DEVICES];
    CUstreamCaptureMode capture_mode;
} Thread;

/* Plays a kernel, and returns its duration in microseconds, FAULT or HANG. */
typedef double (*Player)(const Launch *launch);
enum { FAULT = -1, HANG = -2 };

typedef struct {
    double tick;       /* The step in which events read the clock, or 0. */
    double host_delay; /* What each launch costs the host. */
    double fill;       /* What each fill costs the GPU. */
} Timing;

typedef struct {
    bool initialised, forked;
    int version, gpu_count;
    Gpu gpus[MAX_DEVICES];
    Context *contexts[MAX_DEVICES];
    Player player;
    int playing;
    Timing timing;
    double host_clock;
    List objects, libraries, allocations, freed, captures;
    List launches, waits, violations;
} Driver;

extern Driver driver;
extern unsigned epoch; /* Counts resets. */
extern atomic_bool quiet;

static inline uint64_t volume(Dim dim) { return (uint64_t)dim.x * dim.y * dim.z; }

/* state.c */
void lock(void);
void unlock(void);
void unlock_scope(int *scope);
void *keep(size_t size); /* Zeroed memory that lasts until the next reset. */
void *keep_copy(const void *source, size_t size);
void insert(List *list, size_t index, void *item);
void append(List *list, void *item);
void drop(List *list, const void *item);
void *create(Kind kind, size_t size, Object *parent, Context *context);
bool alive(const Object *object);
void *find(const void *handle, Kind kind);
Thread *this_thread(void);
void violate(const char *format, ...) __attribute__((format(printf, 1, 2)));
void forget_state(void);

/* entry.c */
CUresult count_call(const char *function);
void forget_calls(void);

/* device.c */
CUresult check_device(CUdevice device);
int reserved_shared(const Gpu *gpu);
int threads_per_sm(const Gpu *gpu);
int blocks_per_sm(const Gpu *gpu);

/* context.c */
Context *current_context(void);
CUresult check_context(const Context *context);

/* library.c */
CUresult load_function(Kernel *kernel, Context *context, Function **function);

/* function.c */
CUresult find_function(CUfunction handle, Context *context, Function **function);
Settings settings_of(const Function *function);
unsigned register_limit(const KernelInfo *info);
unsigned resident_blocks(const Function *function, unsigned threads, size_t shared);

/* launch.c */
CUresult set_launch_attribute(Launch *launch, CUlaunchAttributeID id,
                              const CUlaunchAttributeValue *value);
CUresult check_launch(const Operation *operation);
CUresult bind_launch(Operation *operation, Function *function, void **parameters, void **extra);
CUresult run_launch(Stream *stream, const Operation *operation);

/* memory.c */
CUresult allocate(Context *context, size_t size, Origin origin, Allocation **allocation);
Allocation *find_allocation(CUdeviceptr address, size_t size);
bool was_freed(CUdeviceptr address);
void release_allocations(const Context *context, const void *library);

/* transfer.c */
void run_transfer(const Operation *operation);

/* stream.c */
Stream *create_stream(Context *context, unsigned flags);
CUresult find_stream(CUstream handle, Stream **stream);
bool implicitly_ordered(const Stream *a, const Stream *b);
Work *enqueue(Stream *stream, Work *awaited);
void occupy(Work *work, Context *context, double duration);
void wait_until(double time);
void finish(Work *work);
void finish_context(Context *context);
void block_if(bool hung);
CUresult run(Stream *stream, const Operation *operation);
CUresult submit(Stream *stream, const Operation *operation);

/* capture.c */
CUresult invalidate(Capture *capture, CUresult error);
void end_capture(Capture *capture);
CUresult check_implicit_capture(const Stream *stream);
CUresult check_unsafe_call(void);

/* graph.c */
Object *add_node(Graph *graph, const Operation *operation);

/* user_object.c */
List share_user_objects(const List *held);
void release_user_objects(const List *held);
