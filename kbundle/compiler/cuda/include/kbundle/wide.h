// int64_t is long under nvcc and long long here, so min and max must take one of each.
#pragma once
namespace __kbundle {
template <class _Tp> struct __longs { enum { __count = 0 }; };
template <> struct __longs<long> { enum { __count = 1 }; };
template <> struct __longs<long long> { enum { __count = 2 }; };
template <> struct __longs<unsigned long> : __longs<long> {};
template <> struct __longs<unsigned long long> : __longs<long long> {};

template <class _Tp, class _Up, int = int(__longs<_Tp>::__count) + int(__longs<_Up>::__count)>
struct __mixed {};
template <class _Tp, class _Up> struct __mixed<_Tp, _Up, 3> {
    typedef decltype(_Tp() + _Up()) __type;
};

// The first parameter keeps these out of a call that names its type, such as std::min<size_t>.
namespace __wide {
template <int = 0, class _Tp, class _Up, class _Rp = typename __mixed<_Tp, _Up>::__type>
__host__ __device__ constexpr _Rp (min)(_Tp __x, _Up __y) {
    return _Rp(__y) < _Rp(__x) ? _Rp(__y) : _Rp(__x);
}
template <int = 0, class _Tp, class _Up, class _Rp = typename __mixed<_Tp, _Up>::__type>
__host__ __device__ constexpr _Rp (max)(_Tp __x, _Up __y) {
    return _Rp(__x) < _Rp(__y) ? _Rp(__y) : _Rp(__x);
}
}
}
