// Spells a kernel's parameter types in a symbol. Later macros cannot reach these names.
#pragma once
namespace __kbundle {
struct opaque;

// The C++ runtime will not demangle a very long symbol, so a very long type is left out.
template <class T> __host__ __device__ constexpr bool wordy() {
    return sizeof(__PRETTY_FUNCTION__) > 200;
}
template <class T, bool = wordy<T>()> struct brief { typedef T type; };
template <class T> struct brief<T, true> { typedef opaque type; };
template <class T> struct brief<T*, true> { typedef opaque* type; };
template <class T> struct brief<const T*, true> { typedef const opaque* type; };

template <class T, bool = __is_enum(T)> struct plain : brief<T> {};
template <class T> struct plain<T, true> { typedef __underlying_type(T) type; };

template <class F> struct __kernel;
template <class... A> struct __kernel<void (*)(A...)> {
    typedef void __type(typename plain<A>::type...);
};
#ifdef __cpp_noexcept_function_type
template <class... A> struct __kernel<void (*)(A...) noexcept> : __kernel<void (*)(A...)> {};
#endif
template <class F> __device__ char __signature;
}
