"""Taking in the caller's rule: what it is called with, whether it keeps state, and what it computes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import pickle
import random
import re
import types
from collections import deque
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import partial_eval

from rvfs_jax import programs, reaching
from rvfs_jax.checks import CarryError, tracing
from rvfs_jax.protocol import Observation, as_arrays
from rvfs_jax.pytrees import PyTree, Static

_LAYER = re.compile(r"_*(layer|h|t|step|time|time_?step|)_*")
_MASK = re.compile(r"_*(.*(legal|mask|allowed|valid|avail).*|[lm]|)_*")

_MOST_CALLS = 256
"""For which a rule that writes to its attributes, or draws a number, is watched in case that matters."""


def _wants(
    parameter: inspect.Parameter, name: str, pattern: re.Pattern[str], blanks: tuple[Any, ...]
) -> bool:
    """For a parameter with a default: whether it stands for the layer or the mask, and is no setting."""
    is_blank = parameter.default is None or (type(parameter.default) is int and parameter.default in blanks)
    return parameter.name == name or (is_blank and bool(pattern.fullmatch(parameter.name)))


def ask(rule: Any, observation: Observation, layer: Array, mask: Any) -> Any:
    """What a policy or a rule does. A parameter with a default keeps it, unless its name asks otherwise."""
    parameters = list(inspect.signature(rule).parameters.values())
    if any(x.kind is x.VAR_POSITIONAL for x in parameters):
        return rule(observation, layer, mask)
    required = []
    named = {}
    unused = {"layer": layer, "legal": mask}
    for parameter in parameters[1:]:
        if parameter.kind is parameter.KEYWORD_ONLY:
            role = {"layer": "layer", "legal": "legal", "mask": "legal"}.get(parameter.name)
        elif parameter.default is parameter.empty:
            role = "legal" if parameter.name in ("legal", "mask") else next(iter(unused), None)
        elif _wants(parameter, "layer", _LAYER, (0,)) and "layer" in unused:
            role = "layer"
        else:
            role = "legal" if _wants(parameter, "legal", _MASK, ()) else None
        if role not in unused or parameter.kind is parameter.VAR_KEYWORD:
            continue
        if parameter.default is parameter.empty and parameter.kind is not parameter.KEYWORD_ONLY:
            required.append(unused.pop(role))
        else:
            named[parameter.name] = unused.pop(role)
    return rule(observation, *required, **named)


def has_carry(rule: Any) -> bool:
    return hasattr(rule, "initial_carry") and hasattr(rule, "step")


def first_carry(rule: Any) -> PyTree:
    """`initial_carry()` as arrays; `()` for one that has none."""
    carry = rule.initial_carry() if hasattr(rule, "initial_carry") else ()
    for leaf in jax.tree.leaves(carry):
        if not isinstance(leaf, Array | np.ndarray | np.generic | int | float):
            raise CarryError(
                f"initial_carry gives a {type(leaf).__name__}. Keep arrays and numbers in tuples, dicts or a "
                "NamedTuple, or register the class with jax.tree_util.register_dataclass."
            )
    return as_arrays(carry)


def check_form(carry: PyTree, first: PyTree, name: str) -> None:
    given, wanted = map(jax.tree.structure, (carry, first))
    if given != wanted:  # type: ignore[operator]
        raise CarryError(
            f"{name} must have the form that initial_carry gives: {wanted}, not {given}. Use the same "
            "containers at every step, with a number in place of any None."
        )


def ask_with(rule: Any, carry: PyTree, observation: Observation, layer: Array, mask: Any) -> tuple[Any, Any]:
    """`ask`, for one that may have a carry. It gives the next carry too."""
    if not has_carry(rule):
        return carry, ask(rule, observation, layer, mask)
    result = ask(functools.partial(rule.step, carry), observation, layer, mask)
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise CarryError(f"step must return (carry, action), not {jax.tree.structure(result)}.")
    check_form(result[0], carry, "step must return (carry, action), and its carry")
    return as_arrays(result[0]), result[1]


def settled(carry: PyTree, stepped: Any) -> PyTree:
    """A first carry in the shapes and dtypes of a `stepped` one, since a rule may begin with a bare 0."""

    def cast(first: Array, later: Any) -> Array:
        if first.shape not in ((), later.shape):
            raise ValueError(
                f"initial_carry gives an array of shape {first.shape}, which step returns with shape "
                f"{later.shape}. Keep one shape."
            )
        return jnp.broadcast_to(
            first if first.dtype == later.dtype else first.astype(later.dtype), later.shape
        )

    leaves, structure = jax.tree.flatten(as_arrays(carry))
    return jax.tree.unflatten(structure, map(cast, leaves, jax.tree.leaves(stepped)))


def _contents(value: Any) -> Any:
    """A copy of what can be written to in `value` itself; None if nothing can."""
    if isinstance(value, types.FunctionType):
        return reaching.globals_of(value)
    if isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):  # It is empty.
            return [value.cell_contents]
    if isinstance(value, dict | list | deque):
        return dict(value) if isinstance(value, dict) else list(value)
    return None


def _identities(contents: Any) -> list[int]:
    return list(map(id, contents.values() if isinstance(contents, dict) else contents))


def _undo(places: list[tuple[Any, Any]]) -> bool:
    """Put back what has been written to. Returns whether anything had been."""
    written = [
        (holder, held) for holder, held in places if _identities(_contents(holder)) != _identities(held)
    ]
    for holder, held in written:
        if isinstance(holder, types.FunctionType):
            holder.__globals__.update(held)
        elif isinstance(holder, types.CellType):
            (holder.cell_contents,) = held
        else:
            holder.clear()
            holder.update(held) if isinstance(holder, dict) else holder.extend(held)
    return bool(written)


def _generator_states(objects: list[Any]) -> bytes:
    own = [x for x in objects if isinstance(x, np.random.Generator | np.random.RandomState | random.Random)]
    return pickle.dumps([random.getstate(), np.random.get_state(), own])


def steady_trace(name: str, rule: Any, call: Callable[..., Any], *arguments: Any) -> tuple[Any, str]:
    """The jaxpr of `call`, which calls `rule`, and its digest. The rule is left as it was.

    Raises:
        ValueError: if the rule computes something else from one call to the next.
    """
    reaching.notice_changes(rule)
    objects = list(reaching.reachable(rule))
    places = [(x, held) for x in objects if (held := _contents(x)) is not None]
    generators = _generator_states(objects)

    def repeats(calls: int) -> bool:
        try:
            return all(programs.revision(call, *arguments) == first for _ in range(calls))
        except jax.errors.UnexpectedTracerError:
            return False

    try:
        with tracing(name, "observation"):
            program = programs.trace(call, *arguments)
            first = programs.digest(programs.operations(program))
            steady = repeats(1)
            if steady and (_undo(places) or _generator_states(objects) != generators):
                steady = repeats(_MOST_CALLS)
    finally:
        _undo(places)
    if not steady:
        raise ValueError(
            f"{name} keeps state or draws random numbers between calls, which JAX would freeze. To remember, "
            "such as an integral, give it initial_carry() and step(carry, observation, layer, legal=None), "
            "which returns (carry, action) and changes nothing else."
        )
    return program, first


class Frozen:
    """A rule as it was when it was given. It is called as `(params, carry, observation, layer, legal)`."""

    def __init__(
        self, name: str, rule: Any, call: Callable[..., Any], params: PyTree, carry: PyTree, *seen: PyTree
    ) -> None:
        program, self.digest = steady_trace(name, rule, call, params, carry, *seen)
        self.has_carry = has_carry(rule)
        self.carry = settled(carry, program.out_avals[:-1])  # the first
        arguments = params, self.carry, *seen
        if self.has_carry:
            program, digest = steady_trace(name, rule, call, *arguments)
            self.digest = programs.digest([digest, *jax.tree.leaves(self.carry)])
        self.constants = [x if isinstance(x, Array) else np.array(x) for x in program.consts]  # of its own
        # From JAX 0.11 a jaxpr holds its constants, which would keep old copies alive: see `notice_changes`.
        self.jaxpr = jax.make_jaxpr(functools.partial(jax.core.eval_jaxpr, program.jaxpr))(
            self.constants, *jax.tree.leaves(arguments)
        )
        self.identity = Static(rule), self.digest
        outputs = [True] * len(self.jaxpr.outvars)
        *_, self.reads_layer, self.reads_mask = partial_eval.dce_jaxpr(program.jaxpr, outputs)[1]

    def __call__(self, params: PyTree, carry: PyTree, *seen: PyTree) -> tuple[PyTree, Array]:
        arguments = jax.tree.leaves((params, settled(carry, self.carry), seen))
        *kept, action = map(jnp.asarray, jaxpr_as_fun(self.jaxpr)(*self.constants, *arguments))
        return jax.tree.unflatten(jax.tree.structure(self.carry), kept), action

    def __hash__(self) -> int:
        return hash(self.identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Frozen) and self.identity == other.identity
