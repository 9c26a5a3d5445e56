"""Policy files: safetensors, whose metadata says how the arrays make a policy."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
from collections.abc import Iterator, Sequence, Sized
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from rvfs_jax.policies.action_values import ActionValues
from rvfs_jax.policies.actor import Actor
from rvfs_jax.policies.base import Constant, Policy
from rvfs_jax.policies.decoder import DecoderPolicies
from rvfs_jax.policies.finite import FinitePolicies, GreedyMembers
from rvfs_jax.policies.linear import Linear
from rvfs_jax.policies.lookahead import Lookahead
from rvfs_jax.policies.mixture import Mixture
from rvfs_jax.policies.nearest import Nearest
from rvfs_jax.policies.neural import Neural
from rvfs_jax.policies.planner import Planner
from rvfs_jax.policies.projected import Projected
from rvfs_jax.policies.rule import Rule
from rvfs_jax.pytrees import Bundle
from rvfs_jax.rules import has_carry
from rvfs_jax.run import codec
from rvfs_jax.run.files import check_version, write_whole
from rvfs_jax.run.folder import POLICY

VERSION = 8
"""Version 2 adds `points`; 3 `names`; 4 parts, `bounds` and a horizon of null; 5 an actor's `ramp`; 6
`masked`, a rule's keywords, and the points of parts; 7 memory; and 8 mixed actions, and an actor's `caution`.

A policy is written as the lowest that holds it, for older code.
"""

_ENTRY = "rvfs-jax policy"

FAMILIES: dict[str, type] = {
    "action_values": ActionValues,
    "actor": Actor,
    "constant": Constant,
    "decoder": DecoderPolicies,
    "finite": FinitePolicies,
    "greedy": GreedyMembers,
    "linear": Linear,
    "nearest": Nearest,
    "neural": Neural,
    "projected": Projected,
    "rule": Rule,
}
"""The only classes that a file can make `load` build. These names and their fields are part of the format."""

_ALIASES = {"members": ("members", "q_class")}
"""Where else than under its own name an algorithm may hold a family's code."""


def save(path: str | os.PathLike[str], policy: Policy | Mixture) -> None:
    """Write a trained policy or a mixture. The file appears whole or not at all.

    The caller's own code in a policy, such as a feature map, is not stored: `load` takes it from `like`.
    """
    check_trained(policy, "save")
    described = content(policy)
    skeleton, arrays = codec.encode(described.pop("held"))
    header = described | {"skeleton": skeleton, "dtypes": [array.dtype.name for array in arrays]}
    # Safetensors' NumPy reader knows no bfloat16 or float8, so those go as integers of their width.
    arrays = [np.array(a.view(f"u{a.itemsize}") if a.dtype.kind == "V" else a, order="C") for a in arrays]
    text = json.dumps(header)
    metadata = {_ENTRY: text, "sha256": _checksum(text, arrays)}
    write_to(path, _in_order(safetensors.numpy.save({str(i): a for i, a in enumerate(arrays)}, metadata)))


def content(policy: Policy | Mixture) -> dict[str, Any]:
    """What a file holds of a policy: JSON, but for the arrays under `held`."""
    single = policy.members if isinstance(policy, Mixture) else policy
    weights = policy.weights if isinstance(policy, Mixture) else None
    points = {name: x for name in ("points", "bounds") if (x := getattr(single, name)) is not None}
    return {
        "version": _version(single),
        **({"names": single.names} if single.names else {}),
        **({"masked": True} if single.masked else {}),
        **({"history_window": single.history_window} if single.history_window else {}),
        **({"action_form": single.action_form} if single.action_form else {}),
        "family": _describe(single.family.value),
        "horizon": single.horizon,
        "num_actions": single.num_actions,
        "spec": single.spec,
        "held": {"params": single.params, "weights": weights, **points},
    }


def from_content(stored: dict[str, Any], like: Any, origin: Path | str) -> Any:
    """The reverse of `content`. `like` is as for `load`, and an error names the `origin`."""
    held = stored["held"]
    policy = Policy(
        family=Bundle(_rebuild(origin, stored["family"], like)),
        params=held["params"],
        horizon=stored["horizon"],
        num_actions=_tuples(stored["num_actions"]),
        spec=_tuples(stored["spec"]),
        points=held.get("points"),
        names=_tuples(stored.get("names")),
        bounds=held.get("bounds"),
        masked=stored.get("masked", False),
        history_window=stored.get("history_window", 0),
        action_form=_tuples(stored.get("action_form")),
    )
    return policy if held["weights"] is None else Mixture(policy, held["weights"])


def _version(policy: Policy) -> int:
    family = policy.family.value
    has_keywords = isinstance(family, Rule) and (family.keywords or isinstance(policy.params, dict))
    if policy.action_form or (isinstance(family, Actor) and "caution" in policy.params):
        return 8
    if policy.has_memory:
        return 7
    if policy.masked or has_keywords or (policy.points is not None and not policy.kind.single):
        return 6
    if isinstance(family, Actor) and "ramp" in policy.params:
        return 5
    if not policy.kind.single or policy.horizon is None:
        return 4
    if policy.names:
        return 3
    return 1 if policy.points is None else 2


def _in_order(data: bytes) -> bytes:
    """Safetensors writes its metadata in a random order. Sorted, one policy always gives the same bytes."""
    size = int.from_bytes(data[:8], "little")
    header = json.dumps(json.loads(data[8 : 8 + size]), sort_keys=True, separators=(",", ":")).encode()
    return data[:8] + header.ljust(size) + data[8 + size :]


def load(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Read what `save` wrote, or the policy of a run folder. No code in the file is run.

    Args:
        path: the file, or a run folder.
        like: needed only if the policy holds the caller's own code (a feature map, a network, a rule,
            decoders or a policy class). Give whichever is at hand: the algorithm that was trained, its value
            or policy class, a policy made with them, or that code itself.

    Raises:
        ValueError: if the file is missing, damaged or too new, or `like` lacks the code.
    """
    path = Path(path) / POLICY if Path(path).is_dir() else Path(path)
    header, arrays = _read(path)
    arrays = [array.view(np.dtype(dtype)) for array, dtype in zip(arrays, header["dtypes"], strict=True)]
    return from_content(header | {"held": codec.decode(header["skeleton"], arrays)}, like, path)


def holds_rule(path: Path) -> bool:
    return _read(path / POLICY if path.is_dir() else path)[0]["family"].get("name") == "rule"


def is_whole(path: Path) -> bool:
    try:
        _read(path)
    except ValueError:
        return False
    return True


def check_trained(policy: Any, verb: str) -> None:
    if isinstance(policy, Planner | Lookahead):
        raise ValueError(
            f"A planner runs the simulator, which no file holds. You can {verb} result.policy, "
            "and make a planner from that with rvfs.lookahead."
        )
    if not isinstance(policy, Policy | Mixture):
        raise ValueError(
            f"{verb} takes a path and then a trained policy such as result.policy, "
            f"not a {type(policy).__name__}. A rule becomes one when train(baseline=rule) gives it back."
        )


def write_to(path: str | os.PathLike[str], data: bytes) -> None:
    path = Path(path)
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Give the path of a file in it.")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, data)


def _checksum(text: str, arrays: Sequence[np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for array in arrays:
        digest.update(f"{array.dtype.name}{array.shape}".encode())
        digest.update(codec.raw(array).data)
    return digest.hexdigest()


def _read(path: Path) -> tuple[dict[str, Any], list[np.ndarray]]:
    if not path.is_file():
        raise ValueError(f"There is no policy file {path}. Give a file that save wrote, or a finished run.")
    remedy = "Restore it from a copy, or save the policy again."
    try:
        tensors = safetensors.numpy.load(data := path.read_bytes())  # It opens only paths that are UTF-8.
        metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]
        header = dict(json.loads(metadata[_ENTRY]))
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not an rvfs-jax policy file. {remedy}") from error
    check_version(path, header.get("version"), VERSION)
    arrays = [tensors[str(i)] for i in range(len(tensors)) if str(i) in tensors]
    if metadata.get("sha256") != _checksum(metadata[_ENTRY], arrays):
        raise ValueError(f"{path} is damaged: its checksum does not match. {remedy}")
    return header, arrays


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _is_data(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_data, value))
    return value is None or isinstance(value, bool | int | float | str)


def _count(code: Any) -> int | None:
    return len(code) if isinstance(code, Sized) and not has_carry(code) else None


def _describe(family: Any) -> dict[str, Any]:
    """A built-in family's name, its plain fields, and which fields are code; else the name of its class."""
    name = next((name for name, cls in FAMILIES.items() if type(family) is cls), None)
    if name is None:
        return {"class": type(family).__name__}
    fields = {field.name: getattr(family, field.name) for field in dataclasses.fields(family)}
    fields = {field: x.item() if isinstance(x, np.generic) else x for field, x in fields.items()}
    if isinstance(family, Rule) and not family.keywords:
        del fields["keywords"]
    if isinstance(family, Actor):
        fields = {field: x for field, x in fields.items() if field not in ("memory_width", "mixed") or x}
    arrays = {"basis": np.asarray(fields.pop("basis")).tolist()} if name == "projected" else {}
    return {
        "name": name,
        **({"has_carry": True} if isinstance(family, Rule) and family.has_carry else {}),
        **({"arrays": arrays} if arrays else {}),
        **({"network": type(fields["network"]).__name__} if fields.get("network") is not None else {}),
        "fields": {field: value for field, value in fields.items() if _is_data(value)},
        "code": {field: _count(value) for field, value in fields.items() if not _is_data(value)},
    }


def _holders(like: Any) -> Iterator[Any]:
    """Whatever `like` leads to that may hold a policy's code, the nearest to a policy class first."""
    if isinstance(like, Mixture):
        yield from _holders(like.members)
    elif isinstance(like, Policy):
        yield like.family.value
    elif like is not None:
        for name in ("policy", "policies", "values", "q_class"):
            yield from _holders(getattr(like, name, None))
        if hasattr(like, "default_policies") and not isinstance(like, type):
            yield like.default_policies()
        yield like


def _rebuild(path: Path | str, stored: dict[str, Any], like: Any) -> Any:
    def lacking(what: str) -> ValueError:
        given = "" if like is None else f", which like={like!r:.80} does not supply"
        return ValueError(
            f"The policy in {path} holds your own {what}{given}. Code is not stored: pass the algorithm, "
            "class, network or rule that it was trained with as load(path, like=...), and use its result."
        )

    holders = list(_holders(like))
    if "class" in stored:
        own = [x for x in holders if type(x).__name__ == stored["class"] and hasattr(x, "scores")]
        if not own:
            raise lacking(f"policy class {stored['class']}")
        return own[0]
    cls = FAMILIES.get(stored["name"])
    if cls is None or not {*stored["fields"], *stored["code"]} <= {f.name for f in dataclasses.fields(cls)}:
        raise ValueError(f"{path} holds a {stored['name']} policy from a newer rvfs-jax. Upgrade rvfs-jax.")
    fields = {name: _tuples(value) for name, value in stored["fields"].items()}
    fields |= {name: jnp.asarray(x, jnp.float32) for name, x in stored.get("arrays", {}).items()}
    for name, count in stored["code"].items():
        found = [getattr(x, alias, None) for x in holders for alias in _ALIASES.get(name, (name,))]
        if len(stored["code"]) == 1 and _is_bare_code(like):
            found.append(like)
        code = next((x for x in found if x is not None), None)
        if code is None:
            raise lacking(name)
        if name == "network" and type(code).__name__ != stored.get("network", type(code).__name__):
            raise lacking(f"network {stored['network']}")
        if cls is Rule and Rule(code).has_carry != stored.get("has_carry", False):
            raise lacking("rule with a carry" if "has_carry" in stored else "rule with no carry")
        if _count(code) != count:
            raise lacking(name if count is None else f"{count} {name}")
        fields[name] = tuple(code) if isinstance(code, list) else code
    family: Any = object.__new__(cls)  # A constructor's arguments need not be the fields.
    vars(family).update(fields)
    return family


def _is_bare_code(like: Any) -> bool:
    """Whether `like` is a function, a module or a collection of functions, and not what holds one."""
    return (callable(like) or isinstance(like, Sized) or has_carry(like)) and not isinstance(
        like, Policy | Mixture | type | str
    )
