"""Jaxpr traversal. It imports none of JAX's internals, so it works with every JAX version."""

import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any


def iterate_equations(jaxpr: Any) -> Iterator[Any]:
    """Yield every equation of `jaxpr`, including those of nested jaxprs."""
    return (equation for equation, _ in iterate_equations_with_repeats(jaxpr))


def iterate_equations_with_repeats(jaxpr: Any, repeats: int = 1) -> Iterator[tuple[Any, int]]:
    """Yield every equation of `jaxpr`, with `repeats` times the lengths of its enclosing scans."""
    for equation in jaxpr.eqns:
        yield equation, repeats
        trip_count = equation.params["length"] if equation.primitive.name == "scan" else 1
        for value in equation.params.values():
            for inner in value if type(value) is tuple else [value]:  # a tuple has the branches of a cond
                if hasattr(inner, "eqns"):
                    yield from iterate_equations_with_repeats(inner, repeats * trip_count)


def find_live_equations(jaxpr: Any) -> list[Any]:
    """Return the top-level equations that the outputs of `jaxpr` depend on, and those nested in them."""
    live_ids, live_equations = set(map(id, jaxpr.outvars)), []  # literals are not hashable
    for equation in reversed(jaxpr.eqns):
        if live_ids.intersection(map(id, equation.outvars)):
            live_ids.update(map(id, equation.invars))
            live_equations.append(equation)
    return list(iterate_equations(SimpleNamespace(eqns=live_equations)))


def get_operands(equation: Any) -> list[Any]:
    """Return the abstract values (shape and dtype) of the inputs of `equation`."""
    return [variable.aval for variable in equation.invars]


def get_result(equation: Any) -> Any:
    """Return the abstract value (shape and dtype) of the only output of `equation`."""
    return equation.outvars[0].aval


def count_multiply_adds(equation: Any) -> int:
    """Return the multiply-adds of a convolution or matrix product, and 0 for any other `equation`."""
    if equation.primitive.name == "conv_general_dilated":
        kernel = get_operands(equation)[1]
        term_count = kernel.size // kernel.shape[equation.params["dimension_numbers"].rhs_spec[0]]
    elif equation.primitive.name == "dot_general":
        (contracted, _), _ = equation.params["dimension_numbers"]
        term_count = math.prod(get_operands(equation)[0].shape[axis] for axis in contracted)
    else:
        return 0
    return term_count * get_result(equation).size
