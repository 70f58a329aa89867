"""A function's risks are judged over all the graphs of a replay, and stay few."""

import json

from kbundle.providers.captured.size_risks import SeenGraph, SeenSize, size_risks
from kbundle.recording.journal import entry


def graph(*sizes, function="f", file="main.py", given="float32"):
    return SeenGraph(function, file, 3, sizes, conditions=("gradients", given))


def static(value, name="x", dimension=0, **facts):
    return SeenSize(name, dimension, value, **facts)


def dynamic(value, name="x", dimension=0, *, is_declared=True, **facts):
    return SeenSize(name, dimension, value, symbol="s0", is_declared=is_declared, **facts)


def risks(*graphs):
    return [*size_risks([(json.loads(entry("graph", graph=g.to_json())), 1) for g in graphs])]


def names(*graphs):
    return [text.partition("]")[0].removeprefix("warning[") for text in risks(*graphs)]


def test_a_graph_at_size_one_from_another_process_removes_that_risk():
    assert names(graph(dynamic(5))) == ["never-size-one"]
    assert names(graph(dynamic(5)), graph(static(1))) == []
    assert "never-size-one" in names(graph(dynamic(5)), graph(static(1), function="g"))


def test_a_graph_at_size_one_under_other_conditions_leaves_the_risk():
    warm_up = graph(dynamic(5), given="bfloat16"), graph(static(1), given="bfloat16")
    (text,) = risks(*warm_up, graph(dynamic(5)))
    assert "f (with float32) was never called with dimension 0 of x at 1" in text


def test_the_advice_to_mark_a_size_names_its_equals_in_other_inputs():
    (text,) = risks(graph(static(4), static(4, "scales"), static(9, "table")))
    assert "(x, 0)` before the call, and do the same for dimension 0 of scales if" in text
    assert "table" not in text


def test_static_graphs_of_several_sizes_are_still_a_risk():
    (text,) = risks(graph(static(4)), graph(static(16)))
    assert "main.py:3: f was traced only with dimension 0 of x at 4, 16" in text


def test_a_size_that_turns_dynamic_by_itself_is_a_risk_even_after_size_one():
    assert names(graph(static(1)), graph(dynamic(5, is_declared=False))) == ["first-size"]


def test_a_size_is_at_risk_only_if_every_graph_refuses_it():
    odd, even = graph(dynamic(5, refused=(2, 4, 8))), graph(dynamic(4, refused=(3, 5)))
    assert names(odd, graph(static(1))) == ["size-range"]
    assert names(odd, even, graph(static(1))) == []


def test_a_fixed_length_of_tokens_is_named_and_a_fixed_width_of_floats_is_not():
    def seen(is_index):
        width = static(8, dimension=1, is_index=is_index)
        return graph(dynamic(5), width), graph(static(1), width)

    assert names(*seen(is_index=False)) == []
    (text,) = risks(*seen(is_index=True))
    assert "`torch._dynamo.mark_dynamic(x, 1)`" in text


def test_inputs_that_share_a_size_get_one_warning_with_one_call():
    (text,) = risks(graph(dynamic(5), static(8, dimension=1), dynamic(5, "mask")))
    assert text.endswith("`x = x.new_zeros(1, 8)`, and mask to match.")


def test_many_functions_are_summarised_with_the_programs_own_first():
    installed = [
        graph(static(4), function=f"f{n}", file="/a/site-packages/b.py") for n in range(20)
    ]
    first, _, _, rest = risks(*installed, graph(static(4), function="own"))
    assert "main.py:3: own was traced" in first
    assert "b.py:3: f10 (dimension 0 of x)" in rest
    assert rest.endswith("and 12 more.")
