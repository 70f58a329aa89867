// C++'s overloads of NVRTC's built-in math: integer or mixed arguments count as doubles.
#pragma once
namespace __kbundle {
template <class _Tp, bool = __is_class(_Tp), class = int> struct __number {};
template <class _Tp> struct __number<_Tp, false, decltype(int(_Tp() % 1))> {
    typedef int __integer, __real;
};
template <> struct __number<float> { typedef int __real; };
template <> struct __number<double> { typedef int __real; };
}

#define __KB_INTEGER(T) class T, typename __kbundle::__number<T>::__integer = 0
#define __KB_REAL(T) class T, typename __kbundle::__number<T>::__real = 0
#define __KB_ONE(F) \
    template <__KB_INTEGER(_Tp)> auto F(_Tp __x) -> decltype(F(0.0)) { return F(double(__x)); }
#define __KB_TWO(F) \
    template <__KB_REAL(_Tp), __KB_REAL(_Up)> \
    double F(_Tp __x, _Up __y) { return F(double(__x), double(__y)); }
#define __KB_SCALE(F) \
    template <__KB_INTEGER(_Tp)> double F(_Tp __x, int __n) { return F(double(__x), __n); }

__KB_ONE(acos) __KB_ONE(acosh) __KB_ONE(asin) __KB_ONE(asinh) __KB_ONE(atan) __KB_ONE(atanh)
__KB_ONE(cbrt) __KB_ONE(ceil) __KB_ONE(cos) __KB_ONE(cosh) __KB_ONE(erf) __KB_ONE(erfc)
__KB_ONE(exp) __KB_ONE(exp2) __KB_ONE(expm1) __KB_ONE(fabs) __KB_ONE(floor) __KB_ONE(ilogb)
__KB_ONE(lgamma) __KB_ONE(llrint) __KB_ONE(llround) __KB_ONE(log) __KB_ONE(log10) __KB_ONE(log1p)
__KB_ONE(log2) __KB_ONE(logb) __KB_ONE(lrint) __KB_ONE(lround) __KB_ONE(nearbyint) __KB_ONE(rint)
__KB_ONE(round) __KB_ONE(sin) __KB_ONE(sinh) __KB_ONE(sqrt) __KB_ONE(tan) __KB_ONE(tanh)
__KB_ONE(tgamma) __KB_ONE(trunc)
__KB_ONE(isfinite) __KB_ONE(isinf) __KB_ONE(isnan) __KB_ONE(signbit)
__KB_TWO(atan2) __KB_TWO(copysign) __KB_TWO(fdim) __KB_TWO(fmax) __KB_TWO(fmin) __KB_TWO(fmod)
__KB_TWO(hypot) __KB_TWO(nextafter) __KB_TWO(pow) __KB_TWO(remainder)
__KB_SCALE(ldexp) __KB_SCALE(scalbn)

template <__KB_REAL(_Tp), __KB_REAL(_Up), __KB_REAL(_Vp)>
double fma(_Tp __x, _Up __y, _Vp __z) { return fma(double(__x), double(__y), double(__z)); }

#undef __KB_INTEGER
#undef __KB_REAL
#undef __KB_ONE
#undef __KB_TWO
#undef __KB_SCALE
