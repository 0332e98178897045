"""Writes a policy as an ONNX model, after checking in onnxruntime that it acts like the original."""

import contextlib
import io
import logging
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reverie.agents.policy import PolicyModule
from reverie.core.errors import RunError, describe, import_extra
from reverie.core.observations import Observations
from reverie.storage.files import require_suffix, write_atomically
from reverie.tools.export.agreement import compare
from reverie.tools.export.graph import DeployedPolicy, input_dtype
from reverie.tools.export.metadata import metadata_of

OPSET = 18


def export_policy(policy: PolicyModule, out: Path, origin: dict[str, Any], seen: Observations | None = None) -> str:
    """Converts the policy, checks it on random observations and those `seen`, and writes it. Returns a description."""
    require_suffix(out, ".onnx")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    runtime, *_ = (import_extra(name, "export", "export") for name in ("onnxruntime", "onnx", "onnxscript"))
    runtime.disable_telemetry_events()
    policy.commands.seal()
    deployed = DeployedPolicy(policy).eval()
    try:
        data = _convert(deployed, metadata_of(deployed, origin))
        options = runtime.SessionOptions()
        options.log_severity_level = 3
        options.intra_op_num_threads = 1
        session = runtime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
        verdict = compare(deployed, session, seen)
        inputs = dict(zip(deployed.input_names, map(np.stack, zip(*verdict.rows, strict=True)), strict=True))
        outputs = dict(zip(deployed.output_names, session.run(None, inputs), strict=True))
    except Exception as error:
        cause = describe(error.__cause__ or error).strip().splitlines()[0]
        raise RunError(f"This policy cannot be exported ({cause}). Nothing was written; --debug shows more.") from error
    total = verdict.matched + verdict.tied + verdict.wrong
    if verdict.wrong:
        _, size, output = verdict.largest
        raise RunError(
            f"The exported model differs from the policy in {verdict.wrong} of {total} actions. The largest "
            f"difference is {size:.3g}, in the output {output}. Nothing was written."
        )
    recorded = io.BytesIO()
    np.savez_compressed(recorded, **inputs, **outputs)  # type: ignore[arg-type]
    write_atomically(check_file := out.with_suffix(".check.npz"), recorded.getvalue())
    write_atomically(out, data)
    lines = [
        f"  {role} {each.name}: {each.type[7:-1]} {each.shape}".replace("'", "")
        for role, tensors in (("input", session.get_inputs()), ("output", session.get_outputs()))
        for each in tensors
    ]
    real = f", {verdict.real} of them on the run's own observations" * bool(verdict.real)
    ties = f" The other {verdict.tied} are ties, which rounding decides." * bool(verdict.tied)
    summary = f"Wrote {out}. In onnxruntime it matched {verdict.matched} of the policy's {total} actions{real}.{ties}"
    if policy.commands.knows_a_range and not policy.commands.is_limited:
        lines.append(
            "The model has no command limits, as its policy learned in a simulator. For those of its demonstrations, "
            "export a run that starts from it with --init-from RUN --hardware."
        )
    return "\n".join(
        [summary, *lines, f"{check_file} has a batch of inputs, with the outputs that a runtime should give."]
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
