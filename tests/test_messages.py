"""Every warning has a name that docs/messages.md explains, and every error has a fix."""

import ast
import re
import warnings
from functools import cache

from kbundle.system.frames import warn
from tests.project import ROOT

PAGE = ROOT / "docs/messages.md"


@cache
def nodes():
    return [
        (f"{path.relative_to(ROOT)}:{node.lineno}", node)
        for path in sorted((ROOT / "kbundle").rglob("*.py"))
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call | ast.ClassDef)
    ]


def calls_of(*names):
    calls = ((place, node) for place, node in nodes() if isinstance(node, ast.Call))
    return [item for item in calls if ast.unparse(item[1].func).rpartition(".")[2] in names]


def error_classes():
    classes = [node for _, node in nodes() if isinstance(node, ast.ClassDef)]
    known = {"Error"}
    while more := {c.name for c in classes if known & {*map(ast.unparse, c.bases)}} - known:
        known |= more
    return known


def headings(section):
    body = PAGE.read_text().partition(f"\n## {section}\n")[2].partition("\n## ")[0]
    return re.findall(r"^### `?([\w-]+)`?$", body, re.MULTILINE)


def test_every_error_is_raised_with_a_fix():
    def has_fix(call):
        given = [*call.args, *(keyword.value for keyword in call.keywords)]
        return any(isinstance(value, ast.Starred) for value in given) or (
            len(given) > 1 and ast.unparse(given[1]) != "''"
        )

    # click has a UsageError too, which takes one message.
    found = calls_of("error", *error_classes())
    calls = [item for item in found if ast.unparse(item[1].func) != "click.UsageError"]
    assert len(calls) > 200
    assert not (bare := [place for place, call in calls if not has_fix(call)]), "\n".join(bare)


def test_python_is_given_no_warning_without_a_name():
    direct = [
        place
        for place, call in calls_of("warn", "warn_explicit")
        if ast.unparse(call.func).startswith("warnings.")
    ]
    assert [place.partition(":")[0] for place in direct] == ["kbundle/system/frames.py"]


def test_the_page_of_messages_explains_exactly_the_warnings_that_exist():
    first = (call.args[0] for _, call in calls_of("warning", "warn"))
    names = {name.value for name in first if isinstance(name, ast.Constant)}
    assert headings("Warnings") == sorted(names)


def test_the_page_of_messages_explains_every_public_error():
    import kbundle

    assert {name for name in kbundle.__all__ if name.endswith("Error")} <= {*headings("Errors")}


def test_the_filter_on_the_page_silences_only_the_warning_that_it_names():
    (example,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        exec(example, {})
        warn("kernel-compiled", "A kernel.")
        warn("graph-traced", "A graph.")
    assert [str(item.message) for item in shown] == ["kbundle: warning[graph-traced]: A graph."]
