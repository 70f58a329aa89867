import contextlib
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kbundle.model.errors import ArgumentError, RecipeError
from kbundle.model.expressions import Expression

VALUES = {
    "N": 128,
    "T": "half",
    "n": 1000,
    "bias": None,
    "x.shape": (8, 4096),
    "x.strides": (4096, 1),
    "x.size": 32768,
    "x.dtype": "float16",
    "x.alignment": 16,
    "sm": 90,
    "sm_count": 132,
}
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


def parse(text):
    return Expression.parse(text, "kernels.k.grid[0]", ["N", "T"], ["n", "x", "bias"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cdiv(n, N)", 8),
        ("pow2(n) + pow2(1024) + pow2(0)", 2049),
        ("min(n, 2 * sm_count, 999)", 264),
        ("x.shape[-1] // x.strides[0] + x.size % 5", 4),
        ("4 if sm >= 90 and not N < 64 else 2", 4),
        ("64 < N <= 128 < n", True),
        ("64 < N < 100", False),
        ("aligned(x, 16) and not aligned(x, N)", True),
        ("ctype(x) == T and ctype(x) == '__half' and 'fp16' == ctype(x)", True),
        ("ctype(x) != 'half'", False),
        ("ctype(x) in ('float', 'half')", True),
        ("N not in [64, 128]", False),
        ("bias is None", True),
        ("(1 << 4 | 1) & 255", 17),
        ("true and -N", -128),
        ("n > 2000 and 1 // 0", False),
    ],
)
def test_expressions_mean_what_python_means(text, expected):
    assert parse(text)(VALUES) == expected


def test_an_expression_knows_what_it_reads():
    reads = parse("x.shape[0] * n + aligned(x, N) + (ctype(x) == T)").reads
    assert reads == {"x.shape", "x.alignment", "x.dtype", "n", "N", "T"}


def test_spacing_does_not_change_an_expression():
    assert parse(" cdiv( n,\n N )") == parse("cdiv(n, N)")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("nn", "unknown name 'nn'. Did you mean 'n'?"),
        ("ceil(n)", "unknown function 'ceil'"),
        ("cdiv(n)", "Write cdiv(a, b)"),
        ("N.size", "'N' is not an argument"),
        ("n > 1 && N > 1", "write `and`"),
        ("x.__class__", "is not allowed"),
        ("__import__('os')", "unknown function"),
        ("[n for n in x]", "is not allowed"),
        ("lambda: 1", "is not allowed"),
        ("f'{n}'", "is not allowed"),
        ("1+" * 2000 + "1", "the limit is 2000"),
        ("-" * 200 + "1", "nests deeper"),
        ("", "cannot parse"),
    ],
)
def test_text_outside_the_language_is_refused_with_its_place(text, complaint):
    with pytest.raises(RecipeError, match=r"^kernels\.k\.grid\[0\]: .*" + re.escape(complaint)):
        parse(text)


@pytest.mark.parametrize(
    "text",
    [
        "9 ** 9 ** 9",
        "1 << n * n",
        "T * 10 ** 12",
        "'%999999999d' % 1",
        "(2 ** 200) ** 200",
        "n // 0",
        "x.shape[2]",
        "bias.size",
        "(-1) ** 0.5",
    ],
)
def test_an_evaluation_that_would_fail_or_run_away_raises(text):
    with pytest.raises(ArgumentError, match=r"kernels\.k\.grid\[0\]"):
        parse(text)(VALUES)


_ATOMS = st.sampled_from(
    ["n", "N", "T", "x", "x.size", "x.shape[1]", "ctype(x)", "0", "2.5", "1e308"]
)
_OPERATORS = ["+", "-", "*", "/", "//", "%", "**", "<<", "&", "<", "==", "and", "or"]
_TREES = st.recursive(
    _ATOMS,
    lambda part: st.one_of(
        st.builds("({} {} {})".format, part, st.sampled_from(_OPERATORS), part),
        st.builds("{}({}, {})".format, st.sampled_from(["cdiv", "max", "aligned"]), part, part),
        st.builds("pow2({})".format, part),
    ),
)


@seeded
@given(_TREES | st.text(max_size=30))
def test_any_text_is_refused_or_has_a_canonical_form_that_means_the_same(text):
    def outcome(expression):
        with contextlib.suppress(ArgumentError):
            return repr(expression(VALUES))

    try:
        expression = parse(text)
    except RecipeError:
        return
    assert outcome(parse(expression.text)) == outcome(expression)
