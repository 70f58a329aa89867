"""A `CompiledKernel` whose code comes from kbundle, and is loaded and launched by its runtime."""

import copy
import operator
from collections import namedtuple
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

from triton import knobs
from triton.compiler import CompiledKernel, make_backend
from triton.runtime.errors import OutOfResources

from kbundle.jits.triton.arguments import flattener, packing_of, scratch_allocator
from kbundle.jits.triton.driver import active_device
from kbundle.jits.triton.naming import target_of
from kbundle.model.bounded import remember
from kbundle.model.candidates import Candidate
from kbundle.model.captured import EVIDENCE, shortage
from kbundle.model.code import Variant
from kbundle.model.errors import DriverError
from kbundle.model.specializations import Passed
from kbundle.providers.captured.answers import Code, Compilation, new_residency
from kbundle.runtime.devices.dry import DryDevice
from kbundle.runtime.devices.geometry import DEFAULT_SHARED, ONE, Geometry
from kbundle.runtime.launch.launcher import Launcher
from kbundle.runtime.launch.uses import listeners, note_use


class _Assembly(dict[str, Any]):
    def __missing__(self, stage: str) -> Any:
        raise KeyError(
            f"A captured kernel has its cubin and no {stage!r}. To keep Triton's own, add the "
            "kernel to `skip` in the recipe."
        )


class Kernel(CompiledKernel):  # type: ignore[misc]
    def __init__(
        self, src: Any, target: Any, code: Code, compilation: Compilation | None = None
    ) -> None:
        self.src, self._code, self.compilation = src, code, compilation
        made = code.variant.specialization
        self.hash = (made.key if made else "") + code.variant.function.code
        fields = {**(code.variant.metadata or {}), "target": target, "hash": self.hash}
        fields.pop(EVIDENCE, None)
        self.metadata = _metadata_type(tuple(sorted(fields)))(**fields)
        self.packed_metadata = make_backend(target).pack_metadata(self.metadata)
        self.name, self.kernel = self.metadata.name, bytes(code.module.image)
        self.asm: dict[str, Any] = _Assembly(cubin=self.kernel)
        self.metadata_group: dict[str, str] = {}
        self.module: int | None = None
        self.function: int | None = None
        function = code.variant.function
        self.n_regs, self.n_spills = function.registers, function.local // 4
        self.n_max_threads = min(function.threads_that_fit, 1024)
        self._geometries: dict[tuple[Any, ...], Geometry] = {}

    @classmethod
    def from_compiled(cls, compiled: Any) -> "Kernel":
        """Wrap a kernel that Triton has compiled, for a dry run, where Triton cannot load it."""
        from kbundle.compiler.triton.compiled import describe_compiled

        src, metadata = compiled.src, compiled.metadata
        target = target_of(int(metadata.target.arch))
        module, function = describe_compiled(compiled, src.signature)
        candidate = Candidate(compiled.name, {})
        variant = Variant(candidate, 0, target, function, 0, metadata=metadata._asdict())
        kernel = cls(src, metadata.target, Code(variant, module, new_residency(lambda _: module)))
        kernel.asm, kernel.metadata, kernel.hash = compiled.asm, metadata, compiled.hash
        return kernel

    def unloaded_copy(self) -> "Kernel":
        """Return an unloaded copy for another GPU. A kernel stays on the GPU that loaded it."""
        twin = copy.copy(self)
        twin.module, twin.function, twin._geometries = None, None, {}
        twin.__dict__.pop("launch", None)
        return twin

    @property
    def depends_on_the_card(self) -> bool:
        """Whether the kernel asked about the device while it was compiled."""
        return bool((made := self._code.variant.specialization) and made.asked)

    @property
    def takes_a_constant(self) -> bool:
        """Whether the code takes an integer that the call's signature has as the constant 1."""
        made = self._code.variant.specialization
        leaves = made.leaves() if made else ()
        taken = (path for path, leaf in leaves if isinstance(leaf, Passed) and not leaf.is_one)
        return any(path in self.src.constants for path in taken)

    def __del__(self) -> None:
        """Leave the module loaded, since its work may be in flight or in a graph."""

    def _init_handles(self) -> None:
        if self.module is not None:
            return
        code, device = self._code, active_device()
        if short := shortage(code.variant, device.profile):
            raise OutOfResources(short.needed, short.limit, short.resource)
        self._tell(knobs.runtime.kernel_load_start_hook)
        resident = code.residency.acquire(device, code.variant)
        self._flatten = flattener(self.src, code, device)
        self._scratch = scratch_allocator(code.variant.function, self.metadata, device)
        self._submit = Launcher(device, code.variant, packing_of(code.variant), resident).launch
        self._handle = resident.function
        self.function = int(resident.function) if device.ordinal is not None else 0
        if code.variant.function.dynamic_shared > DEFAULT_SHARED:
            device.prefer_shared(resident.function)
        self.module = device.module_handle(resident.module.handle)
        if isinstance(device, DryDevice):
            self.__dict__["launch"] = partial(self._launch_dry, device)
        self._tell(knobs.runtime.kernel_load_end_hook)

    @property
    def run(self) -> Callable[..., None]:
        self._init_handles()
        return self._run

    def launch(self, grid: tuple[Any, ...], stream: int, args: Iterable[Any]) -> None:
        """Launch the kernel with all of its function's arguments.

        This is the hot path, and `_init_handles` must have run.
        """
        geometry = self._geometries.get(grid) or self._geometry(grid)
        if self._scratch:
            buffers, addresses = self._scratch(geometry, stream)
            self._submit(geometry, self._flatten(*args)[:-2] + addresses, stream)
            del buffers
        else:
            self._submit(geometry, self._flatten(*args), stream)
        if listeners:
            self.note_launch()

    def _launch_dry(
        self, device: DryDevice, grid: tuple[Any, ...], stream: int, args: Iterable[Any]
    ) -> None:
        """Launch in a dry run. This replaces `launch` there, so production pays nothing for it."""
        given = tuple(args)
        drop = partial(Kernel.launch, self, grid, stream, given)
        if device.on_pointer:
            # This needs the stand-in libraries, which are loaded if pointers are followed.
            from kbundle.jits.triton import computing

            computing.launch(self, grid, given, drop)
        else:
            drop()

    def external_handle(self) -> int | None:
        """Return the function's handle, prepared for a launcher that is not kbundle's."""
        self._init_handles()
        active_device().permit(self._handle, self._code.variant.function, self._geometry((1,)))
        return self.function

    def note_launch(self) -> None:
        if self._code.choice:
            note_use(self._code.choice, 1)

    def _run(self, x: Any, y: Any, z: Any, stream: int, *rest: Any) -> None:
        _function, _packed_metadata, launch_metadata, on_enter, on_exit, *args = rest
        if on_enter is not None:
            on_enter(launch_metadata)
        self.launch((x, y, z), stream, args)
        if on_exit is not None:
            on_exit(launch_metadata)

    def _geometry(self, grid: tuple[Any, ...]) -> Geometry:
        x, y, z = (max(operator.index(extent), 0) for extent in [*grid, 1, 1][:3])
        function = self._code.variant.function
        geometry = Geometry(
            grid=(x * function.grid_scale, y, z),
            block=function.block or ONE,
            shared=function.dynamic_shared,
            cluster=function.cluster,
            cooperative=self.metadata.launch_cooperative_grid,
            dependent=self.metadata.launch_pdl,
            spread=function.cluster is not None,
        )
        if not geometry.empty and (
            refusal := geometry.grid_refusal(function, active_device().profile)
        ):
            raise DriverError(
                f"{self._code.variant.candidate.kernel} cannot be launched: {refusal}.",
                "Launch it with a grid that is within that limit.",
            )
        if all(type(extent) is int for extent in grid):
            remember(self._geometries, grid, geometry)
        return geometry

    def _tell(self, hook: Any) -> None:
        if hook is not None:
            hook(self.module, self.function, self.name, self.metadata_group, self.hash)


@cache
def _metadata_type(fields: tuple[str, ...]) -> Any:
    return namedtuple("KernelMetadata", fields)
