"""Seeded random trees of headers and edits to them, and what nvcc makes of one where it lies."""

import os
import re
import subprocess
from pathlib import Path

from kbundle.compiler.cuda import toolkit

FOLDERS = ["app", "app/inc", "app/sub dir", "app/sub dir/deep", "common", "common/inc", "site"]
INCLUDE = ["inc", "../site", "lib/.."]
NAMES = ["a.h", "b.h", "config.h", "é+x.inl"]
LINKS = {"app/lib": ["../common/inc", "sub dir/deep"], "site/lib": ["../common", "../app/inc"]}
PREFIXES = ["", "", "", "../", "lib/", "lib/../", "sub dir/", "./", "../common/"]
CONDITIONS = [
    *("__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__", "BYTE_ORDER == LITTLE_ENDIAN", "defined(M_PI)"),
    *("INT_MAX > 40000", "defined __linux__", "__GNUC__ >= 5", "defined(__NVCC__)", "LONG_BIT"),
    *("defined(__USE_FAST_MATH__)", "__SIZEOF_POINTER__ == 8", "defined(EOF)", "CHAR_MIN < 0"),
]
RECIPE = """
    targets = ["sm_90"]
    [kernels.k]
    source = "k.cu"
    entry = "k"
    include = {include}
    compiler = "{compiler}"
"""


class Tree:
    """Each header that is read leaves a number of its own in the kernel's one constant."""

    def __init__(self, root, rng):
        self.root, self.rng, self.serial = Path(root), rng, 0
        for folder in FOLDERS:
            (self.root / folder).mkdir(parents=True)
        for link in LINKS:
            self._relink(link)
        for _ in range(12):
            self._write()
        includes = "".join(self._include() for _ in range(11))
        (self.root / "app/k.cu").write_text(
            "#define HAS(x) __has_include(x)\n#define STR(x) #x\n#define NAME(x) STR(x.h)\n"
            f"constexpr unsigned VAL = 1u\n{includes};\n"
            'extern "C" __global__ void k(int (*x)[VAL % 1000003 + 1]) {}\n'
        )

    def edit(self):
        headers = sorted(
            p for name in NAMES for f in FOLDERS if (p := self.root / f / name).exists()
        )
        match self.rng.randrange(4):
            case 0:
                self.rng.choice(headers).unlink()
            case 1:
                self._relink(self.rng.choice([*LINKS]))
            case _:
                self._write()

    def value_under_nvcc(self):
        command = [toolkit.find_nvcc().path, "-E", *(f"-I{folder}" for folder in INCLUDE), "k.cu"]
        done = subprocess.run(command, cwd=self.root / "app", capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        terms = done.stdout.rpartition("VAL = 1u")[2].partition(";")[0]
        return (1 + sum(map(int, re.findall(r"^ *\+ (\d+)u", terms, re.M)))) % 2**32 % 1000003 + 1

    def _relink(self, link):
        (self.root / link).unlink(missing_ok=True)
        target = self.rng.choice(LINKS[link])
        absolute = os.path.normpath((self.root / link).parent / target)
        (self.root / link).symlink_to(self.rng.choice([target, absolute]))

    def _write(self):
        self.serial += 1
        guard = self.rng.choice(
            ["#pragma once\n#if 1", f"#ifndef G{self.serial}\n#define G{self.serial}"]
        )
        body = f"+ {self.rng.randrange(10**6)}u\n" + self._include() + self._include()
        path = self.root / self.rng.choice(FOLDERS) / self.rng.choice(NAMES)
        path.write_text(f"{guard}\n{body}#endif\n")

    def _include(self):
        self.serial += 1
        path = self.rng.choice([*PREFIXES, f"{self.root}/common/"]) + self.rng.choice(NAMES)
        name = self.rng.choice([f'"{path}"', f'"{path}"', f"<{path}>"])
        macro, mark = f"M{self.serial}", f"+ {self.rng.randrange(10**6)}u"
        condition = self.rng.choice(CONDITIONS)
        return self.rng.choice([
            f"#if __has_include({name})\n#include {name}\n#endif\n",
            f'#define {macro} "{path}"\n#if __has_include({macro})\n#include {macro}\n#endif\n',
            f'#if HAS("{path}")\n{mark}\n#endif\n',
            "#if __has_include(NAME(config))\n#include NAME(config)\n#endif\n",
            f"#if {condition}\n{mark}\n#else\n+ 1u\n#endif\n",
            f"#define {macro} ({condition})\n#if {macro}\n{mark}\n#endif\n",
            f"#undef {self.rng.choice(['M_PI', '__linux__', 'INT_MAX', 'EOF'])}\n",
            f"#ifdef NEVER\n#include {macro}\n#endif\n",
        ])  # fmt: skip
