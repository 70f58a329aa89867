"""Element types: one name for each, and the many spellings that C++, NumPy and Triton use."""

from functools import lru_cache
from typing import NamedTuple


class DType(NamedTuple):
    size: int
    ctype: str
    aliases: str
    """Other spellings, separated by commas."""


DTYPES = {
    "bool": DType(1, "bool", "i1,u1,int1"),
    "int8": DType(1, "int8_t", "signed char,char,i8"),
    "int16": DType(2, "int16_t", "short,short int,i16"),
    "int32": DType(4, "int32_t", "int,signed int,i32"),
    "int64": DType(8, "int64_t", "long,long int,long long,long long int,ptrdiff_t,i64"),
    "uint8": DType(1, "uint8_t", "unsigned char,uchar,u8"),
    "uint16": DType(2, "uint16_t", "unsigned short,ushort,u16"),
    "uint32": DType(4, "uint32_t", "unsigned,unsigned int,uint,u32"),
    "uint64": DType(8, "uint64_t", "unsigned long,unsigned long long,ulong,size_t,u64"),
    "float16": DType(2, "__half", "half,nv_half,__nv_half,fp16,f16"),
    "bfloat16": DType(2, "__nv_bfloat16", "nv_bfloat16,bf16"),
    "float32": DType(4, "float", "fp32,f32"),
    "float64": DType(8, "double", "fp64,f64"),
    "float8_e4m3fn": DType(1, "__nv_fp8_e4m3", "fp8e4nv,float8e4nv"),
    "float8_e5m2": DType(1, "__nv_fp8_e5m2", "fp8e5,float8e5"),
    "complex64": DType(8, "cuFloatComplex", "cuComplex,complex<float>"),
    "complex128": DType(16, "cuDoubleComplex", "complex<double>"),
}
_NAMES = {
    spelling: name
    for name, dtype in DTYPES.items()
    for spelling in (name, dtype.ctype, *dtype.aliases.split(","))
}


@lru_cache(maxsize=1024)
def dtype_named(spelling: str) -> str | None:
    """Return the name in DTYPES for any spelling of an element type."""
    bare = " ".join(spelling.split())
    for prefix in ("torch.", "::", "cuda::", "std::"):
        bare = bare.removeprefix(prefix)
    return _NAMES.get(bare)


class CType(str):
    """What `ctype(x)` gives: a C++ type name that equals every other spelling of that type."""

    __slots__ = ()

    @classmethod
    def of(cls, dtype: str) -> "CType":
        return cls(DTYPES[dtype].ctype if dtype in DTYPES else dtype)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, str):
            return False
        one, two = str(self), str(other)
        return one == two or (dtype_named(one) or one) == (dtype_named(two) or two)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__
