import subprocess
import sys
from pathlib import Path

import pytest

from kbundle.compiler.languages import LANGUAGES
from kbundle.model.errors import RecipeError
from kbundle.model.recipe import Language, parse_recipe
from kbundle.model.source_info import SourceInfo

RECIPES = Path(__file__).parents[2] / "recipes"


class Assembly(Language):
    name = "asm"
    title = "assembly"
    suffixes = (".s",)


def parse(**table):
    document = {
        "targets": "sm_90",
        "compile": {"options": "--use_fast_math"},
        "kernels": {"k": {"entry": "k", **table}},
    }
    return parse_recipe(document, Path("kbundle.toml"), {**LANGUAGES, "asm": Assembly()})


def test_each_language_is_registered_under_its_own_name():
    assert [language.name for language in LANGUAGES.values()] == list(LANGUAGES)


def test_the_parser_takes_a_new_language_and_gives_it_only_its_own_keys():
    program = parse(source="k.s", language="asm").self_contained["k"].program
    assert (program.language, program.options) == ("asm", ())


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ({"source": "k.s"}, 'this is assembly. Set language = "asm".'),
        ({"source": "k.py"}, 'this is Python. Set language = "triton" or "cutile".'),
        ({"source": "k.s", "language": "asm", "defines": {}}, "is for CUDA C++, not asm."),
        ({"source": "k.s", "language": "asm", "entry": "*"}, "patterns are for CUDA C++ or PTX or"),
        ({"source": "k.cu", "signature": {"x": "i32"}}, "the compiler supplies CUDA C++ types."),
    ],
)
def test_what_belongs_to_another_language_is_refused_by_name(table, complaint):
    with pytest.raises(RecipeError) as error:
        parse(**table)
    assert complaint in str(error.value)


def test_a_pattern_has_kernels_only_once_its_source_is_described():
    parsed = parse(source="k.cu", entry="add_*")
    assert (list(parsed.self_contained), list(parsed.source_dependent)) == ([], ["k"])
    recipe = parsed.complete({"k": SourceInfo(entries=("add_f32", "add_i32"))})
    assert list(recipe.kernels) == ["add_f32", "add_i32"]


@pytest.mark.parametrize("example", ["llm", "triton", "cutile"])
def test_reading_a_recipe_imports_no_compiler(example):
    script = (
        "import sys; from kbundle.compiler.recipes import read_recipe; "
        "read_recipe(sys.argv[1]); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script, RECIPES / example], text=True)
    assert not {"cuda.bindings", "cuda.tile", "triton", "numpy", "elftools"} & set(modules.split())
