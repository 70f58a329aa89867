import re

import pytest

from kbundle.model.errors import RecipeError
from kbundle.model.recipe.options import Flags, parse_options
from kbundle.model.recipe.settings import Setting


def parse(*words):
    return parse_options(Setting(list(words), "kbundle.toml"))


@pytest.mark.parametrize(
    ("words", "option"),
    [
        (["-std=c++17"], "--std=c++17"),
        (["--std", "c++17"], "--std=c++17"),
        (["-std c++17"], "--std=c++17"),
        (["-use_fast_math"], "--use_fast_math"),
        (["-lineinfo"], "--generate-line-info"),
        (["-Xptxas", "-v"], "--ptxas-options=-v"),
        (["-Xptxas -dlcm=ca"], "--ptxas-options=-dlcm=ca"),
        (["-maxrregcount", "64"], "--maxrregcount=64"),
        (["--expt-extended-lambda"], "--extended-lambda"),
        (["-U__CUDA_NO_HALF_OPERATORS__"], "--undefine-macro=__CUDA_NO_HALF_OPERATORS__"),
        (["-Ofc=max"], "--Ofast-compile=max"),
        (["--a-flag-of-the-future"], "--a-flag-of-the-future"),
    ],
)
def test_spellings_of_a_flag_become_one(words, option):
    assert parse(*words) == Flags(options=[option])


def test_flags_for_host_code_are_dropped_with_their_values():
    words = "-O3 -g -Xcompiler -fPIC -lcublas -L /lib -x cu -m64 -shared -rdc=false -Wall -t 4"
    assert parse(words) == parse(*words.split()) == Flags()


def test_includes_and_macros_are_taken_out_of_the_options():
    flags = parse("-Ia/./b", "-I", "c d", "-isystem e", "-DA", "-D", "B=long long", "-DF(x)=x + 1")
    assert (flags.options, flags.include) == ([], ["a/b", "c d", "e"])
    assert flags.defines == {"A": "1", "B": "long long", "F(x)": "x + 1"}


def test_system_folders_are_searched_last_as_under_nvcc():
    assert parse("-isystem a", "-Ia", "-Ib", "-isystem=c", "-Id").include == ["b", "d", "a", "c"]


def test_commas_part_macros_but_not_their_values():
    defines = parse("-DX=1,Y=2,Z", "-DT=pair<int,int>", "-DSIZES=1,2", "-DF(a,b)=a").defines
    assert [*defines.values()] == ["1", "2", "1", "pair<int,int>", "1,2", "a"]


def test_host_flags_that_reach_device_code_are_followed_or_refused():
    flags = parse("-Xcompiler", "-fPIC,-DX=2,-I,a", "-Xcompiler=-Ib", "-Ic")
    assert (flags.options, flags.include, flags.defines) == ([], ["a", "b", "c"], {"X": "2"})
    with pytest.raises(RecipeError, match="changes types in device code too"):
        parse("-Xcompiler=-Wall,-funsigned-char")


def test_host_flags_come_first_as_under_nvcc():
    flags = parse("-Ia", "-DX=2", "-DY", "-Xcompiler=-Ib,-DX=1,-UY,-Wp,-DZ")
    assert (flags.include, flags.defines) == (["b", "a"], {"X": "2", "Y": "1", "Z": "1"})


@pytest.mark.parametrize(
    "flags",
    [
        "-fPIC,-O3,-g,-Wall,-Wno-psabi,-Werror=return-type",
        '"-fno-strict-aliasing -fvisibility=hidden -mtune=native"',
        "-Wl,-rpath,/opt/lib,-fPIC",
        "-std=c++17,-rdynamic,-fdiagnostics-color=always,",
    ],
)
def test_harmless_host_flags_are_dropped(flags):
    assert parse("-Xcompiler=-w", f"--compiler-options={flags}") == Flags()


@pytest.mark.parametrize(
    "flag",
    [
        *("-imacros", "-iquote", "-iquotea", "-idirafter", "-nostdinc", "-undef", "--sysroot=/a"),
        *("-ffast-math", "-Ofast", "-march=native", "-mavx2", "-m32", "-fno-exceptions", "@flags"),
        *(
            "-std=c++20",
            "-fexec-charset=latin1",
            "-fmacro-prefix-map=a=b",
            "-fa-flag-of-the-future",
        ),
    ],
)
@pytest.mark.parametrize("before", ["-fPIC", "-Wp", "-Xpreprocessor"])
def test_any_other_host_flag_is_refused_by_name(flag, before):
    with pytest.raises(RecipeError, match=re.escape(f"-Xcompiler {flag} is not supported")):
        parse(f"-Xcompiler={before},{flag},a")


@pytest.mark.parametrize(
    ("words", "defines"),
    [
        ("-Xcompiler=-fopenmp", {"_OPENMP": "201511", "_REENTRANT": "1"}),
        ("-pthread", {"_REENTRANT": "1"}),
        ("-Xcompiler=-Wl,-z,now,-DX", {"X": "1"}),
        ("--default-stream per-thread", {"CUDA_API_PER_THREAD_DEFAULT_STREAM": "1"}),
        ("--default-stream legacy", {}),
    ],
)
def test_a_flag_for_the_host_still_defines_its_macros(words, defines):
    assert parse(words) == Flags(defines=defines)


def test_undefining_takes_back_an_earlier_definition():
    assert parse("-DA -DB -UA") == Flags(defines={"B": "1"})


@pytest.mark.parametrize(
    ("word", "fix"),
    [
        ("-arch=sm_80", "-arch=sm_80 is not supported. List the architectures in `targets`"),
        ("-gencode arch=compute_80,code=sm_80", "-gencode is not supported"),
        ("-rdc=true", "-rdc=true is not supported. A module must be complete"),
        ("-lto", "-lto is not supported"),
        ("--ptx", "kbundle chooses the output itself"),
        ("-include config.h", "Put an #include at the top"),
        ("--options-file=flags.txt", "List that file's flags here"),
        ("-Xcudafe --unsigned_chars", "-Xcudafe --unsigned_chars is not supported"),
        ("kernel.cu", "'kernel.cu' is not a flag"),
        ("-I", "-I needs a value"),
        ("--std=", "Write --std=VALUE"),
        ("-D3x=1", "'3x' is not a macro's name"),
        ("-I 'open", "quotation"),
    ],
)
def test_flag_that_cannot_work_is_refused_with_the_fix(word, fix):
    with pytest.raises(RecipeError, match=fix):
        parse(word)
