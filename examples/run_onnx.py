"""Runs an exported policy in a steady control loop, with onnxruntime and NumPy alone. The robot here reads all zeros.

python examples/run_onnx.py policy.onnx
"""

import json
import os
import sys
import time
from collections.abc import Callable

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before the import

import numpy as np
import onnxruntime

Tensors = dict[str, np.ndarray]
MOST_CHANGES = 5  # a command further than this many allowed changes from the one before comes from a bad reading


def zeros_like(tensor: onnxruntime.NodeArg) -> np.ndarray:
    dtype = tensor.type.removeprefix("tensor(").removesuffix(")").replace("float", "float32")
    return np.zeros((1, *tensor.shape[1:]), dtype)


class Controller:
    def __init__(self, path: str) -> None:
        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        metadata = self.session.get_modelmeta().custom_metadata_map
        self.period = float(metadata.get("control_period", 0)) or None
        self.delay = float(metadata.get("observation_delay", 0))  # from sensing to the command, as in training
        limits = json.loads(metadata.get("command_limits", "{}"))
        self.limited = list(dict.fromkeys(limits.get("outputs", [])))
        change = np.array([np.inf if each is None else each for each in limits.get("max_change", [])])
        largest = change.max(where=np.isfinite(change), initial=0) or np.inf
        self.max_change = np.where(change > 1e-4 * largest, change, largest)  # a joint that may not move still jitters
        self.command_memory = json.loads(metadata.get("command_memory", "{}"))
        self.reset()

    def reset(self, noise: int = 0) -> None:
        """At each episode's start, the memory is all zeros. For a policy with chunks, `noise` picks other draws."""
        self.before: np.ndarray | None = None
        self.memory = {
            each.name: zeros_like(each) for each in self.session.get_inputs() if each.name.startswith("memory.")
        }
        if "memory.plans" in self.memory:
            self.memory["memory.plans"] += noise

    def executed(self, action: Tensors) -> None:
        """Call it when another action was executed, as an operator's. The limits then hold from that one.

        It has the outputs' names. A policy with chunks plans afresh.
        """
        if "memory.left" in self.memory:
            self.memory["memory.left"] = np.zeros(1, np.int64)
        if self.limited:
            self.before = self.command_in(action)
        if self.command_memory:
            columns, centre, scale = (self.command_memory[key] for key in ("columns", "centre", "scale"))
            self.memory["memory.command"][0, columns] = (self.command_in(action) - centre) / scale

    def command_in(self, action: Tensors) -> np.ndarray:
        """Its continuous values, in the order of the limits."""
        return np.concatenate([np.ravel(action[name]) for name in self.limited], dtype=float)

    def __call__(self, observation: Tensors) -> Tensors:
        """By name (`observation` or `observation.KEY`, `action` or `action.KEY`), with the batch axis first."""
        names = [each.name for each in self.session.get_outputs()]
        outputs = dict(zip(names, self.session.run(names, observation | self.memory), strict=True))
        memory = {name: outputs.pop(f"next_{name}") for name in self.memory}
        if not (np.all(outputs.pop("valid", True)) and all(np.isfinite(each).all() for each in outputs.values())):
            raise FloatingPointError("A sensor gave NaN or infinity, so there is no action.")
        if self.limited:
            command = self.command_in(outputs)
            if self.before is not None and (np.abs(command - self.before) > MOST_CHANGES * self.max_change).any():
                raise ValueError(f"The command jumps from {self.before} to {command}. Check the reading: {observation}")
            self.before = command
        self.memory = memory
        return outputs


def control(
    controller: Controller,
    sense: Callable[[], Tensors],
    send: Callable[[Tensors], None],
    halt: Callable[[], None],
    *,
    hertz: float | None = None,
    steps: int,
) -> None:
    """One episode, by default at the rate that the policy was trained at. However it ends, the robot is halted."""
    period = 1 / hertz if hertz else controller.period
    if period is None:
        raise ValueError("The model does not know its control period. Give hertz.")
    controller.reset()
    due = time.monotonic()
    try:
        for _ in range(steps):
            sensed_at, observation = time.monotonic(), sense()
            action = controller(observation)
            time.sleep(max(sensed_at + min(controller.delay, period) - time.monotonic(), 0))
            send(action)
            due = max(due + period, time.monotonic())  # a late step is not made up for by a burst
            time.sleep(max(due - time.monotonic(), 0))
    finally:
        halt()


def main() -> None:
    controller = Controller(sys.argv[1])
    sensors = [each for each in controller.session.get_inputs() if each.name.startswith("observation")]
    zeros = {each.name: zeros_like(each) for each in sensors}
    control(
        controller, lambda: zeros, print, lambda: print("Halted."), hertz=None if controller.period else 20, steps=3
    )


if __name__ == "__main__":
    main()
