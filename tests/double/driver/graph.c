/* Graphs. Nodes run in the order they were added, which every dependency agrees with. */
#include "double.h"

typedef struct {
    Object object;
    size_t index;
    Operation operation;
} Node;

/* It has its own copy of the operations, so it outlives its graph and is updated apart from it. */
typedef struct {
    Object object;
    const Graph *graph;
    size_t count;
    Operation *operations;
    List user_objects;
} Exec;

Object *add_node(Graph *graph, const Operation *operation) {
    Node *node = create(NODE, sizeof *node, &graph->object, NULL);
    node->index = graph->nodes.count;
    node->operation = *operation;
    append(&graph->nodes, node);
    return &node->object;
}

static Node *find_node(CUgraphNode handle, const Graph *graph) {
    Node *node = find(handle, NODE);
    return node && node->object.parent == &graph->object ? node : NULL;
}

/* Keeps the attributes that the operation already has. */
static CUresult set_parameters(Operation *operation, const CUDA_KERNEL_NODE_PARAMS *given) {
    REQUIRE(given && (given->func || given->kern), CUDA_ERROR_INVALID_VALUE);
    CUfunction handle = given->func ? given->func : (CUfunction)given->kern;
    Context *context = !given->func && given->ctx ? find(given->ctx, CONTEXT) : current_context();
    Function *function = find(handle, FUNCTION);
    TRY(find_function(handle, function ? function->object.context : context, &function));
    operation->launch.grid = (Dim){given->gridDimX, given->gridDimY, given->gridDimZ};
    operation->launch.block = (Dim){given->blockDimX, given->blockDimY, given->blockDimZ};
    operation->launch.shared = given->sharedMemBytes;
    return bind_launch(operation, function, given->kernelParams, given->extra);
}

CUresult cuGraphCreate(CUgraph *handle, unsigned flags) {
    ENTER();
    REQUIRE(flags == 0, CUDA_ERROR_INVALID_VALUE);
    Graph *graph = create(GRAPH, sizeof *graph, NULL, NULL);
    *handle = graph->object.handle;
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph handle) {
    ENTER();
    Graph *graph = find(handle, GRAPH);
    REQUIRE(graph, CUDA_ERROR_INVALID_VALUE);
    graph->object.destroyed = true;
    release_user_objects(&graph->user_objects);
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec handle) {
    ENTER();
    Exec *exec = find(handle, EXEC);
    REQUIRE(exec, CUDA_ERROR_INVALID_VALUE);
    exec->object.destroyed = true;
    release_user_objects(&exec->user_objects);
    return CUDA_SUCCESS;
}

CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph handle, const CUgraphNode *dependencies,
                              size_t count, const CUDA_KERNEL_NODE_PARAMS *parameters) {
    ENTER();
    Graph *graph = find(handle, GRAPH);
    REQUIRE(graph && (dependencies || !count), CUDA_ERROR_INVALID_VALUE);
    for (size_t index = 0; index < count; index++)
        REQUIRE(find_node(dependencies[index], graph), CUDA_ERROR_INVALID_VALUE);
    Operation operation = {.kind = LAUNCH};
    TRY(set_parameters(&operation, parameters));
    *node = add_node(graph, &operation)->handle;
    return CUDA_SUCCESS;
}

CUresult cuGraphGetNodes(CUgraph handle, CUgraphNode *nodes, size_t *count) {
    ENTER();
    const Graph *graph = find(handle, GRAPH);
    REQUIRE(graph, CUDA_ERROR_INVALID_VALUE);
    for (size_t index = 0; nodes && index < *count; index++)
        nodes[index] =
            index < graph->nodes.count ? ((Object *)graph->nodes.items[index])->handle : NULL;
    if (!nodes || *count > graph->nodes.count) *count = graph->nodes.count;
    return CUDA_SUCCESS;
}

CUresult cuGraphKernelNodeSetAttribute(CUgraphNode handle, CUkernelNodeAttrID id,
                                       const CUkernelNodeAttrValue *value) {
    ENTER();
    Node *node = find(handle, NODE);
    REQUIRE(node && node->operation.kind == LAUNCH, CUDA_ERROR_INVALID_VALUE);
    /* cuda.h makes this one valid for launches only. In a graph it is a property of an edge. */
    REQUIRE(id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, CUDA_ERROR_INVALID_VALUE);
    Operation changed = node->operation;
    TRY(set_launch_attribute(&changed.launch, id, value));
    TRY(check_launch(&changed));
    node->operation = changed;
    return CUDA_SUCCESS;
}

static bool unloaded(const Operation *operation) {
    return operation->kind == LAUNCH && !alive(&operation->function->object);
}

/* Any aligned word of an argument counts, so that pointers inside structs do too. */
static bool uses_freed_memory(const Operation *operation) {
    if (operation->kind != LAUNCH)
        return was_freed((CUdeviceptr)operation->destination) ||
               was_freed((CUdeviceptr)operation->source);
    const Launch *launch = &operation->launch;
    for (unsigned index = 0; index < launch->info->parameter_count; index++) {
        Parameter parameter = launch->info->parameters[index];
        CUdeviceptr word;
        for (size_t at = 0; at + sizeof word <= parameter.size; at += sizeof word) {
            memcpy(&word, launch->arguments + parameter.offset + at, sizeof word);
            if (was_freed(word)) return true;
        }
    }
    return false;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *made, CUgraph handle, unsigned long long flags) {
    ENTER_CONTEXT();
    const Graph *graph = find(handle, GRAPH);
    REQUIRE(graph, CUDA_ERROR_INVALID_VALUE);
    Operation *operations = keep(graph->nodes.count * sizeof *operations);
    EACH (Node, node, graph->nodes) {
        REQUIRE(!unloaded(&node->operation), CUDA_ERROR_INVALID_HANDLE);
        operations[node->index] = node->operation;
    }
    Exec *exec = create(EXEC, sizeof *exec, NULL, context);
    exec->graph = graph;
    exec->count = graph->nodes.count;
    exec->operations = operations;
    exec->user_objects = share_user_objects(&graph->user_objects);
    *made = exec->object.handle;
    return CUDA_SUCCESS;
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec handle, CUgraphNode node_handle,
                                        const CUDA_KERNEL_NODE_PARAMS *parameters) {
    ENTER();
    Exec *exec = find(handle, EXEC);
    Node *node = exec ? find_node(node_handle, exec->graph) : NULL;
    REQUIRE(node && node->index < exec->count && node->operation.kind == LAUNCH,
            CUDA_ERROR_INVALID_VALUE);
    Operation changed = exec->operations[node->index];
    TRY(set_parameters(&changed, parameters));
    REQUIRE(changed.launch.device == node->operation.launch.device, CUDA_ERROR_INVALID_VALUE);
    exec->operations[node->index] = changed;
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec handle, CUstream stream_handle) {
    if (quiet) return CUDA_SUCCESS;
    ENTER_STREAM(stream_handle);
    const Exec *exec = find(handle, EXEC);
    REQUIRE(exec, CUDA_ERROR_INVALID_VALUE);
    if (stream->capture) return invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    TRY(check_implicit_capture(stream));
    for (size_t index = 0; index < exec->count && !stream->object.context->faulted; index++) {
        Operation operation = exec->operations[index];
        operation.launch.stream = stream_handle;
        operation.launch.from_graph = true;
        if (unloaded(&operation))
            violate("launched a graph with %s, whose library was unloaded",
                    operation.launch.info->symbol);
        else if (uses_freed_memory(&operation)) violate("launched a graph over freed memory");
        else TRY(run(stream, &operation));
    }
    return CUDA_SUCCESS;
}
