"""What a served program can see of Triton beside its launches."""

import shutil
from pathlib import Path

import triton

from tests.extras.capture.program import script
from tests.project import ROOT

NVIDIA = Path(triton.__file__).with_name("backends") / "nvidia"
PATH = f'env = {{ PYTHONPATH = "{ROOT}" }}'
FILL = """
    import sys, threading
    from cuda.bindings import driver as cu
    from tests.double import Double

    @triton.jit
    def fill(x, n, BLOCK: tl.constexpr):
        tl.store(x + tl.arange(0, BLOCK), n)

    driver, configs = triton.runtime.driver.active, [triton.Config({"BLOCK": n}) for n in (16, 32)]
    in_production = bool(sys.argv[1:])
"""


def shipped(program, body, **options):
    program.capture({"main.py": script(FILL, body)}, workload=PATH, **options).json("ship")
    return program


def test_two_threads_that_make_first_calls_each_zero_their_own_buffer(program):
    body = """
        both, result = threading.Barrier(2), []

        class Watched(Buffer):
            def zero_(self):
                result.append(threading.current_thread() is self.owner and self.owner.name)

        def wait(configs, named, **_):
            both.wait(30)
            return configs

        tuned = triton.autotune(
            configs, ["n"], reset_to_zero=["x"], prune_configs_by={"early_config_prune": wait}
        )(fill)

        def work(n):
            (x := Watched()).owner = threading.current_thread()
            tuned[(1,)](x, n)

        threads = [threading.Thread(target=work, args=[n], name=str(n)) for n in (3, 5)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    """
    served = shipped(program, body, table='untuned = "first"').served()
    assert (sorted(served.result), len(served.launches)) == (["3", "5"], 2)


def test_each_card_of_a_process_has_its_own_winner_and_the_programs_own_choice_stands(program):
    body = """
        def for_the_card(configs, named, **_):
            return configs if driver.get_current_target().arch == 90 else configs[1:]

        tuned = triton.autotune(configs, [], prune_configs_by={"early_config_prune": for_the_card})
        tuned = tuned(fill)
        for gpu in (0, 1, 2, 0, 1) if in_production else (0,):
            driver.set_current_device(gpu)
            tuned[lambda meta: (meta["BLOCK"],)](Buffer(), 3)
        driver.set_current_device(0)
        tuned.cache.update(dict.fromkeys(tuned.cache, configs[1]))
        tuned[lambda meta: (meta["BLOCK"],)](Buffer(), 3)
        tuned.cache.clear()
        tuned[lambda meta: (meta["BLOCK"],)](Buffer(), 3)
    """
    shipped(program, body, table='untuned = "first"', devices=["h100", "a100"])
    launches = program.served("production", device="h100 a100 h100").launches
    assert [launch[2][0][0] for launch in launches] == [16, 32, 16, 16, 32, 32, 16]


def test_a_pointer_that_the_gpu_cannot_reach_is_refused(program):
    body = """
        import ctypes
        host, result = ctypes.create_string_buffer(4096), []

        class Tensor(Buffer):
            data = device = None

            def __init__(self, address, gpu):
                self.dtype, self.shape, self.address = tl.float32, (1,), -(-int(address) // 16) * 16
                self.is_cuda, self.get_device, self.is_pinned = gpu >= 0, lambda: gpu, lambda: False

        pointers = [Buffer(), triton.reinterpret(Tensor(ctypes.addressof(host), -1), tl.float32)]
        for gpu in (1, 0) if in_production else ():
            driver.set_current_device(gpu)
            pointers.append(Tensor(cu.cuMemAlloc(4096)[1], gpu))
        for pointer in pointers:
            try:
                result.append(bool(fill[(1,)](pointer, 3, 16)))
            except ValueError as error:
                result.append(str(error))
        assert "cannot be accessed" in result[1]
    """
    served = shipped(program, body).served("production", device="h100 h100")
    assert served.result == [True, served.result[1], served.result[1], True]
    assert served.result == program.stock("production", device="h100 h100").result


def test_handles_settings_and_background_compiles_need_no_tool(program):
    body = """
        import concurrent.futures, subprocess
        subprocess.check_output = subprocess.run = None if in_production else subprocess.run

        @triton.jit
        def product(x):
            tile = x + tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)[None, :]
            tl.store(tile, tl.dot(tl.load(tile), tl.load(tile + 1)).to(tl.float16))

        with concurrent.futures.ThreadPoolExecutor(2) as pool, triton.AsyncCompileMode(pool):
            for block in (16, 32):
                fill.warmup(Buffer(), 3, block, grid=(1,))
        fill[(1,)](Buffer(), 3, 32)
        kernel = product[(1,)](Buffer(tl.float16), num_warps=8)
        driver.utils.set_printf_fifo_size(1 << 22)
        if in_production:
            _, function = cu.cuModuleGetFunction(kernel.module, b"product")
            result = [
                int(function) == kernel.function,
                kernel.metadata.shared > 48 << 10,
                Double.attach().calls["cuFuncSetCacheConfig"],
                cu.cuCtxGetLimit(cu.CUlimit.CU_LIMIT_PRINTF_FIFO_SIZE)[1],
            ]
    """
    served = shipped(program, body).served("production")
    assert (served.result, served.names()) == ([True, True, 1, 1 << 22], ["fill", "product"])
    listed = program.json("inspect", "app.kbundle")["candidates"][-1]
    details = program.run("inspect", "app.kbundle", "product").stdout
    assert f" {listed['dynamic_shared']} " in details


def test_the_first_kernel_that_is_left_to_triton_may_take_a_descriptor(program):
    body = """
        from triton.tools.tensor_descriptor import TensorDescriptor

        @triton.jit
        def tiles(x):
            x.store([0, 0], x.load([0, 16]))

        fill[(1,)](Buffer(), 3, 16)
        if in_production:
            (base := Buffer()).element_size = lambda: 4
            base.address = int(cu.cuMemAlloc(1 << 16)[1])
            tiles[(1,)](TensorDescriptor(base, [64, 64], [64, 1], [16, 16]))
    """
    served = shipped(program, body, table='skip = ["*.tiles"]').served(1, on_miss="compile")
    assert served.names() == ["fill", "tiles"]


def test_another_assembler_or_libdevice_is_used_and_known_by_its_content(program, monkeypatch):
    body = """
        @triton.jit
        def wave(x):
            tl.store(x, tl.extra.cuda.libdevice.sin(tl.load(x)))

        wave[(1,)](Buffer())
    """
    own = max(NVIDIA.glob("bin/ptxas*"))
    program.write({"ptxas": f'#!/bin/sh\nexec {own} "$@" -O0\n'})
    (program / "ptxas").chmod(0o755)
    library = shutil.copy(NVIDIA / "lib/libdevice.10.bc", program.folder)
    tools = dict.fromkeys(["TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"], "./ptxas")
    tools["TRITON_LIBDEVICE_PATH"] = library
    with monkeypatch.context() as changed:
        for name, value in tools.items():
            changed.setenv(name, value)
        shipped(program, body)
    served = program.served(**tools).launches
    assert served == program.stock(TRITON_ALWAYS_COMPILE="1", **tools).launches
    assert served != program.stock(TRITON_ALWAYS_COMPILE="1").launches
    moved = tools | {"TRITON_LIBDEVICE_PATH": shutil.copy(library, str(program / "moved.bc"))}
    assert program.served(**moved).launches == served
    error = program.served(status=1, TRITON_LIBDEVICE_PATH=library).stderr
    assert "from another assembler" in error
    program.write({"moved.bc": Path(library).read_bytes() + bytes(4)})
    assert "with env.TRITON_LIBDEVICE_PATH=" in program.served(status=1, **moved).stderr


def test_the_same_source_is_served_under_any_module_name_with_its_winner(program):
    helpers = "@triton.jit\ndef twice(v):\n    return v * 2\n"
    model = """
        from . import helpers

        configs = [triton.Config({"BLOCK": n}) for n in (16, 32)]

        @triton.autotune(configs, [], do_bench=lambda call, quantiles: [call() or 1.0])
        @triton.jit
        def apply(x, F: tl.constexpr, BLOCK: tl.constexpr):
            tl.store(x + tl.arange(0, BLOCK), F(helpers.twice(tl.load(x))))

        apply[(1,)](Buffer(), helpers.twice)
    """
    main = "import importlib, sys; importlib.import_module([*sys.argv, 'remote.v1.model'][1])"
    files = {"remote/v1/model.py": script(model), "remote/v1/helpers.py": script(helpers)}
    program.capture({"main.py": main, **files}, table='untuned = "first"').json("ship")
    shutil.copytree(program / "remote/v1", program / "other")
    assert program.served("other.model").launches == program.served().launches
    program.edit("other/helpers.py", "* 2", "* 3")
    assert "has no other.model.apply" in program.served("other.model", status=1).stderr


def test_generic_all_serves_a_pointer_of_any_alignment(program):
    body = "fill[(1,)](Buffer(offset=12 * in_production), 32 + in_production, 1024)"
    shipped(program, body, table="generic = true")
    assert "with x=*fp32" in program.served("production", status=1).stderr
    shipped(program, body, table='generic = "all"')
    assert program.served("production").launches == program.stock("production").launches
    assert "main.fill(x=*fp32:16, n=i32:16" in program.run("why", "app.kbundle", "fill").stdout


def test_a_function_constant_that_only_production_passes_is_added_from_the_log(program):
    body = """
        @triton.jit
        def relu(v):
            return tl.maximum(v, 0)

        @triton.jit
        def silu(v):
            return v * tl.sigmoid(v)

        @triton.jit
        def apply(x, ACT: tl.constexpr):
            tl.store(x, ACT(tl.load(x)))

        apply[(1,)](Buffer(), silu if in_production else relu)
    """
    log = str(program / "misses.jsonl")
    shipped(program, body).served("production", status=1, KBUNDLE_MISS_LOG=log)
    report = program.json("prune", "--trace", log)
    assert (report["candidates"], "rejects" in str(report["notes"])) == (2, False)
    assert program.served("production").launches == program.stock("production").launches


def test_kernels_that_an_autotuners_hooks_launch_in_a_race_ship_too(program):
    body = """
        @triton.jit
        def clear(x, SIZE: tl.constexpr):
            tl.store(x + tl.arange(0, SIZE), 0)

        def hook(times):
            return lambda named, **_: clear[(1,)](named["x"], named["BLOCK"] * times)

        bench = lambda call, quantiles: [call() or 1.0]
        tuned = triton.autotune(configs, [], pre_hook=hook(1), post_hook=hook(4), do_bench=bench)
        tuned(fill)[(1,)](Buffer(), 3)
    """
    assert shipped(program, body).served().launches == program.stock().launches


def test_a_patch_of_the_back_end_is_a_miss_and_cannot_be_shipped(program):
    body = """
        from triton.backends.nvidia.compiler import CUDABackend
        if in_production:
            make_ptx = CUDABackend.make_ptx
            CUDABackend.make_ptx = lambda *args: make_ptx(*args).replace("st.", "st.weak.")
        fill[(1,)](Buffer(), 3, 16)
    """
    assert "NVIDIA back end" in shipped(program, body).served("patched", status=1).stderr
    assert "a patch of its JIT" in program.fails("replay", "--", "python", "main.py", "patched")


def test_generic_all_keeps_the_integers_of_a_kernel_that_needs_them(program):
    body = """
        @triton.jit
        def dense(x, stride):
            tl.static_assert(stride == 1)
            tl.store(x + tl.arange(0, 1024) * stride, 0)

        dense[(1,)](Buffer(offset=12 * in_production), 1)
    """
    shipped(program, body, table='generic = "all"')
    assert program.served("production").launches == program.stock("production").launches
