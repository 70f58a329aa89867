// Lets std:: reach libcu++. An alias would clash with the std that NVRTC has built in.
#pragma once
#include <cuda/std/version>
namespace cuda { namespace std {} }
namespace std { using namespace ::cuda::std; }
