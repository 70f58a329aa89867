/* What the driver reads in a cubin. It shares no code with the package's own reader, so that each
 * checks the other. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    unsigned x, y, z;
} Dim;

typedef struct {
    unsigned offset, size;
} Parameter;

/* A Dim that the kernel does not declare is all zeros. */
typedef struct {
    const char *symbol;
    unsigned registers, static_shared, frame;
    Dim max_block, required_block, cluster;
    unsigned parameter_count;
    Parameter *parameters;
    unsigned max_cluster; /* In blocks, or 0. */
    bool explicit_cluster, blocks_are_clusters;
} KernelInfo;

typedef struct {
    const char *symbol;
    size_t size;
    const void *initial; /* NULL for zeros. */
    bool managed;
} VariableInfo;

typedef struct {
    const char *bytes;
    size_t size;
    int capability;     /* As 90. */
    bool arch_specific; /* An `a` target. */
    int toolkit_major;  /* 0 where the cubin does not say. */
    size_t kernel_count, variable_count;
    KernelInfo *kernels;
    VariableInfo *variables;
} Cubin;

/* Copies and parses an image, or returns false. Like the driver, it is not told the image's length
 * and has to trust the ELF header for it. */
bool read_cubin(const void *image, Cubin *cubin);
