/* Tensor maps. A real one is opaque; this one is its arguments, so equal calls give equal bytes. */
#include "double.h"

enum { MAX_RANK = 5, MAX_BOX = 256, MAX_ELEMENT_STRIDE = 8 };

typedef struct {
    uint64_t address, shape[MAX_RANK], strides[MAX_RANK - 1];
    uint16_t box[MAX_RANK];
    uint8_t element_strides[MAX_RANK], type, rank, interleave, swizzle, promotion, fill;
} Encoding;

_Static_assert(sizeof(Encoding) <= sizeof(CUtensorMap), "the encoding must fit");

/* Zero for the packed types, which are not modelled. */
static unsigned element_size(CUtensorMapDataType type) {
    switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8: return 1;
    case CU_TENSOR_MAP_DATA_TYPE_UINT16:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT16:
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16: return 2;
    case CU_TENSOR_MAP_DATA_TYPE_UINT64:
    case CU_TENSOR_MAP_DATA_TYPE_INT64:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT64: return 8;
    default: return type <= CU_TENSOR_MAP_DATA_TYPE_TFLOAT32_FTZ ? 4 : 0;
    }
}

static unsigned widest_row(CUtensorMapSwizzle swizzle) {
    switch (swizzle) {
    case CU_TENSOR_MAP_SWIZZLE_NONE: return UINT32_MAX;
    case CU_TENSOR_MAP_SWIZZLE_32B: return 32;
    case CU_TENSOR_MAP_SWIZZLE_64B: return 64;
    default: return 128;
    }
}

static bool in_range(uint64_t value, uint64_t limit) { return value >= 1 && value <= limit; }

/* cuda.h wants `map` aligned to 64 bytes, but the bindings pass their own object, which is not. */
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                void *address, const cuuint64_t *shape, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *element_strides,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    ENTER_CONTEXT();
    REQUIRE(context->gpu->capability >= 90 && element_size(type), CUDA_ERROR_NOT_SUPPORTED);
    REQUIRE(in_range(rank, MAX_RANK) && shape && box && element_strides && (strides || rank == 1),
            CUDA_ERROR_INVALID_VALUE);
    unsigned alignment = interleave == CU_TENSOR_MAP_INTERLEAVE_32B ? 32 : 16;
    unsigned row = box[0] * element_size(type);
    REQUIRE((uintptr_t)address % alignment == 0, CUDA_ERROR_INVALID_VALUE);
    if (interleave == CU_TENSOR_MAP_INTERLEAVE_NONE)
        REQUIRE(row % 16 == 0 && row <= widest_row(swizzle), CUDA_ERROR_INVALID_VALUE);
    else REQUIRE(rank >= 3, CUDA_ERROR_INVALID_VALUE);

    Encoding encoding = {.address = (uintptr_t)address,
                         .type = type,
                         .rank = rank,
                         .interleave = interleave,
                         .swizzle = swizzle,
                         .promotion = promotion,
                         .fill = fill};
    for (unsigned axis = 0; axis < rank; axis++) {
        REQUIRE(in_range(shape[axis], 1ull << 31) && in_range(box[axis], MAX_BOX) &&
                    in_range(element_strides[axis], MAX_ELEMENT_STRIDE),
                CUDA_ERROR_INVALID_VALUE);
        encoding.shape[axis] = shape[axis];
        encoding.box[axis] = box[axis];
        encoding.element_strides[axis] = element_strides[axis];
    }
    for (unsigned axis = 0; axis + 1 < rank; axis++) {
        REQUIRE(strides[axis] % alignment == 0 && strides[axis] < 1ull << 40,
                CUDA_ERROR_INVALID_VALUE);
        encoding.strides[axis] = strides[axis];
    }
    /* Through a plain pointer, or the compiler would rely on the alignment. Padding is left out. */
    char *volatile bytes = (char *)map;
    memset(bytes, 0, sizeof *map);
    memcpy(bytes, &encoding, offsetof(Encoding, fill) + sizeof encoding.fill);
    return CUDA_SUCCESS;
}
