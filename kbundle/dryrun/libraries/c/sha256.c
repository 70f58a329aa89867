/* SHA-256, as FIPS 180-4 defines it. A workload's process may have no Python to ask. */
#include "dry.h"

#include <stdio.h>
#include <string.h>

#define ROTATED(x, n) ((x) >> (n) | (x) << (32 - (n)))

/* The first 32 bits of the fraction of a prime's square root or cube root. */
static uint32_t root_fraction(unsigned prime, int degree) {
    uint64_t root = 0;
    for (uint64_t bit = 1ull << 35; bit; bit >>= 1) {
        unsigned __int128 trial = root | bit, power = trial * trial * (degree == 3 ? trial : 1);
        if (power <= (unsigned __int128)prime << 32 * degree) root |= bit;
    }
    return root;
}

static void compress(uint32_t state[8], const uint32_t constants[64], const uint8_t *block) {
    uint32_t w[64], a = state[0], b = state[1], c = state[2], d = state[3], e = state[4],
                    f = state[5], g = state[6], h = state[7];
    for (int i = 0; i < 64; i++, block += 4) {
        if (i < 16) {
            w[i] = (uint32_t)block[0] << 24 | block[1] << 16 | block[2] << 8 | block[3];
        } else {
            uint32_t x = w[i - 15], y = w[i - 2];
            w[i] = w[i - 16] + (ROTATED(x, 7) ^ ROTATED(x, 18) ^ x >> 3) + w[i - 7] +
                   (ROTATED(y, 17) ^ ROTATED(y, 19) ^ y >> 10);
        }
        uint32_t first = h + (ROTATED(e, 6) ^ ROTATED(e, 11) ^ ROTATED(e, 25)) +
                         ((e & f) ^ (~e & g)) + constants[i] + w[i];
        uint32_t second =
            (ROTATED(a, 2) ^ ROTATED(a, 13) ^ ROTATED(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
        h = g, g = f, f = e, e = d + first, d = c, c = b, b = a, a = first + second;
    }
    const uint32_t added[] = {a, b, c, d, e, f, g, h};
    for (int i = 0; i < 8; i++) state[i] += added[i];
}

void dry_sha256(const void *data, size_t size, char hex[65]) {
    uint32_t state[8], constants[64];
    for (unsigned number = 2, count = 0; count < 64; number++) {
        unsigned factor = 2;
        while (number % factor) factor++;
        if (factor < number) continue;
        if (count < 8) state[count] = root_fraction(number, 2);
        constants[count++] = root_fraction(number, 3);
    }
    size_t rest = size % 64, padded = rest < 56 ? 64 : 128;
    uint8_t tail[128] = {0};
    memcpy(tail, (const uint8_t *)data + size - rest, rest);
    tail[rest] = 0x80;
    for (int i = 0; i < 8; i++) tail[padded - 1 - i] = (uint64_t)size * 8 >> 8 * i;
    for (size_t at = 0; at < size - rest; at += 64)
        compress(state, constants, (const uint8_t *)data + at);
    for (size_t at = 0; at < padded; at += 64) compress(state, constants, tail + at);
    for (int i = 0; i < 8; i++) sprintf(hex + 8 * i, "%08x", state[i]);
}
