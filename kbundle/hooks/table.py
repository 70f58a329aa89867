"""Lists the JITs that kbundle captures. Each has a row here, and a folder of its name in `jits`.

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
        uncaptured_glob: str | None = None,
        packs: tuple[str, ...] = (),
    ) -> None:
        """Describe a JIT whose tested releases run from `oldest` to `newest`.

        Importing `module` installs the JIT's adapter. `package` defaults to that module's top-level
        package. The first of `distributions` is the one that the versions refer to, and the others
        may provide the same package. With `tries_newer`, a release after `newest` is tried, not
        refused.

        `cache_variable` is the environment variable for the JIT's own cache folder. `compiles_with`
        names the earlier row whose compiler it uses. The names of all its kernels start with
        `prefix`.

        With `is_optional`, an unsupported release is reported, and does not fail a replay. With
        `steps_aside` too, the folder's `step_aside` is called, and reports only the kernels that
        the JIT really compiles.

        A file in the JIT's cache that matches `uncaptured_glob` shows that some process was not
        captured.

        `packs` are the modules of the JIT's optional packages of prebuilt kernels. The folder's
        `packs.seek` is called when a program first looks for one, whether or not it is installed.
        """
        self.title, self.module, self.distributions = title, module, distributions
        self.oldest, self.newest, self.tries_newer = oldest, newest, tries_newer
        self.cache_variable, self.compiles_with = cache_variable, compiles_with
        self.prefix, self.package = prefix, package or module.partition(".")[0]
        self.is_optional, self.steps_aside = is_optional, steps_aside
        self.uncaptured_glob, self.packs = uncaptured_glob, packs


JITS = {
    "triton": Jit(
        "Triton",
        "triton",
        ("triton", "pytorch-triton"),
        "3.6",
        "3.9",
        cache_variable="TRITON_CACHE_DIR",
        uncaptured_glob="*.cubin",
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


def owner_of(jit: str, kernel: str) -> str:
    """The row that a kernel is reported under: the one whose prefix it has, or else its JIT's."""
    named = (name for name, row in JITS.items() if row.prefix and kernel.startswith(row.prefix))
    return next((name for name in named if JITS[name].compiles_with == jit), jit)


def title_of(name: str) -> str:
    """What users call a JIT. A tool that has no row, such as nvcc, goes by its name."""
    return "torch.compile" if name == "inductor" else JITS[name].title if name in JITS else name
