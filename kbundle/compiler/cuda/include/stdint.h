// The types must be libcu++'s own, or int64_t clashes with it.
#pragma once
#include <cuda/std/cstdint>
#include <kbundle/wide.h>

using __kbundle::__wide::max;
using __kbundle::__wide::min;

// CUDA 12's lacks these.
#ifndef SIZE_MAX
#define SIZE_MAX UINT64_MAX
#define INTPTR_MIN INT64_MIN
#define INTPTR_MAX INT64_MAX
#define UINTPTR_MAX UINT64_MAX
#define PTRDIFF_MIN INT64_MIN
#define PTRDIFF_MAX INT64_MAX
#endif
