"""Pays once for what a process's first run pays for: imports, kernels, and what PyTorch and the tracer set up."""

import functools
import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorboard.summary.writer.record_writer  # noqa: F401

import reverie.envs.compiled.pool
import reverie.tools.sweeps.job  # noqa: F401
from reverie.agents.registry import find_agent
from reverie.compiler.tape.kernels.player import KERNELS
from reverie.core.console import Console
from reverie.envs.compiled import store
from reverie.envs.compiled.native import loop_code
from reverie.envs.trial import Trial
from reverie.maths.jit import load_cached_kernels
from reverie.training.hooks import Callbacks
from reverie.training.launch import start_run

_RUN = {"steps": 48, "num_envs": 1, "eval_every": 48, "eval_episodes": 1, "threads": 1, "device": "cpu"}
_REPLAY = {"learning_starts": 40, "batch_size": 8, "buffer_size": 64}
# The other agents' runs are long enough not to miss a second.
_TRIALS: dict[str, dict[str, Any]] = {
    "ppo": {"n_steps": 24, "batch_size": 12, "n_epochs": 1},
    "rainbow": _REPLAY,
    "sac": _REPLAY,
}


def warm_up(agents: Sequence[str], scratch: str, *, compiled: bool, may_train: bool) -> None:
    """For runs of these stock agents. If it `may_train`, it makes a tiny run of each below `scratch`."""
    for agent in agents:
        find_agent(agent).agent_class()
    if compiled:
        load_cached_kernels(KERNELS.values())
        if any(store.load("loop")):  # otherwise no compiled environment has run here, and perhaps none will
            loop_code()
    gc.freeze()  # so that only the trials are gone through when they are collected
    for agent in agents if may_train else ():
        if agent in _TRIALS:
            settings = _RUN | _TRIALS[agent] | {"compiled": compiled, "out": Path(scratch, agent)}
            env = functools.partial(Trial, is_continuous=agent == "sac")
            start_run(agent, env, None, settings, Console(quiet=True), Callbacks())
