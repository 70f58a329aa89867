"""The JITs that kbundle captures. Each is a row here, and a folder of the same name in `jits`.

A folder's `install(answers, cache)` is called once its row's module has been imported. If the JIT
has a compiler of its own, the folder has a `backend.BACKEND` too. Every process of a served program
runs this file as it starts, so it imports nothing.
"""


class Jit:
    def __init__(
        self,
        title: str,
        module: str,
        distributions: tuple[str, ...],
        oldest: str,
        newest: str,
        *,
        tries_newer: bool = False,
        cache_variable: str | None = None,
        compiles_with: str | None = None,
        prefix: str = "",
        package: str | None = None,
        is_optional: bool = False,
        steps_aside: bool = False,
        telltale: str | None = None,
        packs: tuple[str, ...] = (),
    ) -> None:
        """`module` is the one whose import wakes it, and is part of `package` unless that is given.
        The first of `distributions` names what the versions are of, and the rest are others that
        may have brought it.

        `cache_variable` names the folder of its own cache. `compiles_with` names an earlier row.
        The names of all its kernels start with `prefix`.

        If it `is_optional`, an unsupported release is only reported, and fails no replay. If it
        also `steps_aside`, its folder's `step_aside` is called, and reports only what it compiles.

        A file in its cache that matches `telltale` shows a process that capture did not reach.

        `packs` are the modules of its optional packages of prebuilt kernels. Its folder's
        `packs.seek` is called when a program first looks for one, whether or not it is installed.
        """
        self.title, self.module, self.distributions = title, module, distributions
        self.oldest, self.newest, self.tries_newer = oldest, newest, tries_newer
        self.cache_variable, self.compiles_with = cache_variable, compiles_with
        self.prefix, self.package = prefix, package or module.partition(".")[0]
        self.is_optional, self.steps_aside = is_optional, steps_aside
        self.telltale, self.packs = telltale, packs


JITS = {
    "triton": Jit(
        "Triton",
        "triton",
        ("triton", "pytorch-triton"),
        "3.6",
        "3.9",
        cache_variable="TRITON_CACHE_DIR",
        telltale="*.cubin",
    ),
    "inductor": Jit(
        "torch",
        "triton",
        ("torch",),
        "2.11",
        "2.16",
        tries_newer=True,
        compiles_with="triton",
        prefix="inductor.",
        package="torch",
    ),
    "cute": Jit(
        "CuTe DSL",
        "cutlass",
        ("nvidia-cutlass-dsl",),
        "4.6",
        "4.9",
        tries_newer=True,
        cache_variable="CUTE_DSL_CACHE_DIR",
        is_optional=True,
        steps_aside=True,
    ),
    "quack": Jit(
        "quack",
        "quack.cache",
        ("quack-kernels",),
        "0.6",
        "0.6",
        cache_variable="QUACK_CACHE_DIR",
        compiles_with="cute",
        is_optional=True,
    ),
    "flash_attn": Jit(
        "FlashAttention",
        "flash_attn.cute.cache_utils",
        ("flash-attn-4",),
        "4.0",
        "4.0",
        cache_variable="FLASH_ATTENTION_CUTE_DSL_CACHE_DIR",
        compiles_with="cute",
        prefix="flash_attn.",
        is_optional=True,
    ),
    "tilelang": Jit(
        "TileLang",
        "tilelang",
        ("tilelang",),
        "0.1.12",
        "0.1.16",
        tries_newer=True,
        cache_variable="TILELANG_CACHE_DIR",
        is_optional=True,
        steps_aside=True,
    ),
    "flashinfer": Jit(
        "FlashInfer",
        "flashinfer.jit.cubin_loader",
        ("flashinfer-python",),
        "0.6.13",
        "0.7.6",
        tries_newer=True,
        cache_variable="FLASHINFER_WORKSPACE_BASE",
        prefix="flashinfer.",
        is_optional=True,
        packs=("flashinfer_cubin", "flashinfer_jit_cache"),
    ),
}
