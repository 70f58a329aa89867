// NVRTC has size_t, ptrdiff_t and NULL built in, and libcu++ adds offsetof.
#pragma once
#include <cuda/std/cstddef>
