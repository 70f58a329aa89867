"""Computes a launch's geometry from the recipe's expressions and the call's overrides."""

from kbundle.model.code import Dim3, Function
from kbundle.model.expressions import Expression, Values
from kbundle.model.requests import Overrides
from kbundle.model.rules import Rules
from kbundle.runtime.devices.geometry import ONE, Geometry


def geometry_of(rules: Rules, sizes: Overrides, values: Values, function: Function) -> Geometry:
    grid, block, shared = sizes
    grid = grid or _extents(rules.grid, values)
    block = block or _extents(rules.block, values) or function.block
    if shared is None:
        shared = _extent(rules.shared, values) if rules.shared else 0
    cluster = _extents(rules.cluster, values) or function.cluster
    x, y, z = grid or cluster or ONE
    return Geometry(
        grid=(x * function.grid_scale, y, z),
        block=block or ONE,
        shared=shared + function.dynamic_shared,
        cluster=None if cluster == ONE and not function.needs_cluster else cluster,
        cooperative=rules.cooperative,
        dependent=rules.dependent_launch,
        counts_clusters=function.counts_clusters,
        unspecified=tuple(name for name, given in [("grid", grid), ("block", block)] if not given),
    )


def _extents(expressions: tuple[Expression, ...], values: Values) -> Dim3 | None:
    if not expressions:
        return None
    x, y, z = [*(_extent(expression, values) for expression in expressions), 1, 1][:3]
    return x, y, z


def _extent(expression: Expression, values: Values) -> int:
    value = expression(values)
    if not isinstance(value, (int, float)) or value < 0 or value % 1 != 0:
        raise expression.failure(values, f"must be a whole number, 0 or more, but is {value!r}")
    return int(value)
