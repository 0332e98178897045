"""Finds the environment whose `compute_reward` judges relabelled goals."""

import contextlib
from collections.abc import Iterator
from typing import Any

from reverie.core.errors import InputError
from reverie.core.goals import Goals
from reverie.envs.batched.adapter import BatchedEnv
from reverie.envs.calls import find_method
from reverie.envs.checked import CheckedEnv
from reverie.envs.pool import EnvPool
from reverie.envs.vector import VectorEnv


@contextlib.contextmanager
def goals_of(pool: VectorEnv) -> Iterator[Goals]:
    """Asking a worker at each update would be slow, so a run with workers makes one more copy, which never steps."""
    with contextlib.ExitStack() as stack:
        env = _in_this_process(pool) or stack.enter_context(contextlib.closing(CheckedEnv(pool.source))).env
        compute_reward = find_method(env, "compute_reward")
        if compute_reward is None:
            raise InputError(
                f"hindsight needs a method compute_reward(achieved_goal, desired_goal, info), which {pool.source.name} "
                "lacks. Add it, or leave out hindsight."
            )
        yield Goals(pool.observation_layout, compute_reward, find_method(env, "compute_terminated"))


def _in_this_process(pool: VectorEnv) -> Any:
    if isinstance(pool, BatchedEnv):
        batch = pool.simulator.env
        members = getattr(getattr(batch, "unwrapped", batch), "envs", None)
        return members[0] if members and not find_method(batch, "compute_reward") else batch
    assert isinstance(pool, EnvPool)
    return pool.envs[0].env if isinstance(pool.envs[0], CheckedEnv) else None
