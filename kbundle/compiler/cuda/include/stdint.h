// The types must be libcu++'s own, or int64_t clashes with it.
#pragma once
#include <cuda/std/cstdint>
