"""Warns of the sizes for which production would trace a graph that no workload made.

A function is judged by all its graphs together, from every process and workload of a replay.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kbundle.model.errors import listing
from kbundle.model.records import Record
from kbundle.model.warning import warning
from kbundle.recording.journal import Entries, of_kind

_MOST_IN_FULL = 3
"""How many functions get a warning of their own, for each kind of risk."""


@dataclass(frozen=True)
class SeenSize(Record):
    """One dimension of a tensor that a graph was given."""

    input: str
    dimension: int
    value: int
    is_index: bool = False
    """Whether the tensor holds integers or booleans, as tokens, positions and masks do."""
    symbol: str = ""
    """What the graph calls it, if it is dynamic."""
    is_declared: bool = False
    """Whether the program asked for it to be dynamic, so that it is from the first call on."""
    is_assumed_equal: bool = False
    """Whether the graph takes it for an earlier dimension of the tensor, which had its value."""
    refused: tuple[int, ...] = ()
    """Some of the values for which the graph's guards fail."""

    def __str__(self) -> str:
        return f"dimension {self.dimension} of {self.input}"


@dataclass(frozen=True)
class SeenGraph(Record):
    """A graph that a JIT traced, with the sizes of its inputs. Parameters are not among them."""

    function: str
    file: str
    line: int
    sizes: tuple[SeenSize, ...]
    buffer: str = ""
    """Describes a buffer that may be sized by a setting, as a KV cache is, if it reads one."""
    conditions: tuple[str, ...] = ()
    """What else the graph is held to, such as dtypes. It serves no call under other conditions."""

    @property
    def signature(self) -> tuple[object, ...]:
        """The function and its inputs. Tensors of another rank need graphs of their own."""
        inputs = ((size.input, size.dimension) for size in self.sizes)
        return self.file, self.line, self.function, *inputs


class _Dimension(NamedTuple):
    """One dimension of one input, as each of a function's graphs saw it."""

    graphs: Sequence[SeenGraph]
    place: int

    @property
    def seen(self) -> list[SeenSize]:
        return [graph.sizes[self.place] for graph in self.graphs]

    @property
    def dynamic(self) -> list[SeenSize]:
        return [size for size in self.seen if size.symbol]

    @property
    def static(self) -> list[int]:
        return sorted({size.value for size in self.seen if not size.symbol})

    @property
    def values(self) -> list[int]:
        return [size.value for size in self.seen]

    def __str__(self) -> str:
        return str(self.seen[0])

    def mark(self) -> str:
        """Say how to make it dynamic. torch refuses that unless its equals in other inputs are."""
        size = self.seen[0]
        others = (_Dimension(self.graphs, place) for place in range(len(self.graphs[0].sizes)))
        equals = [
            str(other)
            for other in others
            if other.seen[0].input != size.input and other.values == self.values
        ]
        advice = f"put `torch._dynamo.mark_dynamic({size.input}, {size.dimension})` before the call"
        if equals and max(self.values) > 1:
            advice += f", and do the same for {listing(equals)} if the sizes must match"
        return advice

    def call_with(self, value: int, *, alone: bool = False) -> str:
        """Say how to call the function with another size here, and in the inputs that follow it."""
        graph = next(graph for graph in self.graphs if graph.sizes[self.place].symbol)
        own = graph.sizes[self.place]
        tied = [own] if alone else [size for size in graph.sizes if size.symbol == own.symbol]
        shape = [value if s in tied else s.value for s in graph.sizes if s.input == own.input]
        others = listing(dict.fromkeys(s.input for s in tied if s.input != own.input), most=3)
        return (
            f"add a call to the workload with `{own.input} = {own.input}.new_zeros"
            f"({', '.join(map(str, shape))})`{f', and {others} to match' if others else ''}"
        )


_Finder = Callable[[list[_Dimension]], Iterator[tuple[_Dimension, str]]]
"""Yields each dimension of a function that has one kind of risk, with what to say of it."""


def size_risks(entries: Entries) -> Iterator[str]:
    seen = {SeenGraph.from_json(item["graph"]) for item in of_kind("graph", entries)}
    alike = defaultdict(list)
    for graph in sorted(_without_shared_conditions(seen), key=lambda g: (g.file, g.line, repr(g))):
        alike[graph.signature, graph.conditions].append(graph)
    functions = [[_Dimension(own, n) for n in range(len(own[0].sizes))] for own in alike.values()]
    yield from (warning("one-size", text) for text in _summary(_never_dynamic, functions))
    yield from (warning("first-size", text) for text in _summary(_static_at_first, functions))
    yield from (warning("never-size-one", text) for text in _summary(_never_one, functions))
    yield from (warning("size-range", text) for text in _summary(_refused, functions))
    yield from (warning("equal-sizes", text) for text in _summary(_equal_by_chance, functions))


def _without_shared_conditions(graphs: set[SeenGraph]) -> Iterator[SeenGraph]:
    """Keep only the conditions that tell a graph from the others of its function and inputs."""
    shared: dict[object, set[str]] = {}
    for graph in graphs:
        given = {*graph.conditions}
        shared[graph.signature] = shared.get(graph.signature, given) & given
    for graph in graphs:
        own = (text for text in graph.conditions if text not in shared[graph.signature])
        yield replace(graph, conditions=tuple(own))


def _summary(find: _Finder, functions: list[list[_Dimension]]) -> Iterator[str]:
    """Describe the first few functions that have a risk in full, and name the others."""
    found: dict[tuple[str, str, str], tuple[str, str, str]] = {}
    # Code in an installed package, and what follows a graph break, is harder to act on.
    for dimensions in sorted(filter(None, functions), key=lambda own: _remoteness(own[0])):
        if risks := [*find(dimensions)]:
            (dimension, text), *others = risks
            graph = dimension.graphs[0]
            place = f"{graph.file.rpartition('-packages/')[2]}:{graph.line}"
            if also := listing((str(other) for other, _ in others), most=3):
                text += f" The same risk is in {also}."
            when = f" (with {listing(graph.conditions, most=3)})" if graph.conditions else ""
            risk = f"{place}: {graph.function}{when}", str(dimension), text
            found.setdefault((graph.file, graph.function, str(dimension)), risk)
    risky = [*found.values()]
    yield from (f"{function} {text}" for function, _, text in risky[:_MOST_IN_FULL])
    if rest := [f"{function} ({dimension})" for function, dimension, _ in risky[_MOST_IN_FULL:]]:
        yield f"The same risk is in {listing(rest, most=6)}."


def _remoteness(dimension: _Dimension) -> tuple[bool, bool]:
    return dimension.seen[0].input.startswith("___"), "-packages/" in dimension.graphs[0].file


def _never_dynamic(dimensions: list[_Dimension]) -> Iterator[tuple[_Dimension, str]]:
    """Only dimensions that a request is likely to set count, since a model fixes most others."""
    is_all_static = not any(dimension.dynamic for dimension in dimensions)
    for dimension in dimensions:
        first = dimension.seen[0]
        is_likely = dimension.place == 0 or first.is_index or len(dimension.static) > 1
        if dimension.dynamic or not is_likely:
            continue
        if first.is_declared and not is_all_static and dimension.static != [1]:
            continue  # The graph's own code fixes it, as a product with a weight does.
        if first.is_declared and dimension.static == [1]:
            advice = "add a call to the workload in which it is 2 or more"
        elif first.is_declared:
            advice = "add a call at each of those sizes to the workload, since the code fixes it"
        elif dimension.static == [1]:
            advice = f"have the workload pass a size of 2 or more, and {dimension.mark()}"
        else:
            advice = dimension.mark()
        sizes = listing(map(str, dimension.static), most=6)
        text = f"was traced only with {dimension} at {sizes}, and any other size is a miss. "
        if buffer := dimension.graphs[0].buffer:
            text += (
                f"So is another size of a buffer, such as {buffer}, so give buffers the same "
                "sizes in the workload as in production. "
            )
        yield dimension, f"{text}If {dimension} varies in production, {advice}."


def _static_at_first(dimensions: list[_Dimension]) -> Iterator[tuple[_Dimension, str]]:
    for dimension in _distinct(dimensions):
        if dimension.static and not all(size.is_declared for size in dimension.dynamic):
            sizes = listing(map(str, dimension.static), most=6)
            text = (
                f"is traced for its first size alone, and {dimension} turns dynamic only at the "
                f"second. A process that starts with a size other than {sizes} misses. Warm up as "
                f"the workload does, or {dimension.mark()}."
            )
            yield dimension, text


def _never_one(dimensions: list[_Dimension]) -> Iterator[tuple[_Dimension, str]]:
    for dimension in _distinct(dimensions):
        if 1 not in dimension.static and any(s.symbol.isidentifier() for s in dimension.dynamic):
            text = (
                f"was never called with {dimension} at 1, for which torch traces another graph. "
                f"If production can pass that, {dimension.call_with(1)}."
            )
            yield dimension, text


def _refused(dimensions: list[_Dimension]) -> Iterator[tuple[_Dimension, str]]:
    for dimension in _distinct(dimensions):
        first, *others = dimension.dynamic
        refused = {*first.refused}.intersection(*(size.refused for size in others))
        refused -= {*dimension.static}
        if nearest := sorted(refused, key=lambda n: (abs(n - first.value), n)):
            examples = ", ".join(map(str, sorted(nearest[:3])))
            text = (
                f"was traced for only some values of {dimension}, and not for sizes such as "
                f"{examples}. If production can pass those, {dimension.call_with(nearest[0])}."
            )
            yield dimension, text


def _equal_by_chance(dimensions: list[_Dimension]) -> Iterator[tuple[_Dimension, str]]:
    for dimension in dimensions:
        if dimension.dynamic and all(size.is_assumed_equal for size in dimension.dynamic):
            value = dimension.dynamic[0].value
            text = (
                f"was traced only while {dimension} was equal to an earlier dimension, at {value}, "
                "and torch assumes that they stay equal. If they can differ in production, "
                f"{dimension.call_with(value + 1, alone=True)}."
            )
            yield dimension, text


def _distinct(dimensions: list[_Dimension]) -> list[_Dimension]:
    """Return the dynamic dimensions, without those that always share an earlier one's symbol."""
    first: dict[tuple[str, ...], _Dimension] = {}
    for dimension in dimensions:
        if dimension.dynamic:
            first.setdefault(tuple(size.symbol for size in dimension.seen), dimension)
    return [*first.values()]
