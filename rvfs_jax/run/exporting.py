"""A policy as a program that needs JAX alone, or onnxruntime."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rvfs_jax import windows
from rvfs_jax.checks import check_count
from rvfs_jax.policies.base import Policy
from rvfs_jax.policies.inputs import arranged
from rvfs_jax.policies.mixture import Mixture
from rvfs_jax.protocol import Observation
from rvfs_jax.run.onnx import conversion
from rvfs_jax.run.storage import check_trained, write_to


def export(
    path: str | os.PathLike[str],
    policy: Policy | Mixture,
    observation: Observation,
    *,
    platforms: Sequence[str] = ("cpu", "cuda", "tpu"),
    batch: int | bool = False,
) -> None:
    """Write `policy`, its parameters and any code of the caller's included, as ONNX or through `jax.export`.

    A `path` that ends in `.onnx` gets ONNX, once it has acted as the policy does in onnxruntime. Its inputs
    are `observation` (or each leaf, by its name), `layer`, `legal` and `carry`, as far as the policy has
    them, and its outputs are `action` and `next_carry`. Each is one array, and a carry begins as zeros.

    Any other path gets a program for JAX.
    Where this package is not installed, `jax.export.deserialize(bytearray(data)).call(obs, layer, legal)`
    gives the action. `layer` is an int32, and `legal` is `[A]` booleans. A mixture takes one more
    argument, a uint32 that picks the member: draw it at random and keep it for a whole episode.
    For a task with no end there is no `layer`. For an action with parts `legal` is a tuple of masks, and for
    real actions there is none.
    A policy with memory takes its carry first, and gives `(carry, action)`, as its `step` does. A learnt
    policy's carry begins as zeros, whose shapes are the first of the program's `in_avals`.
    The program cannot raise, so it treats bad values as a policy does under `jit`.

    Args:
        path: the file to write.
        policy: a trained policy or a mixture.
        observation: one example, read for its structure. Dicts, lists and tuples are passed to the
            program as they are; an observation of any other class is passed as the list of its leaves,
            and so is such a carry.
        platforms: what a program for JAX must run on.
        batch: give every argument and the action a leading axis: of this size, or with True of any size.
    """
    check_trained(policy, "export")
    if not isinstance(batch, bool):
        check_count("batch", batch, 1 << 30)
    single = policy.members if isinstance(policy, Mixture) else policy
    if single.history_window and windows.is_window(observation):
        observation = observation["now"]
    leaves, structure = jax.tree.flatten(observation)
    spec = single.own_spec
    order = jax.tree.leaves(arranged(jax.tree.unflatten(structure, range(len(leaves))), single.own_names))
    if (shapes := [np.shape(leaves[i]) for i in order]) != [shape for shape, _ in spec]:
        raise ValueError(
            f"This policy takes an observation with leaves of shape {[shape for shape, _ in spec]}, not "
            f"{shapes}. Pass one result of env.observe."
        )
    given = [spec[i] for i in np.argsort(order)]
    typed = [jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype)) for shape, dtype in given]
    if Path(path).suffix.lower() == ".onnx":
        write_to(path, conversion.convert(policy, jax.tree.unflatten(structure, typed), observation, batch))
    else:
        write_to(path, _for_jax(policy, structure, typed, platforms, batch))


def _for_jax(
    policy: Policy | Mixture, structure: Any, typed: list[Any], platforms: Sequence[str], batch: int | bool
) -> bytes:
    """`typed` are the leaves of an observation of that `structure`."""
    if importlib.util.find_spec("flatbuffers") is None:
        raise ValueError("export needs flatbuffers. Install it with: pip install 'rvfs-jax[export]'")
    single = policy.members if isinstance(policy, Mixture) else policy
    masks = [jax.ShapeDtypeStruct((size,), bool) for size in single.kind.sizes]
    wanted = {
        "obs": jax.tree.unflatten(structure, typed) if _is_plain(structure) else typed,
        "layer": single.horizon and jax.ShapeDtypeStruct((), jnp.int32),
        "legal": single.kind.as_mask(masks),
        "seed": jax.ShapeDtypeStruct((), jnp.uint32) if isinstance(policy, Mixture) else None,
    }
    wanted = {name: x for name, x in wanted.items() if x is not None}

    carries, carry_structure = jax.tree.flatten(single.initial_carry())

    def as_given(leaves: list[Any]) -> Any:
        return jax.tree.unflatten(carry_structure, leaves) if _is_plain(carry_structure) else leaves

    def act(*arguments: Any) -> Any:
        x = dict(zip(wanted, arguments, strict=True))
        member = policy.for_episode(jax.random.key(x["seed"])) if isinstance(policy, Mixture) else policy
        carry = jax.tree.unflatten(carry_structure, jax.tree.leaves(x.get("carry")))
        seen = jax.tree.unflatten(structure, jax.tree.leaves(x["obs"]))
        carry, action = member.step(carry, seen, x.get("layer"), x.get("legal"))
        return (as_given(jax.tree.leaves(carry)), action) if single.has_memory else action

    if single.has_memory:
        wanted = {"carry": as_given(carries)} | wanted
        wanted["carry"], _ = jax.eval_shape(act, *wanted.values())  # A rule may begin with a bare 0.
    lead = jax.export.symbolic_shape("batch") if batch is True else (batch,) * bool(batch)
    arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((*lead, *x.shape), x.dtype), list(wanted.values())
    )
    program = jax.export.export(jax.jit(jax.vmap(act) if batch else act), platforms=platforms)(*arguments)
    return bytes(program.serialize())


def _is_plain(structure: Any) -> bool:
    """Whether a tree can be rebuilt without any class of the caller's."""
    node = structure.node_data()
    if node is not None and node[0] is dict and not all(isinstance(name, str) for name in node[1]):
        return False
    return node is None or (
        node[0] in (dict, list, tuple, type(None)) and all(map(_is_plain, structure.children()))
    )
