"""What the interpreter behind `forks.py` does before its first fork: the imports, and loading the tape's kernels."""

import gc
import tempfile

import helpers
from toy_envs import Toy

with tempfile.TemporaryDirectory() as out:
    helpers.train(Toy, out, steps=2)  # too short for an update, whose threads a fork would lack
gc.freeze()
