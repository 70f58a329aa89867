"""A copy of kbundle to which a JIT is added as the docs say: one folder, and one row."""

import compileall
import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from filelock import FileLock

from tests import double
from tests.project import ROOT, Project

TOY = Path(__file__).with_name("toy")
RECIPE = """
name = "app"
devices = ["h100"]
[workloads.main]
run = ["python", "main.py"]
[capture]
"""
HEAD = """
import json, os, sys
import toy, twin

TEXT = '''extern "C" __global__ void fill(float* x, int n) {
    static_assert(BLOCK < 1000, "too wide");
    __builtin_assume(n % N_MULTIPLE == 0);
    x[threadIdx.x] = n / 16 + BLOCK;
}'''
fill, X = toy.Kernel("fill", TEXT), 1 << 60
"""
FRAME = (
    "JITS['frame'] = Jit('Frame', 'toy', ('frame-jit',), '1.0', '1.9', compiles_with='toy', "
    "prefix='toy.framed')"
)
WATCH = """
import json, runpy, sys, zlib
from tests.double import Double
sys.argv.pop(0)
runpy.run_path("main.py")
seen = Double.attach().launches
print(json.dumps([[zlib.crc32(one.cubin), one.block[0], one.integer(1)] for one in seen]))
"""


@pytest.fixture(scope="session")
def site(shared_folder):
    """`twin` is a second JIT, made of the same files. `frame` writes kernels for the first."""
    folder = shared_folder / "toy-site"
    with FileLock(shared_folder / "toy.lock"):
        if not folder.exists():
            shutil.copytree(ROOT / "kbundle", folder / "kbundle")
            for name in ("toy", "twin"):
                shutil.copytree(TOY / "adapter", folder / "kbundle/jits" / name)
                with (folder / "kbundle/hooks/table.py").open("a") as table:
                    print(
                        f"JITS[{name!r}] = Jit('Toy', {name!r}, ('{name}-jit',), '1.0', '1.9')",
                        file=table,
                    )
                shutil.copy(TOY / "library.py", folder / f"{name}.py")
                Project(folder).write(release_of(name, "1.0"))
            Project(folder).write({"kbundle/jits/frame/__init__.py": "def install(*_): pass"})
            with (folder / "kbundle/hooks/table.py").open("a") as table:
                print(FRAME, file=table)
            compileall.compile_dir(folder, quiet=1)
    return folder


def release_of(name, version):
    return {f"{name}_jit-{version}.dist-info/METADATA": f"Name: {name}-jit\nVersion: {version}\n"}


class App(Project):
    """Its commands run in that copy, each in a process of its own."""

    def __init__(self, folder, site):
        super().__init__(folder)
        self.path = [str(self.folder), str(site), str(ROOT)]

    def program(self, body, table=""):
        return self.write({"kbundle.toml": RECIPE + table, "main.py": HEAD + textwrap.dedent(body)})

    def python(self, *words, status=0, gpus=(), **env):
        env |= {
            "PYTHONPATH": os.pathsep.join(self.path),
            **(double.environment(gpus) if gpus else {}),
        }
        command = [sys.executable, *map(str, words)]
        done = subprocess.run(
            command, cwd=self.folder, env=os.environ | env, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        return done

    def run(self, *words, **options):
        return self.python("-m", "kbundle", *words, **options)

    def json(self, *words, **options):
        return json.loads(self.run(*words, "--json", **options).stdout)

    def stock(self, *words):
        """Each launch's cubin, block and `n`."""
        return json.loads(self.python("-c", WATCH, "main.py", *words, gpus=[double.H100]).stdout)

    def served(self, *words, on_miss="error", status=0, flags=(), gpu=double.H100, **env):
        """The same and what was printed, or with a `status`, only that."""
        serve = "run", "app.kbundle", "--on-miss", on_miss, *flags, "--", sys.executable
        done = self.run(*serve, "-c", WATCH, "main.py", *words, gpus=[gpu], status=status, **env)
        return done.stderr if status else (json.loads(done.stdout), done.stderr)


@pytest.fixture
def app(tmp_path, site):
    return App(tmp_path / "app", site)
