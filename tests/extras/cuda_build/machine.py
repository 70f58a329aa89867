"""A machine with GPUs, as a program that kbundle is not replaying sees it.

It is the dry run's C libraries and its computing of values, and nothing else of kbundle's. So
torch, Triton and Inductor are stock, unless `kbundle run` starts the program. The driver is the
dry run's own, or the strict double, which also sees each launch's geometry and thread.
"""

import atexit
import ctypes
import json
import os
import pickle
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.extras.cuda_build import cute_launches, triton_launches

VARIABLE = "TEST_MACHINE"
HERE = Path(__file__).parent


class Launch(NamedTuple):
    name: str
    code: str
    """A digest of its machine code."""
    device: int | None = None
    grid: list[int] | None = None


def environment(
    folder,
    *,
    device="h100",
    gpus=1,
    strict=False,
    in_full=False,
    bundle=None,
    bare=False,
    computing=False,
    logged=True,
):
    """`bundle` only says which arguments each kernel writes, since a cubin does not.

    A `bare` machine computes no values and logs no launches, so that it can be timed.
    A `strict` one can also log its launches `in_full`, for `launches_in_full`.
    A `computing` one computes small Triton launches, stock or served, as a dry run does. A server
    needs that, and so cannot be timed on a bare machine, but can on one that is not `logged`.
    """
    from kbundle.dryrun import libraries, management
    from kbundle.model.devices import find_device

    folder.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir=folder))
    variables = os.environ | management.environment(find_device(device), gpus, folder, os.environ)
    nvml = variables["LD_LIBRARY_PATH"]
    variables |= libraries.environment(find_device(device), gpus, variables)
    if strict:
        from tests import double
        from tests.extras.capture.program import GPUS

        variables |= double.environment([GPUS[device]] * gpus)
        variables["LD_LIBRARY_PATH"] += os.pathsep + nvml
    order = {
        "folder": str(folder),
        "strict": strict,
        "in_full": in_full,
        "bare": bare,
        "computing": computing,
        "logged": logged and not bare,
        "bundle": bundle and str(bundle),
    }
    return variables | {
        VARIABLE: json.dumps(order),
        "PYTHONPATH": os.pathsep.join(map(str, [HERE / "site", HERE.parents[2]])),
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), variables["PATH"]]),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
    }


def stock_toolkit(variables):
    """What a stock program needs to build with nvcc here, which is more than a bare toolkit."""
    from kbundle.toolkit.finding import Tools, why_no_toolkit

    root = Tools.find(os.environ).root
    assert root, why_no_toolkit()
    wheels = [*Path(sysconfig.get_path("purelib")).glob("nvidia/cu[0-9]*")]
    links = Path(tempfile.mkdtemp(dir=json.loads(variables[VARIABLE])["folder"]))
    for nvrtc in (found for wheel in wheels for found in wheel.glob("lib/libnvrtc.so.*")):
        (links / "libnvrtc.so").symlink_to(nvrtc)
    return {
        "CUDA_HOME": root,
        "CPLUS_INCLUDE_PATH": os.pathsep.join(str(wheel / "include") for wheel in wheels),
        "LIBRARY_PATH": f"{variables['LD_LIBRARY_PATH']}:{links}",
    }


def launches(variables):
    """Of Triton's and extensions' kernels, in every process that ran under these variables."""
    folder = Path(json.loads(variables[VARIABLE])["folder"])
    logs = sorted(folder.glob("*.launches"))  # A process has two, if it uses CuTe DSL.
    lines = (line for log in logs for line in log.read_text().splitlines())
    return [Launch(*json.loads(line)) for line in lines]


def launches_in_full(variables):
    """Every `StrictLaunch`, a process at a time. Ranks come in the order of their GPUs."""
    folder = Path(json.loads(variables[VARIABLE])["folder"])
    logs = filter(None, (pickle.loads(log.read_bytes()) for log in folder.glob("*.in-full")))
    return [launch for log in sorted(logs, key=lambda log: log[0].device) for launch in log]


def seconds_computing(variables):
    """The time that each process spent on computing Triton's launches, which a GPU would not."""
    folder = Path(json.loads(variables[VARIABLE])["folder"])
    return [float(log.read_text() or 0) for log in folder.glob("*.seconds")]


def start():
    from kbundle.hooks.watching import _Watcher

    if VARIABLE in os.environ:
        sys.meta_path.insert(0, _Watcher(("torch",), _on_torch))
        sys.meta_path.insert(0, _Watcher(tuple(cute_launches.HOOKS), _on_cute))


def _on_cute(module, has_run):
    order = json.loads(os.environ[VARIABLE])
    log = Path(order["folder"], f"{os.getpid()}-cute.launches") if order["logged"] else None
    if has_run:
        cute_launches.HOOKS[module](sys.modules[module], log)


def _on_torch(_, has_run):
    from kbundle.dryrun import errors, libraries

    order = json.loads(os.environ[VARIABLE])
    if not has_run:
        ctypes.CDLL("libcuda.so.1")
        libraries.load_for(Path(sys.modules["torch"].__path__[0]))
        return
    if order["bare"]:
        _call_no_python()
        return
    from kbundle.dryrun import values

    errors.reads_zeros = True
    values.install(Path(order["folder"]))
    log = Path(order["folder"], f"{os.getpid()}.launches")
    if order["computing"]:
        triton_launches.install(log.with_suffix(".seconds"))
    if not order["logged"]:
        libraries.core.set_hooks(launch=_note_launch)
        return
    if order["in_full"]:
        from tests.extras.cuda_build import strict_launches

        strict_launches.watch(log.with_suffix(".in-full"))
    if order["strict"]:
        atexit.register(_log_the_double, log)
    else:
        _log_as_they_come(log, order["bundle"])


def _call_no_python():
    from kbundle.dryrun.libraries import core
    from kbundle.dryrun.values import launches

    launches.install()
    returns_zero = ctypes.cast(ctypes.CDLL("libm.so.6").fegetround, ctypes.c_void_p)
    for name in ("write", "read", "launch"):
        core._hooks[list(core._PARAMETERS).index(name)] = returns_zero


def _note_launch(kernel, arguments):
    from kbundle.dryrun.values import launches

    if function := getattr(triton_launches.launching, "function", None):
        for address, const in launches.possible_addresses(function, arguments):
            launches.note_pointer(address, const)
    else:
        launches.note_launch(kernel, arguments)


def _log_as_they_come(log, bundle):
    from kbundle.dryrun.libraries import core
    from kbundle.dryrun.values import launches

    written, seen = _written_parameters(bundle), set()

    def launch(kernel, arguments):
        function = launches.function_of(kernel.contents)
        if function and function.code in written:
            for place in written[function.code]:
                launches.note_pointer(ctypes.c_uint64.from_address(arguments[place]).value, False)
        else:
            _note_launch(kernel, arguments)
        if function and (found := Launch(function.symbol, function.code)) not in seen:
            seen.add(found)
            with log.open("a") as file:
                print(json.dumps(found), file=file)

    core.set_hooks(launch=launch)


def shipped(bundle):
    """The functions in a bundle."""
    from kbundle.bundle.reader import Bundle

    return [variant.function for variant in Bundle(bundle).variants()]


def _written_parameters(bundle):
    return {
        function.code: [
            place
            for place, parameter in enumerate(function.parameters)
            if parameter.kind in ("pointer", "tensormap") and not parameter.const
        ]
        for function in (shipped(bundle) if bundle else ())
    }


def _log_the_double(log):
    from kbundle.binaries.cubin import Cubin
    from tests.double import Double

    double = Double.attach()
    with log.open("w") as file:
        for launch in double.launches:
            code = Cubin(launch.cubin).function(launch.function, ()).code
            print(json.dumps([launch.function, code, launch.device, launch.grid]), file=file)
    # Stock Inductor unloads a config that has lost without waiting for it.
    if double.violations and "KBUNDLE_SERVE" in os.environ:
        print(*double.violations, file=sys.stderr)
        os._exit(1)
