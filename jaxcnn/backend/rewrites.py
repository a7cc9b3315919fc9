"""Replace selected primitives in a traced function, at any nesting depth."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.extend import core

from jaxcnn.backend.jaxprs import get_operands

Rule = Callable[[core.JaxprEqn], Callable[..., jax.Array] | None]
"""Maps an equation to a replacement function of its operands, or to None to keep the equation."""

Rules = Mapping[core.Primitive, Rule]


def apply_rules(function: Callable[..., Any], rules: Rules) -> Callable[..., Any]:
    """Return `function` with `rules` applied, also inside `jit`, `scan`, `cond`, `remat` and `custom_jvp`."""

    @functools.wraps(function)
    def call_rewritten(*args: Any, **kwargs: Any) -> Any:
        # Closing over the arguments keeps the static ones static.
        jaxpr, shapes = jax.make_jaxpr(lambda: function(*args, **kwargs), return_shape=True)()
        outputs = core.jaxpr_as_fun(_rewrite_jaxprs(jaxpr, rules, {}))()
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return call_rewritten


def _rewrite_jaxprs(value: Any, rules: Rules, trace_cache: dict[Any, Any]) -> Any:
    if isinstance(value, core.Jaxpr):
        return value.replace(eqns=[_rewrite_equation(eqn, rules, trace_cache) for eqn in value.eqns])
    if isinstance(value, core.ClosedJaxpr):  # a class of its own before jax 0.12
        return value.replace(jaxpr=_rewrite_jaxprs(value.jaxpr, rules, trace_cache))
    if type(value) is tuple:  # the branches of a cond
        return tuple(_rewrite_jaxprs(item, rules, trace_cache) for item in value)
    return value


def _rewrite_equation(equation: core.JaxprEqn, rules: Rules, trace_cache: dict[Any, Any]) -> core.JaxprEqn:
    rule = rules.get(equation.primitive)
    replacement = rule(equation) if rule and _has_unsharded_types(equation) else None
    if replacement is None:
        if not any(True for _ in core.jaxprs_in_params(equation.params)):
            return equation
        params = {name: _rewrite_jaxprs(item, rules, trace_cache) for name, item in equation.params.items()}
        return equation.replace(params=params)
    signature = equation.primitive, tuple(equation.params.items()), tuple(get_operands(equation))
    if signature not in trace_cache:  # identical layers are traced and lowered once
        # The user's strict promotion settings apply only to the user's code, which is already traced.
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            (trace_cache[signature],) = jax.make_jaxpr(jax.jit(replacement))(*get_operands(equation)).eqns
    call = trace_cache[signature]
    return call.replace(invars=equation.invars, outvars=equation.outvars, source_info=equation.source_info)


def _has_unsharded_types(equation: core.JaxprEqn) -> bool:
    """Under `shard_map` or explicit sharding, types carry mesh axes, which the rules do not support."""
    meshes = [operand.sharding.mesh for operand in get_operands(equation)]
    return all(mesh.empty or mesh.are_all_axes_auto for mesh in meshes)
