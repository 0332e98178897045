"""Finds the judge of relabelled goals. It is never an environment that the run steps, as a judgement may change it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from reverie.core.errors import InputError
from reverie.core.goals import Goals, Judge
from reverie.envs.batched.adapter import BatchedEnv
from reverie.envs.calls import find_method
from reverie.envs.checked import CheckedEnv, Misbehaviour
from reverie.envs.detached import Detacher
from reverie.envs.pool import EnvPool
from reverie.envs.vector import VectorEnv


class _SpareEnv:
    """One more environment, which is never stepped. It is given a curriculum's calls, as they may change the task."""

    def __init__(self, pool: VectorEnv, spare: CheckedEnv) -> None:
        self.env = spare.env
        self._pool = pool
        self._spare = spare
        self._calls = 0
        with contextlib.suppress(Misbehaviour):  # the run's own resets report that, with the seed that caused it
            spare.reset(0, spare.observation_layout.zeros())

    def method(self, name: str) -> Judge:
        for call in self._pool.calls[self._calls :]:
            self._calls += 1
            with contextlib.suppress(InputError):  # it may need steps. If it mattered, the real rewards will differ
                self._spare.call(call)
        return find_method(self.env, name)


class _DetachedEnv:
    """For where there can be only one environment. It is copied again after each of a curriculum's calls."""

    def __init__(self, pool: VectorEnv, env: Any) -> None:
        self.env = env
        self._pool = pool
        self._calls = 0
        self._methods: dict[str, Judge] = {}

    def method(self, name: str) -> Judge:
        if self._calls != len(self._pool.calls):
            self._calls = len(self._pool.calls)
            self._methods.clear()
        if name not in self._methods:
            self._methods[name] = Detacher().copy_of(find_method(self.env, name))
        return self._methods[name]


@contextlib.contextmanager
def goals_of(pool: VectorEnv) -> Iterator[Goals]:
    """They are judged in this process, as asking a worker at each update would be slow."""
    with contextlib.ExitStack() as stack:
        judge = _judge_for(pool, stack)

        def asking(name: str) -> Judge | None:
            return (lambda *arguments: judge.method(name)(*arguments)) if find_method(judge.env, name) else None

        compute_reward = asking("compute_reward")
        if compute_reward is None:
            raise InputError(
                f"hindsight needs a method compute_reward(achieved_goal, desired_goal, info), which {pool.source.name} "
                "lacks. Add it, or leave out hindsight."
            )
        yield Goals(pool.observation_layout, compute_reward, asking("compute_terminated"))


def _judge_for(pool: VectorEnv, stack: contextlib.ExitStack) -> _SpareEnv | _DetachedEnv:
    if isinstance(pool, BatchedEnv):
        batch = pool.simulator.env
        members = getattr(getattr(batch, "unwrapped", batch), "envs", None)
        return _DetachedEnv(pool, members[0] if members and not find_method(batch, "compute_reward") else batch)
    first = pool.envs[0] if isinstance(pool, EnvPool) else None  # a compiled pool steps no object
    if not (pool.is_hardware or pool.source.is_object):
        spare = CheckedEnv(pool.source)
        if not (isinstance(first, CheckedEnv) and spare.identity == first.identity):  # a factory may have only one
            stack.callback(spare.close)
            return _SpareEnv(pool, spare)
    if not isinstance(first, CheckedEnv):
        raise InputError("With workers, hindsight would open a second connection to the hardware. Leave out workers.")
    return _DetachedEnv(pool, first.env)
