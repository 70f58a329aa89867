"""What is in a request's key, and what is not. No compiler is run."""

import shlex
import shutil
import subprocess

import pytest

from kbundle.toolkit.building import name_of
from kbundle.toolkit.home import Answer
from kbundle.toolkit.ninja import Invocation
from kbundle.toolkit.request import Request, of_call
from kbundle.toolkit.shelf import Product
from kbundle.toolkit.uncapturable import Uncapturable

NINJA = r"""
# A comment
ninja_required_version = 1.3
root = /opt/a$ b
flags = -DNAME=\"x\" '-I$root/include' $
    -DPRICE='$$5' ${late}
late = -O2
pool narrow
  depth = 1
rule compile
  depfile = $out.d
  command = ccache nvcc $flags $own -MF $depfile $late -c $in -o $out
rule link
  command = c++ $in -o $out "-Wl,-rpath,/a b"
build unused.o: compile unused.cu
build m.so: link a$ a.o b.o | extra.txt
build a$ a.o: compile c$:/a.cu
  own = -DOWN=$late
build b.o: compile b.cu || a$ a.o
  flags = -G
build all: phony m.so
default all
"""


@pytest.mark.skipif(not shutil.which("ninja"), reason="needs ninja")
def test_a_ninja_file_gives_the_commands_that_ninja_lists(tmp_path):
    (tmp_path / "own.ninja").write_text(NINJA)
    arguments = ["-C", str(tmp_path), "-f", "own.ninja"]
    listed = subprocess.check_output(["ninja", *arguments, "-t", "commands"], text=True)
    commands = Invocation([*arguments, "-v", "-j", "3"], "/").commands
    assert commands == [shlex.split(line) for line in listed.splitlines()]
    assert len(commands) == 3


@pytest.mark.parametrize(("deps", "is_left"), [("", True), ("  deps = gcc\n", False)])
def test_a_depfile_is_left_only_where_ninja_would_leave_it(tmp_path, deps, is_left):
    rule = f"rule cc\n  command = c++ -MD -MF $out.d -c $in -o $out\n  depfile = $out.d\n{deps}"
    (tmp_path / "build.ninja").write_text(f"{rule}build a.o: cc a.cpp\n")
    request = of_call("ninja", "ninja", ["-C", str(tmp_path)], ["/home"])
    Product([b""], b"", {"files": {}}).deliver(request)
    assert (tmp_path / "a.o.d").exists() == is_left


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("include rules.ninja", "has `include`"),
        ("rule r\n  command = nvcc a.cu > $out\nbuild a: r", "needs a shell for `>`"),
        ("rule r\n  command = nvcc `flags` -o $out\nbuild a: r", "needs a shell"),
        ("rule r\n  command = nvcc @x\n  rspfile = x\nbuild a: r", "has `rspfile`"),
        ("rule r\n  command = ./generate.py -o $out\nbuild a: r", "runs generate.py"),
        ("rule r\n  command = nvcc --keep -o $out\nbuild a: r", "is given --keep"),
        ("rule r\n  command =\nbuild a: r", "empty command"),
        ("build a: unknown", "cannot be read"),
    ],
)
def test_a_build_that_cannot_be_followed_says_why(tmp_path, text, cause):
    (tmp_path / "build.ninja").write_text(text)
    with pytest.raises(Uncapturable, match=cause):
        Request(Invocation([], str(tmp_path)).commands, str(tmp_path), {}, ["/home"])


USUAL = (
    "{root}/cuda/bin/nvcc -cubin -I{root}/inc -isystem {packages}/lib/inc {root}/k.cu -o {root}/k"
)


def request(root, command=USUAL, source='#include "{packages}/lib/a.h"', **variables):
    places = {"root": root, "packages": root / "env/lib/site-packages"}
    (places["packages"] / "lib").mkdir(parents=True)
    (places["packages"] / "lib/a.h").write_text("")
    for name in ("k.cu", "tmp1.cu"):
        (root / name).write_text(source.format(**places))
    (root / "cuda/lib64").mkdir(parents=True)
    variables = {name: value.format(**places) for name, value in variables.items()}
    return Request([command.format(**places).split()], str(root), variables, ["/home"])


@pytest.mark.parametrize(
    "other",
    [
        {},
        {"command": USUAL.replace("k.cu", "tmp1.cu").replace("-o {root}/k", "-o /tmp/tmp2")},
        {"command": f"sccache {USUAL} -ccbin g++-13 --threads=8"},
        {"command": USUAL.replace("-I", "-I ")},
        {"LIBRARY_PATH": "{root}/cuda/lib64:/nonexistent"},
        {"NVCC_PREPEND_FLAGS": "-ccbin={root}/bin/c++"},
    ],
)
def test_another_machines_places_and_tools_give_the_same_key(tmp_path, other):
    assert request(tmp_path / "a").key == request(tmp_path / "b/c", **other).key


@pytest.mark.parametrize(
    ("common", "other"),
    [
        ("", {"command": f"{USUAL} -DX"}),
        ("", {"command": USUAL.replace("-cubin", "-ptx")}),
        ("", {"source": '#include "{packages}/lib/a.h" // edited'}),
        ("", {"NVCC_APPEND_FLAGS": "-G"}),
        ("", {"CPATH": "{root}"}),
        # These put the path itself into the product.
        ("-DDATA={root}/data", None),
        ("-Xlinker -rpath={root}", None),
    ],
)
def test_what_could_change_the_product_changes_the_key(tmp_path, common, other):
    usual = {"command": f"{USUAL} {common}"}
    assert request(tmp_path / "a", **usual).key != request(tmp_path / "b", **other or usual).key


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("__global__ void __launch_bounds__(max(1, 2), 1) scale(float*);", "nvcc.scale"),
        ("auto p = reinterpret_cast<void*>(&deep::gemm_impl<1, 2>);", "nvcc.gemm_impl"),
        ("", "nvcc.k"),
    ],
)
def test_a_build_is_named_after_its_kernel(tmp_path, source, name):
    assert name_of(request(tmp_path, source=source)) == name


def test_an_answer_stays_text_in_the_stand_ins_script():
    answer = Answer("nvcc", ("*) echo run",), 3, "$(echo run) '%s\\n\n", "`echo run`")
    script = ["/bin/sh", "-c", f'case "$*" in\n{answer.as_case}esac', "-"]
    said = subprocess.run([*script, *answer.arguments], capture_output=True, text=True)
    assert (said.returncode, said.stdout, said.stderr) == (3, answer.output, answer.errors)
    assert subprocess.run([*script, "other"]).returncode == 0
