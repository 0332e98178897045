"""Runs an exported policy with onnxruntime and NumPy alone, here on observations that are all zero.

python examples/run_onnx.py policy.onnx
"""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before the import

import numpy as np
import onnxruntime


def zeros_like(tensor: onnxruntime.NodeArg) -> np.ndarray:
    dtype = tensor.type.removeprefix("tensor(").removesuffix(")").replace("float", "float32")
    return np.zeros((1, *tensor.shape[1:]), dtype)


class Controller:
    def __init__(self, path: str) -> None:
        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        self.reset()

    def reset(self) -> None:
        """At each episode's start, the memory is all zeros."""
        self.memory = {
            each.name: zeros_like(each) for each in self.session.get_inputs() if each.name.startswith("memory.")
        }

    def __call__(self, observation: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """By name (`observation` or `observation.KEY`, `action` or `action.KEY`), with the batch axis first."""
        names = [each.name for each in self.session.get_outputs()]
        outputs = dict(zip(names, self.session.run(names, observation | self.memory), strict=True))
        self.memory = {name: outputs.pop(f"next_{name}") for name in self.memory}
        return outputs


def main() -> None:
    controller = Controller(sys.argv[1])
    sensors = [each for each in controller.session.get_inputs() if each.name.startswith("observation")]
    for _ in range(3):
        print(controller({each.name: zeros_like(each) for each in sensors}))


if __name__ == "__main__":
    main()
