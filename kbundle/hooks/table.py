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
    ) -> None:
        """`module` is the one whose import wakes it. The first of `distributions` names the package
        that the versions are of, and the rest are others that may have brought it.

        `cache_variable` names the folder of its own cache. `compiles_with` names an earlier row.
        The names of all its kernels start with `prefix`.
        """
        self.title, self.module, self.distributions = title, module, distributions
        self.oldest, self.newest, self.tries_newer = oldest, newest, tries_newer
        self.cache_variable, self.compiles_with = cache_variable, compiles_with
        self.prefix = prefix
        self.package = distributions[0] if compiles_with else module.partition(".")[0]


JITS = {
    "triton": Jit(
        "Triton",
        "triton",
        ("triton", "pytorch-triton"),
        "3.6",
        "3.9",
        cache_variable="TRITON_CACHE_DIR",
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
    ),
}
