import pytest

from kbundle.compiler.cuda import precompiled, toolkit
from kbundle.compiler.jobs import Unit
from kbundle.compiler.source_files import SourceFiles
from kbundle.model.recipe import Program
from kbundle.model.targets import Target

CUB = "cub/block/block_reduce.cuh"


@pytest.fixture
def hoisted(project):
    def hoisted(source, macros=("THREADS",), **headers):
        project.write({"k.cu": source, **{f"include/{n}.h": t for n, t in headers.items()}})
        program = Program("k.cu", "", "cuda", include=("include",))
        unit = Unit(program, dict.fromkeys(macros, 1), Target(90))
        folders = (toolkit.STAND_INS, *toolkit.find_nvrtc().include)
        return precompiled.hoistable(unit, SourceFiles(project.folder).read, folders)

    return hoisted


def test_opening_includes_are_followed_through_the_users_headers(hoisted):
    source = '/* a\n b */ #include <cstdint> // c\n#include "all.h"\n#include "more.h"\n'
    only_includes = "#pragma once\n#include <cuda_fp16.h>\n"
    guarded = f"#ifndef MORE_H\n#define MORE_H\n#include <{CUB}>\nint x;\n#include <mma.h>\n#endif"
    assert hoisted(source, all=only_includes, more=guarded) == ["cstdint", "cuda_fp16.h", CUB]


@pytest.mark.parametrize(
    "source",
    [
        f"#define CUB_WRAPPED_NAMESPACE mine\n#include <{CUB}>",
        f"#if THREADS > 32\n#include <{CUB}>\n#endif",
        f'#include "config.h"\n#include <{CUB}>',
        f"// a comment that goes on \\\n#include <{CUB}>",
        "#include <cstdint>",
    ],
)
def test_header_after_anything_else_or_not_worth_it_is_left_in_place(hoisted, source):
    assert hoisted(source, config="#define WIDTH THREADS") == []


@pytest.mark.parametrize("macro", ["NDEBUG", "CUB_DEBUG_ALL", "__CUDA_NO_HALF_OPERATORS__"])
def test_sweep_of_a_macro_that_the_toolkit_reads_is_not_precompiled(hoisted, macro):
    assert hoisted(f"#include <{CUB}>", macros=("THREADS", macro)) == []


@pytest.mark.heavy
def test_users_copy_of_a_toolkit_header_is_read_after_the_swept_macros(bench):
    source = "#include <type_traits>\n__global__ void k(int* x) { *x = SEEN; }"
    mine = "#ifndef SEEN\n#ifdef N\n#define SEEN 1\n#endif\n#endif\n"
    mine += "#include_next <cuda/std/type_traits>"
    headers = {"include/cuda/std/type_traits": mine}
    assert not bench(source, "k", macros={"N": 1}, headers=headers, include=("include",)).rejected
