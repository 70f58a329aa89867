"""Prints how far CUDA has started after each step that a program may take before it forks."""

import json
import os
import sys
from contextlib import suppress

import torch
import torch._inductor.compile_fx
import triton
import triton.language as tl
from triton.backends import backends
from triton.backends.compiler import GPUTarget


def report(step):
    if "TEST_MACHINE" not in os.environ:  # It is being shipped.
        return
    from tests.double import Double

    calls = Double.attach().calls
    started = {
        "driver": calls["cuInit"],
        "context": calls["cuDevicePrimaryCtxRetain"],
        "torch": torch.cuda.is_initialized(),
    }
    print(json.dumps([step, [name for name in started if started[name]]]), flush=True)


report("import")
if "serve" in sys.argv:
    import kbundle

    kbundle.serve("app.kbundle", on_miss="error")
report("serve")


@triton.jit
def fill(x):
    tl.store(x, 1.0)


def compiled_for(sm):
    source = triton.compiler.ASTSource(fill, {"x": "*fp32"})
    return triton.compile(source, target=GPUTarget("cuda", sm, 32))


if "late" in sys.argv:
    # As in an actor of Ray's, which is given its GPU after its imports.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert not backends["nvidia"].driver.is_active()
    with suppress(RuntimeError):
        triton.runtime.driver.active.get_current_target()
    report("no visible GPU")
    del os.environ["CUDA_VISIBLE_DEVICES"]
assert backends["nvidia"].driver.is_active()
report("is_active")
assert triton.runtime.driver.active
report("active")
kernel = compiled_for(90)
report("compile")
assert compiled_for(80).asm["ptx"]
report("compile for another GPU")
if "late" not in sys.argv or not os.fork():
    kernel[(1, 1, 1)](torch.empty(1, device="cuda"))
    report("launch")
else:
    assert not os.wait()[1]
