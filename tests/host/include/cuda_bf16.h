// __nv_bfloat16 for the host: storage, and conversions that round to nearest even.
#pragma once

#include "device.h"

struct __nv_bfloat16 {
    unsigned short bits;

    __nv_bfloat16() = default;

    explicit __nv_bfloat16(float value) {
        const unsigned wide = __float_as_uint(value);
        bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
    }

    explicit operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

inline float __bfloat162float(__nv_bfloat16 value) { return float(value); }
