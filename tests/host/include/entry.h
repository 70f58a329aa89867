// Lets a kernel of any signature be called with an array of pointers to its arguments' bytes.
#pragma once

#include <utility>

#include "device.h"

namespace shim {

struct Entry {
    void (*kernel)();
    void (*call)(void (*kernel)(), const void* const* arguments);
    const unsigned* sizes;  // of each parameter, then a zero
};

template <typename T>
T read(const void* bytes) {
    T value;
    memcpy(&value, bytes, sizeof value);
    return value;
}

template <typename... Parameters>
struct Signature {
    static constexpr unsigned sizes[] = {sizeof(Parameters)..., 0};

    static void call(void (*kernel)(), const void* const* arguments) {
        unpack(kernel, arguments, std::index_sequence_for<Parameters...>{});
    }

    template <size_t... I>
    static void unpack(void (*kernel)(), const void* const* arguments, std::index_sequence<I...>) {
        reinterpret_cast<void (*)(Parameters...)>(kernel)(read<Parameters>(arguments[I])...);
    }
};

template <typename... Parameters>
Entry entry(void (*kernel)(Parameters...)) {
    using Of = Signature<Parameters...>;
    return {reinterpret_cast<void (*)()>(kernel), Of::call, Of::sizes};
}

}  // namespace shim
