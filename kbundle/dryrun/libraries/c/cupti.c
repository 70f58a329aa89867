/* libcupti never starts, so a profiler sees the host alone. NVIDIA's would crash on this driver. */
#include "dry.h"

#include <cupti_result.h>

CUptiResult cuptiGetResultString(CUptiResult result, const char **text) {
    GIVE(text, "kbundle's dry run has no GPU to profile");
}
