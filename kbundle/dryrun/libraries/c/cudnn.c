/* libcudnn: the installed version, which torch's choice of attention reads, one engine for every
 * graph, and the layout of a recurrent network's weights. */
#include "dry.h"

#include <cudnn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

size_t cudnnGetVersion(void) { return CUDNN_VERSION; }

size_t cudnnGetCudartVersion(void) { return CUDART_VERSION; }

cudnnStatus_t cudnnGetProperty(libraryPropertyType part, int *value) {
    GIVE(value, part == MAJOR_VERSION   ? CUDNN_MAJOR
                : part == MINOR_VERSION ? CUDNN_MINOR
                                        : CUDNN_PATCHLEVEL);
}

void cudnnGetLastErrorString(char *text, size_t size) { snprintf(text, size, "%s", dry_message()); }

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t *stream) { GIVE(stream, NULL); }

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room,
                                       int64_t *count, void *values) {
    int64_t ignored;
    count = count ?: &ignored;
    switch (name) {
    case CUDNN_ATTR_ENGINEHEUR_RESULTS:
    case CUDNN_ATTR_ENGINECFG_ENGINE:
    case CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG:
        GIVE(count, 1); /* The caller made the descriptor. */
    case CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE:
    case CUDNN_ATTR_ENGINE_KNOB_INFO:
    case CUDNN_ATTR_ENGINE_NUMERICAL_NOTE:
    case CUDNN_ATTR_ENGINECFG_KNOB_CHOICES: GIVE(count, 0);
    case CUDNN_ATTR_ENGINE_GLOBAL_INDEX:
    case CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE:
    case CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE:
    case CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT:
        if (room) *(int64_t *)values = name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT;
        GIVE(count, 1);
    default: return dry_refuse("give that attribute of a cuDNN graph", CUDNN_STATUS_NOT_SUPPORTED);
    }
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t tensors) {
    return dry_write(NULL);
}

struct cudnnTensorStruct {
    cudnnDataType_t type;
    int rank, sizes[CUDNN_DIM_MAX], strides[CUDNN_DIM_MAX];
};

cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t *tensor) {
    GIVE(tensor, calloc(1, sizeof **tensor));
}

cudnnStatus_t cudnnDestroyTensorDescriptor(cudnnTensorDescriptor_t tensor) {
    return free(tensor), 0;
}

cudnnStatus_t cudnnSetTensorNdDescriptor(cudnnTensorDescriptor_t tensor, cudnnDataType_t type,
                                         int rank, const int sizes[], const int strides[]) {
    if (rank > CUDNN_DIM_MAX) return CUDNN_STATUS_NOT_SUPPORTED;
    memcpy(tensor->sizes, sizes, rank * sizeof(int));
    memcpy(tensor->strides, strides, rank * sizeof(int));
    tensor->type = type;
    GIVE(&tensor->rank, rank);
}

cudnnStatus_t cudnnGetTensorNdDescriptor(cudnnTensorDescriptor_t tensor, int room,
                                         cudnnDataType_t *type, int *rank, int sizes[],
                                         int strides[]) {
    for (int i = 0; i < room && i < tensor->rank; i++)
        sizes[i] = tensor->sizes[i], strides[i] = tensor->strides[i];
    *type = tensor->type;
    GIVE(rank, tensor->rank);
}

/* The weights lie layer by layer: first every matrix, and then every bias. */
struct cudnnRNNStruct {
    cudnnDataType_t type;
    int gates, directions, layers, input, hidden, output;
};

cudnnStatus_t cudnnCreateRNNDescriptor(cudnnRNNDescriptor_t *network) {
    GIVE(network, calloc(1, sizeof **network));
}

cudnnStatus_t cudnnDestroyRNNDescriptor(cudnnRNNDescriptor_t network) { return free(network), 0; }

cudnnStatus_t cudnnSetRNNDescriptor_v8(cudnnRNNDescriptor_t network, cudnnRNNAlgo_t algorithm,
                                       cudnnRNNMode_t cell, cudnnRNNBiasMode_t biases,
                                       cudnnDirectionMode_t direction,
                                       cudnnRNNInputMode_t input_mode, cudnnDataType_t type,
                                       cudnnDataType_t precision, cudnnMathType_t math,
                                       int32_t input, int32_t hidden, int32_t projected,
                                       int32_t layers, cudnnDropoutDescriptor_t dropout,
                                       uint32_t flags) {
    int gates = cell == CUDNN_LSTM ? 4 : cell == CUDNN_GRU ? 3 : 1;
    int directions = direction == CUDNN_BIDIRECTIONAL ? 2 : 1;
    GIVE(network, ((struct cudnnRNNStruct){type, gates, directions, layers * directions, input,
                                           hidden, projected ?: hidden}));
}

static size_t width_of(cudnnRNNDescriptor_t network) {
    return network->type == CUDNN_DATA_DOUBLE ? 8 : network->type == CUDNN_DATA_FLOAT ? 4 : 2;
}

/* A layer has a matrix for each gate's input, one for each gate's state, and perhaps a projection.
 */
static int matrices_in_layer(cudnnRNNDescriptor_t network) {
    return 2 * network->gates + (network->output != network->hidden);
}

static struct cudnnTensorStruct matrix_at(cudnnRNNDescriptor_t network, int number) {
    int layer = number / matrices_in_layer(network), place = number % matrices_in_layer(network);
    int rows = network->hidden, columns = network->output;
    if (place < network->gates)
        columns =
            layer < network->directions ? network->input : network->directions * network->output;
    if (place == 2 * network->gates) rows = network->output, columns = network->hidden;
    return (struct cudnnTensorStruct){
        network->type, 3, {1, rows, columns}, {rows * columns, columns, 1}};
}

static size_t matrix_offset(cudnnRNNDescriptor_t network, int number) {
    size_t elements = 0;
    while (number--)
        elements += matrix_at(network, number).strides[0];
    return elements * width_of(network);
}

static size_t bias_offset(cudnnRNNDescriptor_t network, int layer, int place) {
    size_t start = matrix_offset(network, network->layers * matrices_in_layer(network));
    return start + (layer * 2 * network->gates + place) * network->hidden * width_of(network);
}

cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t handle, cudnnRNNDescriptor_t network,
                                         size_t *size) {
    GIVE(size, bias_offset(network, network->layers, 0));
}

cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t handle, cudnnRNNDescriptor_t network,
                                      int32_t layer, size_t size, const void *weights,
                                      int32_t place, cudnnTensorDescriptor_t matrix,
                                      void **matrix_address, cudnnTensorDescriptor_t bias,
                                      void **bias_address) {
    int number = layer * matrices_in_layer(network) + place, hidden = network->hidden;
    if (matrix) *matrix = matrix_at(network, number);
    if (matrix_address) *matrix_address = (char *)weights + matrix_offset(network, number);
    if (bias) *bias = (struct cudnnTensorStruct){network->type, 3, {1, hidden, 1}, {hidden, 1, 1}};
    if (bias_address) *bias_address = (char *)weights + bias_offset(network, layer, place);
    return CUDNN_STATUS_SUCCESS;
}
