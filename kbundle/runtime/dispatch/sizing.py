"""A launch's geometry, from the recipe's expressions and the call's own sizes."""

from kbundle.model.code import Dim3, Function
from kbundle.model.expressions import Expression, Values
from kbundle.model.requests import Request
from kbundle.model.rules import Rules
from kbundle.runtime.devices.geometry import ONE, Geometry


def geometry_of(rules: Rules, request: Request, values: Values, function: Function) -> Geometry:
    grid = request.grid or extents(rules.grid, values)
    block = request.block or extents(rules.block, values) or function.block
    shared = request.shared
    if shared is None:
        shared = _extent(rules.shared, values) if rules.shared else 0
    cluster = extents(rules.cluster, values) or function.cluster
    return Geometry(
        scaled(grid or cluster or ONE, function),
        block or ONE,
        shared + function.dynamic_shared,
        None if cluster == ONE else cluster,
        rules.cooperative,
        rules.dependent_launch,
        () if grid and block else ("block",) if grid else ("grid",) if block else ("grid", "block"),
    )


def scaled(grid: Dim3, function: Function) -> Dim3:
    return grid if function.grid_scale == 1 else (grid[0] * function.grid_scale, grid[1], grid[2])


def extents(expressions: tuple[Expression, ...], values: Values) -> Dim3 | None:
    if not (count := len(expressions)):
        return None
    return (
        _extent(expressions[0], values),
        _extent(expressions[1], values) if count > 1 else 1,
        _extent(expressions[2], values) if count > 2 else 1,
    )


def _extent(expression: Expression, values: Values) -> int:
    value = expression(values)
    if not isinstance(value, (int, float)) or value < 0 or value % 1 != 0:
        raise expression.failure(values, f"must be a whole number, 0 or more, but is {value!r}")
    return int(value)
