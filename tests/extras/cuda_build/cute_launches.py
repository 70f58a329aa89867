"""CuTe DSL's launches on the test machine, beneath anything that kbundle patches.

Its host code has a CUDA runtime of its own, which finds no GPU. So a launch is logged with the
machine code that its object holds. Through TVM FFI the host code does run, and checks its
arguments, until it asks for the device.

The hooks go in by `patch`, or a shortcut would take them for the program's changes to CuTe DSL.
"""

import json
import sys
from functools import partial
from pathlib import Path

from kbundle.hooks.patching import patch
from kbundle.system.versions import release

_objects = []
_failures = []


def kernels_in(data):
    from kbundle.binaries import fatbin
    from kbundle.binaries.cubin import Cubin

    binary = data[data.index(fatbin.MAGIC) :]
    (member,) = fatbin.cubins(binary[: 16 + int.from_bytes(binary[8:16], "little")])
    cubin = Cubin(member.unpack())
    return [[name, cubin.function(name, ()).code] for name in cubin.kernels]


def _note(log, data):
    if log:
        with log.open("a") as file:
            file.writelines(json.dumps(kernel) + "\n" for kernel in kernels_in(data()))


def _on_executors(module, log):
    def run_compiled_program(self, _):
        is_host_only = not self.jit_module.cuda_library
        return stock(self, _) if is_host_only else _note(log, self.jit_module.cuda_library[0])

    stock = module.JitExecutor.run_compiled_program
    patch(module.JitExecutor, run_compiled_program=run_compiled_program)


def _on_functions(module, log):
    def load(self):
        compiled = self.ir_module
        return [lambda: _binary(compiled)]

    patch(module.CudaDialectJitCompiledFunction, _load_cuda_library=load)
    patch(module.CudaDialectJitModule, unload=lambda _: None)


def _binary(module):
    from cutlass._mlir import ir

    (found,) = (op for op in module.body if "kernels_binary" in str(getattr(op, "sym_name", "")))
    return ir.StringAttr(found.attributes["value"]).value_bytes


def _on_engines(module, log):
    engines = sys.modules["cutlass._mlir._mlir_libs._cutlass_ir"]._execution_engine

    class Engine(engines.BinaryExecutionEngine):
        def __init__(self, data, *rest):
            _objects.append(data)
            super().__init__(data, *rest)

    def compile(self, traced, *args, **kwargs):
        if log and "gpu.kernel" in traced.operation.get_asm(print_generic_op_form=True):
            log.with_suffix(".compiles").touch()
        return stock(self, traced, *args, **kwargs)

    stock = module.Compiler.compile
    patch(module.Compiler, compile=compile)
    engines.BinaryExecutionEngine = Engine


def _on_tracer(module, log):
    def trace(self, function, *args, **kwargs):
        if log:
            with log.with_suffix(".traces").open("a") as file:
                print(function.__module__, file=file)
        return stock(self, function, *args, **kwargs)

    stock = module.BaseDSL.generate_mlir
    patch(module.BaseDSL, generate_mlir=trace)


def _launch(log, data, function, *arguments):
    _note(log, lambda: data)
    # Before 4.8, once its runtime has found no GPU, the next call spins for ever.
    if log and not (_failures and release(sys.modules["cutlass"].__version__) < (4, 8)):
        try:
            function(*arguments)
        except Exception as error:
            if "cudaError" not in str(error):
                raise
            _failures.append(str(error))


def _on_loaded_objects(module, log):
    def __init__(self, file_path, *args, **kwargs):
        self.data = Path(file_path).read_bytes()
        stock_open(self, file_path, *args, **kwargs)
        if self.data in _objects:
            _objects.remove(self.data)

    def __getattr__(self, name):
        function = stock_get(self, name)
        return partial(_launch, log, self.data, function) if self.enable_tvm_ffi else function

    kind = module.ExternalBinaryModule
    stock_open, stock_get = kind.__init__, kind.__getattr__
    patch(kind, __init__=__init__, __getattr__=__getattr__)


def _on_wrappers(module, log):
    stock = module.make_kwargs_wrapper

    def make_kwargs_wrapper(function, *args, **kwargs):
        data = _objects.pop() if _objects else None
        return stock(partial(_launch, log, data, function) if data else function, *args, **kwargs)

    module.make_kwargs_wrapper = make_kwargs_wrapper


HOOKS = {
    "cutlass.base_dsl.jit_executor": _on_executors,
    "cutlass.cutlass_dsl.cuda_jit_executor": _on_functions,
    "cutlass.base_dsl.compiler": _on_engines,
    "cutlass.base_dsl.dsl": _on_tracer,
    "cutlass.base_dsl.export.external_binary_module": _on_loaded_objects,
    "tvm_ffi.utils.kwargs_wrapper": _on_wrappers,
}
