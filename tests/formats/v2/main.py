import sys
from types import SimpleNamespace

import triton.language as tl
from kernels import fill

x = SimpleNamespace(dtype=tl.int16 if sys.argv[1:] else tl.int32, data_ptr=lambda: 1 << 60)
fill[lambda meta: (meta["BLOCK"],)](x, 64)
