"""A JIT that kbundle has never heard of. It runs nvcc or ninja, and prints what it got."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.project import Project

JIT = """
import hashlib, os, pathlib, shlex, subprocess, tempfile

HERE = pathlib.Path(__file__).parent
NINJA = '''
flags = -arch=sm_90 -Xcompiler -fPIC $
    {flags}
rule cuda
  command = {nvcc} -MD -MF $out.d $flags -c $in -o $out
rule host
  command = c++ -fPIC -c $in -o $out
rule link
  command = c++ -shared $in -L{home}/lib64 -lcudart -o $out
build a.o: cuda {here}/scale.cu
build b.o: host {here}/host.cpp
build module.so: link a.o b.o
default module.so
'''

def flags():
    given = os.environ.get("FLAGS", "").split()
    return [f"-I{HERE}/patches", f"-I{HERE}/include", *given]

def compiled(source, kind="cubin", target="sm_90"):
    '''Through files whose names are made at random.'''
    with tempfile.NamedTemporaryFile("w", suffix=".cu") as file:
        file.write(source), file.flush()
        target, output = os.environ.get("TARGET", target), f"{file.name}.{kind}"
        subprocess.run(["nvcc", f"--{kind}", f"-arch={target}", *flags(), file.name, "-o", output],
                       check=True)
    data = pathlib.Path(output).read_bytes()
    os.unlink(output)
    return hashlib.sha256(data).hexdigest()

def library():
    (folder := pathlib.Path.home() / ".cache/jit").mkdir(parents=True, exist_ok=True)
    home = os.environ["CUDA_HOME"]
    text = NINJA.format(flags=shlex.join(flags()), nvcc=f"{home}/bin/nvcc", home=home, here=HERE)
    (folder / "build.ninja").write_text(text)
    subprocess.run(["ninja", "-C", folder], check=True, capture_output=True)
    return hashlib.sha256((folder / "module.so").read_bytes()).hexdigest()
"""
FILES = {
    "jit.py": JIT,
    "include/factor.h": "#define FACTOR 2\n",
    "patches/README": "Headers in here take the place of those in include.\n",
    "scale.cu": """
        #include <factor.h>
        extern "C" __global__ void scale(float* x) { *x *= FACTOR; }
        extern "C" __global__ void spare() {}
    """,
    "host.h": "#define ANSWER 42\n",
    "host.cpp": '#include "host.h"\nextern "C" int answer() { return ANSWER; }\n',
}
CUBIN = 'import jit\nprint(jit.compiled((jit.HERE / "scale.cu").read_text()))\n'
LIBRARY = "import jit\nprint(jit.library())\n"


class Jit(Project):
    def program(self, main, table="", workload=""):
        recipe = f"""
            name = "app"
            devices = ["h100"]
            [workloads.main]
            run = ["python", "main.py"]
            {workload}
            [capture]
            {table}
        """
        return self.write({**FILES, "main.py": main, "kbundle.toml": recipe})

    def copy(self, folder):
        shutil.copytree(self.folder, folder)
        (moved := Jit(folder)).report = getattr(self, "report", None)
        return moved

    def served(self, *flags, on_miss="error", status=0, tools=False, **env):
        """From another folder and home, and unless `tools`, with no compiler or ninja."""
        bare = {"KBUNDLE_NVCC": "", "PATH": "/nonexistent"}
        home = {"HOME": str(self / "home"), "KBUNDLE_CACHE": str(self / "home/kbundle")}
        serve = "run", self / "app.kbundle", "--on-miss", on_miss, *flags
        done = subprocess.run(
            [sys.executable, "-m", "kbundle", *serve, "--", sys.executable, self / "main.py"],
            cwd="/",
            env={**os.environ, **home, **({} if tools else bare), **env},
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stderr
        return done

    def stock(self):
        command = [sys.executable, self / "main.py"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.fixture
def jit(tmp_path):
    return Jit(tmp_path / "project")


def _shipped(factory, main, table):
    project = Jit(Path(factory.mktemp("shipped"), "project")).program(main, table)
    project.report = project.json("ship")
    return project


@pytest.fixture(scope="session")
def _cubin(tmp_path_factory):
    return _shipped(tmp_path_factory, CUBIN, "")


@pytest.fixture(scope="session")
def _library(tmp_path_factory):
    return _shipped(tmp_path_factory, LIBRARY, "host_code = true")


@pytest.fixture
def cubin(_cubin, tmp_path):
    """A shipped project, moved to another folder."""
    return _cubin.copy(tmp_path / "moved")


@pytest.fixture
def library(_library, tmp_path):
    return _library.copy(tmp_path / "moved")
