// __half for the host: storage, and conversions that round to nearest even.
#pragma once

#include "device.h"

struct __half {
    unsigned short bits;

    __half() = default;

    explicit __half(float value) {
        const unsigned sign = __float_as_uint(value) >> 16 & 0x8000;
        const unsigned magnitude = __float_as_uint(fabsf(value));
        if (value != value) {
            bits = 0x7fff;
        } else if (fabsf(value) >= 65520.0f) {
            bits = sign | 0x7c00;
        } else if (fabsf(value) < 0x1p-14f) {
            bits = sign | lrintf(fabsf(value) * 0x1p24f);
        } else {
            const unsigned rounded = magnitude + 0xfff + (magnitude >> 13 & 1);
            bits = sign | ((rounded >> 13) - ((127 - 15) << 10));
        }
    }

    explicit operator float() const {
        const unsigned exponent = bits >> 10 & 0x1f, fraction = bits & 0x3ff;
        const unsigned widened = exponent == 0x1f ? 0xff : exponent + 127 - 15;
        const float magnitude =
            exponent == 0 ? fraction * 0x1p-24f : __uint_as_float(widened << 23 | fraction << 13);
        return bits & 0x8000 ? -magnitude : magnitude;
    }
};

inline float __half2float(__half value) { return float(value); }
