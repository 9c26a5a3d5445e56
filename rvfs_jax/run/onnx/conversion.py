"""From a policy to the bytes of a model that has been proven."""

from __future__ import annotations

import importlib.util
from typing import Any

import jax
import numpy as np

from rvfs_jax.policies.base import Policy
from rvfs_jax.policies.mixture import Mixture
from rvfs_jax.protocol import Observation
from rvfs_jax.run.onnx import plain, proof
from rvfs_jax.run.onnx.signature import Signature

_OPSET = 21
_TRIAL_BATCH = 3

_REMEDY = (
    "If it holds your own code, write that with plainer operations. A file with another suffix holds any "
    "policy, for JAX."
)


def convert(policy: Policy | Mixture, shapes: Observation, example: Observation, batch: int | bool) -> bytes:
    """`shapes` are those of the `example` observation, with the dtypes that the policy takes."""
    if any(importlib.util.find_spec(name) is None for name in ("jax2onnx", "onnxruntime")):
        raise ValueError("ONNX needs a converter and a runtime. Install them: pip install 'rvfs-jax[onnx]'")
    signature = Signature(policy, shapes)
    examples = jax.tree.leaves(jax.tree.map(lambda like, x: np.asarray(x, like.dtype), shapes, example))
    try:
        model = _model(signature)
        data = (_batched(model, "batch" if batch is True else batch) if batch else model).SerializeToString()
        share = proof.agreement(data, signature, examples, _TRIAL_BATCH if batch is True else batch or None)
    except Exception as error:  # The converter and the runtime each have kinds of their own.
        cause = f"{type(error).__name__}: {error!s:.300}"
        raise ValueError(f"The policy could not be converted to ONNX ({cause}). {_REMEDY}") from error
    if share < proof.LEAST_AGREEMENT:
        raise ValueError(
            f"In onnxruntime the model acts as the policy does in only {share:.1%} of the calls, so it was "
            f"not written. {_REMEDY}"
        )
    return data


def _model(signature: Signature) -> Any:
    import jax2onnx
    import onnx_ir.passes.common

    model = jax2onnx.to_onnx(
        plain.simplified(signature, signature.inputs, signature.single.horizon),
        list(signature.inputs.values()),
        model_name="policy",
        opset=_OPSET,
        input_names=list(signature.inputs),
        output_names=signature.outputs,
        normalization_mode="prefer_native",
    )
    model = onnx_ir.from_proto(model)
    onnx_ir.passes.common.RemoveUnusedNodesPass()(model)  # Or onnxruntime would warn of each.
    return onnx_ir.to_proto(model)


def _batched(model: Any, size: int | str) -> Any:
    """The model, run on each row in turn. The converter fails on many of the operations that `vmap` makes."""
    from onnx import compose, helper

    def with_rows(value: Any) -> Any:
        tensor = value.type.tensor_type
        shape = [size, *(side.dim_value for side in tensor.shape.dim)]
        return helper.make_tensor_value_info(value.name, tensor.elem_type, shape)

    inputs = list(map(with_rows, model.graph.input))
    outputs = list(map(with_rows, model.graph.output))
    read, written = ([value.name for value in values] for values in (inputs, outputs))
    body = compose.add_prefix_graph(model.graph, "row/")
    scan = helper.make_node("Scan", read, written, body=body, num_scan_inputs=len(inputs))
    model.graph.CopyFrom(helper.make_graph([scan], model.graph.name, inputs, outputs))
    return model
