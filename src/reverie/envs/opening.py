"""Opens a source as a `VectorEnv` of whichever kind fits what it makes."""

import contextlib
import functools
from collections.abc import Callable

from reverie.core.errors import InputError
from reverie.envs.batched.adapter import BatchedEnv
from reverie.envs.batched.simulator import Simulator
from reverie.envs.checked import CheckedEnv
from reverie.envs.compiled.plain import PlainPool, why_plain
from reverie.envs.episode import Episode
from reverie.envs.first import FirstEnv
from reverie.envs.pool import EnvPool
from reverie.envs.source import EnvSource
from reverie.envs.vector import EnvHang, VectorEnv
from reverie.envs.watchdog import Stall, Supervision


def open_envs(
    source: EnvSource,
    count: int,
    *,
    workers: int = 0,
    seed: int = 0,
    life_loss_ends: bool = False,
    life_loss_keeps_memory: bool = False,
    first: int = 0,
    step_timeout: float | None = None,
    role: str = "Environment",
    first_env: FirstEnv | None = None,
    before_exit: Callable[[Stall], None] | None = None,
    say: Callable[[str], None] = lambda line: None,
) -> VectorEnv:
    """A pool of `count` environments, as `EnvPool` describes it. An object or a batch has a count of its own.

    Hardware is opened only once. `say` is told of what may take long.
    """
    if source.is_object:
        count = 1
        workers = 0
    supervision = Supervision(step_timeout, role, first)
    with contextlib.closing(first_env or FirstEnv()) as made:
        # A family's environments are simulators, so its workers can all start at once.
        must_look = not workers or not source.family
        try:
            if must_look and not made.holds(source, in_worker=workers > 0):
                made.describe(source, workers > 0, supervision, before_exit)
        except Stall as stall:
            raise EnvHang(stall, Episode(0), 1) from stall
        if source.is_hardware or made.is_hardware:
            count = 1
        reason = why_plain(source, made.env) if made.is_compilable else ""
        if made.is_compilable and not reason:
            say(f"Compiling {source.name}, unless that was done before. With array expressions it can take a minute.")
            from reverie.envs.compiled.pool import CompiledPool  # only now, as it imports numba

            checked = made.take(source, False)
            assert isinstance(checked, CheckedEnv)
            return CompiledPool(source, count, checked, supervision, seed=seed, before_exit=before_exit)
        if workers or not made.is_batched:
            return (functools.partial(PlainPool, reason) if reason else EnvPool)(
                source,
                count,
                workers=workers,
                seed=seed,
                life_loss_ends=life_loss_ends,
                life_loss_keeps_memory=life_loss_keeps_memory,
                first=first,
                step_timeout=step_timeout,
                role=role,
                first_env=made,
                before_exit=before_exit,
            )
        if life_loss_ends:
            raise InputError(
                f"{source.name} is a batch, which ends its own episodes. Pass --no-life-loss-ends-episode, and use "
                "its own option, such as episodic_life."
            )
        simulator = made.take(source, False)
        assert isinstance(simulator, Simulator)
        return BatchedEnv(simulator, supervision, seed=seed, before_exit=before_exit)
