// NVRTC has the device half built in. These are the host headers that nvcc's brings along.
#pragma once
#include <climits>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
