// libcu++ defines these at global scope when there is no host library.
#pragma once
#include <cuda/std/cfloat>
