"""Ship only the GPU kernels that your workload launches.

`load` opens a bundle of the kernels that a recipe lists:

    kernels = kbundle.load("llm.kbundle")
    kernels["rmsnorm"](x, w, y, rows, cols, 1e-5)

`jit` gives the same interface, and compiles on first use. `serve` makes Triton, `torch.compile` and
the other JITs take their kernels from a bundle. `dry_run` and `record` show what a program would
launch, with no GPU. Every error derives from `Error`.
"""

__version__ = "0.1.0"
__all__ = [
    "ArgumentError",
    "Array",
    "BundleDamagedError",
    "BundleError",
    "BundleVersionError",
    "Candidate",
    "CompileError",
    "DriverError",
    "DriverTooOldError",
    "DryRunError",
    "Error",
    "Graph",
    "Kernel",
    "KernelMissingError",
    "Launch",
    "Library",
    "NoDriverError",
    "NoTargetError",
    "NotABundleError",
    "RecipeError",
    "Recording",
    "Stats",
    "UsageError",
    "dry_run",
    "empty",
    "graph",
    "is_dry_run",
    "jit",
    "load",
    "meta",
    "record",
    "serve",
    "to_device",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kbundle._api import jit, load, serve
    from kbundle.model.candidates import Candidate
    from kbundle.model.errors import (
        ArgumentError,
        BundleDamagedError,
        BundleError,
        BundleVersionError,
        CompileError,
        DriverError,
        DriverTooOldError,
        DryRunError,
        Error,
        KernelMissingError,
        NoDriverError,
        NotABundleError,
        NoTargetError,
        RecipeError,
        UsageError,
    )
    from kbundle.recording.collection import Recording, record
    from kbundle.runtime.arguments.arrays import Array, empty, meta, to_device
    from kbundle.runtime.devices.current import is_dry_run
    from kbundle.runtime.devices.dry import dry_run
    from kbundle.runtime.launch.graph import Graph, graph
    from kbundle.runtime.launch.kernel import Kernel
    from kbundle.runtime.launch.library import Library, Stats
    from kbundle.runtime.launch.prepared import Launch
else:

    def __getattr__(name: str) -> object:
        # Names are imported on first use, so that `kbundle --help` and the stand-ins for nvcc and
        # ninja start quickly.
        if name not in __all__:
            raise AttributeError(f"module 'kbundle' has no attribute {name!r}")
        home = "kbundle.model.errors" if name.endswith("Error") else "kbundle._api"
        return globals().setdefault(name, getattr(__import__(home, fromlist=[name]), name))

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
