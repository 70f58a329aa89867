/* Checks a launch against its kernel and its device, copies its arguments, and plays it. */
#include "double.h"

enum { PORTABLE_CLUSTER = 8, LARGEST_CLUSTER = 16 };

static bool same(Dim a, Dim b) { return a.x == b.x && a.y == b.y && a.z == b.z; }

static bool within(Dim dim, Dim limit) {
    return dim.x <= limit.x && dim.y <= limit.y && dim.z <= limit.z && volume(dim) > 0;
}

static CUresult check_block(Dim block, const KernelInfo *info) {
    REQUIRE(within(block, MAX_BLOCK) && volume(block) <= MAX_THREADS, CUDA_ERROR_INVALID_VALUE);
    if (volume(info->max_block))
        REQUIRE(volume(block) <= volume(info->max_block), CUDA_ERROR_INVALID_VALUE);
    /* A block of one thread asks for the required size, which is how tile kernels are launched. */
    if (volume(info->required_block))
        REQUIRE(same(block, info->required_block) || volume(block) == 1, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(volume(block) <= register_limit(info), CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
    return CUDA_SUCCESS;
}

static Dim grid_in_blocks(const Launch *launch) {
    Dim grid = launch->grid, each = launch->info->cluster;
    if (!launch->info->blocks_are_clusters) return grid;
    return (Dim){grid.x * each.x, grid.y * each.y, grid.z * each.z};
}

static CUresult check_cluster(const Launch *launch, const Function *function) {
    Dim grid = grid_in_blocks(launch), compiled = launch->info->cluster;
    Dim cluster = volume(launch->cluster) ? launch->cluster : compiled;
    if (!volume(cluster))
        return launch->info->explicit_cluster ? CUDA_ERROR_INVALID_CLUSTER_SIZE : CUDA_SUCCESS;
    if (launch->info->max_cluster)
        REQUIRE(volume(cluster) <= launch->info->max_cluster, CUDA_ERROR_INVALID_CLUSTER_SIZE);
    unsigned largest = settings_of(function).large_clusters ? LARGEST_CLUSTER : PORTABLE_CLUSTER;
    bool divides = grid.x % cluster.x == 0 && grid.y % cluster.y == 0 && grid.z % cluster.z == 0;
    REQUIRE(function->object.context->gpu->capability >= 90, CUDA_ERROR_INVALID_CLUSTER_SIZE);
    REQUIRE(!volume(compiled) || same(cluster, compiled), CUDA_ERROR_INVALID_CLUSTER_SIZE);
    REQUIRE(divides && volume(cluster) <= largest, CUDA_ERROR_INVALID_CLUSTER_SIZE);
    return CUDA_SUCCESS;
}

CUresult check_launch(const Operation *operation) {
    const Launch *launch = &operation->launch;
    const Function *function = operation->function;
    Dim grid = grid_in_blocks(launch);
    REQUIRE(within(grid, MAX_GRID), CUDA_ERROR_INVALID_VALUE);
    TRY(check_block(launch->block, launch->info));
    REQUIRE(launch->shared <= settings_of(function).max_dynamic_shared, CUDA_ERROR_INVALID_VALUE);
    TRY(check_cluster(launch, function));
    if (launch->cooperative) {
        uint64_t threads = volume(launch->info->required_block) ?: volume(launch->block);
        unsigned per_sm = resident_blocks(function, threads, launch->shared);
        REQUIRE(volume(grid) <= per_sm * function->object.context->gpu->sm_count,
                CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE);
    }
    return CUDA_SUCCESS;
}

CUresult set_launch_attribute(Launch *launch, CUlaunchAttributeID id,
                              const CUlaunchAttributeValue *value) {
    switch (id) {
    case CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
        launch->cluster = (Dim){value->clusterDim.x, value->clusterDim.y, value->clusterDim.z};
        REQUIRE(volume(launch->cluster) || same(launch->cluster, (Dim){0}),
                CUDA_ERROR_INVALID_CLUSTER_SIZE);
        return CUDA_SUCCESS;
    case CU_LAUNCH_ATTRIBUTE_COOPERATIVE:
        launch->cooperative = value->cooperative;
        return CUDA_SUCCESS;
    case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:
        launch->dependent = value->programmaticStreamSerializationAllowed;
        return CUDA_SUCCESS;
    case CU_LAUNCH_ATTRIBUTE_IGNORE:
    case CU_LAUNCH_ATTRIBUTE_PRIORITY:
    case CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE: return CUDA_SUCCESS;
    default: return CUDA_ERROR_NOT_SUPPORTED;
    }
}

static CUresult copy_buffer(char *arguments, size_t size, void **extra) {
    const char *buffer = NULL;
    const size_t *given = NULL;
    for (; extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
        if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer = extra[1];
        else if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE) given = extra[1];
        else return CUDA_ERROR_INVALID_VALUE;
    }
    REQUIRE(buffer && given && *given >= size, CUDA_ERROR_INVALID_VALUE);
    memcpy(arguments, buffer, size);
    return CUDA_SUCCESS;
}

static CUresult copy_arguments(Launch *launch, void **parameters, void **extra) {
    const Parameter *table = launch->info->parameters;
    unsigned count = launch->info->parameter_count;
    REQUIRE(!parameters || !extra, CUDA_ERROR_INVALID_VALUE);
    size_t size = 0;
    for (unsigned index = 0; index < count; index++)
        if (table[index].offset + table[index].size > size)
            size = table[index].offset + table[index].size;
    char *arguments = keep(size);
    launch->arguments = arguments;
    if (extra && count) return copy_buffer(arguments, size, extra);
    for (unsigned index = 0; index < count; index++) {
        REQUIRE(parameters && parameters[index], CUDA_ERROR_INVALID_VALUE);
        memcpy(arguments + table[index].offset, parameters[index], table[index].size);
    }
    return CUDA_SUCCESS;
}

/* Completes an operation that has its geometry and attributes. */
CUresult bind_launch(Operation *operation, Function *function, void **parameters, void **extra) {
    Launch *launch = &operation->launch;
    operation->function = function;
    launch->cubin = &function->kernel->library->cubin;
    launch->library = function->kernel->library->object.handle;
    launch->info = function->kernel->info;
    launch->device = function->object.context->device;
    TRY(check_launch(operation));
    return copy_arguments(launch, parameters, extra);
}

/* Lets go of the lock meanwhile. The player needs the GIL, whose holder may be waiting for the
 * lock, and a finaliser that runs inside the player may call the driver. */
static double play(const Launch *launch) {
    Player player = driver.player;
    if (!player) return 1;
    driver.playing++;
    unlock();
    double outcome = player(launch);
    lock();
    driver.playing--;
    return outcome;
}

CUresult run_launch(Stream *stream, const Operation *operation) {
    Context *context = stream->object.context;
    Launch *launch = keep_copy(&operation->launch, sizeof *launch);
    append(&driver.launches, launch);
    /* The programming guide calls this undefined, so the driver need not refuse it. */
    if (launch->info->blocks_are_clusters && (volume(launch->block) > 1 || volume(launch->cluster)))
        violate("launched %s, whose blocks are clusters, with a block or a cluster size",
                launch->info->symbol);
    Work *work = enqueue(stream, NULL);
    work->library = operation->function->kernel->library;
    work->library->in_flight++;
    if (context->hung) return CUDA_SUCCESS;

    unsigned started = epoch;
    double outcome = play(launch);
    REQUIRE(epoch == started, CUDA_ERROR_NOT_INITIALIZED);
    if (outcome == HANG) {
        context->hung = work->hung = true;
    } else if (outcome == FAULT) {
        context->faulted = true;
        finish_context(context);
    } else {
        occupy(work, context, outcome);
    }
    return CUDA_SUCCESS;
}

static CUresult launch_kernel(const CUlaunchConfig *config, CUfunction handle, void **parameters,
                              void **extra) {
    Stream *stream;
    TRY(find_stream(config->hStream, &stream));
    /* A kernel runs in the stream's context. A function's own must be that, and be current. */
    Context *context = stream->object.context;
    Function *function;
    if (find(handle, FUNCTION)) {
        REQUIRE(current_context(), CUDA_ERROR_INVALID_CONTEXT);
        REQUIRE(current_context() == context, CUDA_ERROR_INVALID_HANDLE);
    }
    TRY(find_function(handle, context, &function));

    Operation operation = {
        .kind = LAUNCH,
        .launch.grid = {config->gridDimX, config->gridDimY, config->gridDimZ},
        .launch.block = {config->blockDimX, config->blockDimY, config->blockDimZ},
        .launch.shared = config->sharedMemBytes,
        .launch.stream = config->hStream,
    };
    REQUIRE(config->attrs || !config->numAttrs, CUDA_ERROR_INVALID_VALUE);
    for (unsigned index = 0; index < config->numAttrs; index++) {
        const CUlaunchAttribute *attribute = &config->attrs[index];
        TRY(set_launch_attribute(&operation.launch, attribute->id, &attribute->value));
    }
    TRY(bind_launch(&operation, function, parameters, extra));
    driver.host_clock += driver.timing.host_delay;
    return submit(stream, &operation);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction handle, void **parameters,
                          void **extra) {
    if (quiet) return CUDA_SUCCESS;
    ENTER();
    REQUIRE(config, CUDA_ERROR_INVALID_VALUE);
    return launch_kernel(config, handle, parameters, extra);
}

CUresult cuLaunchKernel(CUfunction handle, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                        CUstream stream, void **parameters, void **extra) {
    if (quiet) return CUDA_SUCCESS;
    ENTER();
    CUlaunchConfig config = {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared, stream};
    return launch_kernel(&config, handle, parameters, extra);
}
