"""No captured candidate serves a call of which it assumes anything false."""

from hypothesis import given, settings
from hypothesis import strategies as st

from kbundle.model.definitions import Definitions
from kbundle.model.specializations import Constant, Group, Passed, Specialization
from kbundle.model.targets import Target

integers = st.sampled_from([0, 1, 2, 15, 16, 17, 32, -1, -16, 1 << 31, (1 << 31) + 1])
leaves = st.one_of(
    st.tuples(st.just("integer"), integers),
    st.tuples(st.sampled_from(["*fp16", "*fp32"]), st.sampled_from([256, 258, 272])),
    st.tuples(st.just("constant"), st.sampled_from([1, 1.0, True, 16, None])),
)


def bound(kind, value):
    """What Triton's binder makes of a value."""
    if kind == "constant":
        return Constant(value)
    name = kind if kind != "integer" else "i32" if value < 1 << 31 else "i64"
    return Passed(name, 1 if value % 16 else 16, is_one=value == 1)


def specialization(values, warps):
    first, *rest = (bound(*value) for value in values)
    arguments = {"a": first, "b": Group(tuple(rest))}
    return Specialization("jit", Target(90), Definitions(""), "k", arguments, {"num_warps": warps})


def holds(assumed, kind, value):
    if isinstance(assumed, Constant) or kind == "constant":
        return kind == "constant" and repr(assumed) == repr(Constant(value))
    fits = assumed.type == bound(kind, value).type and value % assumed.multiple_of == 0
    return fits and (value == 1 or not assumed.is_one)


@st.composite
def calls(draw):
    """A recorded call, and one that is mostly like it."""
    recorded = draw(st.lists(leaves, min_size=1, max_size=4))
    like = (
        st.just(item) | leaves.filter(lambda x, k=item[0]: x[0] == k) | leaves for item in recorded
    )
    return recorded, [draw(choice) for choice in like]


@settings(max_examples=500, derandomize=True, deadline=None)
@given(calls(), st.booleans(), st.sampled_from([8, 8, 8, 2]))
def test_a_candidate_serves_exactly_the_calls_of_which_all_that_it_assumes_is_true(
    pair, generic, warps
):
    recorded, called = pair
    shipped = specialization(recorded, 8)
    stored = (shipped.generic() if generic else shipped).to_json()
    shipped = Specialization.from_json(stored, shipped.definitions, 90)
    truths = [
        holds(leaf, *value) for (_, leaf), value in zip(shipped.leaves(), called, strict=True)
    ]
    assert shipped.serves(specialization(called, warps)) == (all(truths) and warps == 8)
