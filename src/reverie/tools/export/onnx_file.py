"""Writes a policy as an ONNX model, after checking in onnxruntime that it acts like the original."""

import contextlib
import functools
import logging
import operator
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reverie.agents.policy import PolicyModule
from reverie.core.actions import PLACEHOLDER_BOUND, is_discrete, scaling
from reverie.core.errors import RunError, describe, import_extra
from reverie.core.masks import MASK
from reverie.core.spaces import Leaf, leaves, map_leaves
from reverie.inference.policy import Policy
from reverie.storage.files import require_suffix, write_atomically
from reverie.tools.export.graph import DeployedPolicy, input_dtype
from reverie.tools.export.metadata import metadata_of

OPSET = 18
TOLERANCE = 1e-3  # of half an action's range
TIED_SHARE = 0.03  # where two choices are worth the same to rounding, either may win
_CHECKED_BATCHES = (1, 5)
_CHECKED_STEPS = 20


def export_policy(policy: PolicyModule, out: Path, origin: dict[str, Any]) -> str:
    """Converts, checks and writes the model. Returns a description of the model and of the check."""
    require_suffix(out, ".onnx")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    runtime, *_ = (import_extra(name, "export", "export") for name in ("onnxruntime", "onnx", "onnxscript"))
    runtime.disable_telemetry_events()
    deployed = DeployedPolicy(policy).eval()
    try:
        data = _convert(deployed, metadata_of(deployed, origin))
        options = runtime.SessionOptions()
        options.log_severity_level = 3
        options.intra_op_num_threads = 1
        session = runtime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
        agreements = [same for count in _CHECKED_BATCHES for same in _agreements(deployed, session, count)]
    except Exception as error:
        cause = describe(error.__cause__ or error).strip().splitlines()[0]
        raise RunError(f"This policy cannot be exported ({cause}). Nothing was written; --debug shows more.") from error
    if np.mean(agreements) < 1 - TIED_SHARE:
        raise RunError(
            f"The exported model matched only {sum(agreements)} of the policy's {len(agreements)} actions. "
            "Nothing was written."
        )
    write_atomically(out, data)
    lines = [
        f"  {role} {each.name}: {each.type[7:-1]} {each.shape}".replace("'", "")
        for role, tensors in (("input", session.get_inputs()), ("output", session.get_outputs()))
        for each in tensors
    ]
    return "\n".join(
        [f"Wrote {out}. In onnxruntime it matched {sum(agreements)} of the policy's {len(agreements)} actions.", *lines]
    )


@contextlib.contextmanager
def _hushed() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _convert(deployed: DeployedPolicy, metadata: dict[str, str]) -> bytes:
    count = 3  # an example of one row would fix the batch size
    example = [torch.from_numpy(np.zeros((count, *leaf.shape), input_dtype(leaf))) for leaf in deployed.leaves.values()]
    if deployed.takes_mask:
        example.append(torch.ones(count, sum(deployed.policy.action_layout.choices), dtype=torch.bool))
    example += deployed.blank_memory(count)
    batch = torch.export.Dim("batch")
    with _hushed(), torch.no_grad():
        program = torch.onnx.export(
            deployed,
            (example,),
            dynamo=True,
            dynamic_shapes=([{0: batch}] * len(example),),
            input_names=deployed.input_names,
            output_names=deployed.output_names,
            opset_version=OPSET,
            verbose=False,
        )
    assert program
    # The exporter notes where each node came from, with this machine's paths.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.model.metadata_props.update(metadata)
    return bytes(program.model_proto.SerializeToString())


def _random_values(leaf: Leaf, count: int, generator: np.random.Generator) -> np.ndarray:
    """Within the bounds. Real values come at several scales, as a range may say little of where they really lie."""
    shape = (count, *leaf.shape)
    low, high = (bound.astype(np.float64) for bound in (leaf.low, leaf.high))
    if leaf.dtype.kind != "f":
        first, last = (bound.clip(-PLACEHOLDER_BOUND, PLACEHOLDER_BOUND).astype(np.int64) for bound in (low, high))
        return generator.integers(first, last, shape, endpoint=True).astype(input_dtype(leaf))
    centre, scale = (array.reshape(leaf.shape) for array in scaling(leaf)[:2])
    return (
        (centre + scale * generator.choice([0.03, 0.2, 1]) * generator.normal(size=shape))
        .clip(low, high)
        .astype(np.float32)
    )


def _random_masks(module: PolicyModule, raw: dict[Any, np.ndarray], count: int, generator: np.random.Generator) -> Any:
    """Each allows something. Where masks are part of the observation, they are also written there."""
    if not (layout := module.observation_layout.mask):
        return None
    masks = generator.random((count, layout.size)) < 0.5
    np.put_along_axis(masks, layout.starts + generator.integers(layout.choices, size=(count, len(layout.starts))), 1, 1)
    masks = masks[:, np.argsort(layout.columns())]
    start = 0
    for path in (path for path in raw if path[:1] == (MASK,)):
        raw[path][...] = masks[:, start : (start := start + raw[path][0].size)].reshape(raw[path].shape)
    return masks


def _agreements(deployed: DeployedPolicy, session: Any, count: int) -> Iterator[bool]:
    """Plays `count` episodes side by side on random observations, each against a loaded policy of its own."""
    module = deployed.policy
    generator = np.random.default_rng(count)
    originals = [Policy(module) for _ in range(count)]
    space = module.observation_layout.space
    parts = list(leaves(module.action_layout.space))
    memory = [tensor.numpy() for tensor in deployed.blank_memory(count)]
    for step in range(_CHECKED_STEPS):
        raw = {path: _random_values(leaf, count, generator) for path, leaf in leaves(space)}
        masks = _random_masks(module, raw, count, generator)
        given = [*(raw[path] for path in deployed.leaves), *([masks] if deployed.takes_mask else []), *memory]
        outputs = session.run(None, dict(zip(deployed.input_names, given, strict=True)))
        memory = outputs[len(parts) : len(parts) + len(memory)]
        for row, original in enumerate(originals):
            observation = map_leaves(space, {path: values[row] for path, values in raw.items()}.__getitem__)
            action = original(observation, action_mask=masks[row] if deployed.takes_mask else None)
            agrees = all(
                _is_close(leaf, output[row], functools.reduce(operator.getitem, path, action))
                for (path, leaf), output in zip(parts, outputs, strict=False)
            )
            yield agrees
            if not agrees or step == 2 * row + 3:  # a new episode
                original.reset()
                for array in memory:
                    array[row] = 0


def _is_close(leaf: Leaf, ours: np.ndarray, theirs: Any) -> bool:
    slack = 0 if is_discrete(leaf) else TOLERANCE * scaling(leaf)[1] + (leaf.dtype.kind != "f")
    return bool((np.abs(np.ravel(ours).astype(np.float64) - np.ravel(theirs)) <= slack).all())
