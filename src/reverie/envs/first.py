"""The first environment of a run, which is made early because its spaces pick the preset."""

import dataclasses
from collections.abc import Callable
from typing import Any

from reverie.envs.batched.simulator import Simulator
from reverie.envs.checked import CheckedEnv
from reverie.envs.source import EnvSource
from reverie.envs.spaces import EnvInfo, is_batched
from reverie.envs.watchdog import Stall, Supervision, Watchdog
from reverie.envs.workers import Worker


class FirstEnv:
    """Keeps the environment that `describe` made until a pool takes it, so that none is made only to be looked at."""

    def __init__(self) -> None:
        self._held: CheckedEnv | Simulator | Worker | None = None
        self._source: EnvSource | None = None

    def describe(
        self,
        source: EnvSource,
        in_worker: bool,
        supervision: Supervision | None = None,
        before_exit: Callable[[Stall], None] | None = None,
    ) -> EnvInfo:
        """Makes the environment, here or in a worker, and returns what is known of it."""
        self.close()
        self._source = source
        watchdog = Watchdog(supervision or Supervision(), before_exit)
        try:
            with watchdog.watching(0, "its constructor"):
                if not in_worker:
                    env = source.make()
                    self._held = Simulator(source, env) if is_batched(env) else CheckedEnv(source, env)
                    return self._held.info
                self._held = Worker(source)
                watchdog.hosts[0] = self._held
                self._held.grow_to(1)
                self._held.envs[0].wait_until_made()
                return self._held.envs[0].info
        finally:
            watchdog.close()

    @property
    def is_batched(self) -> bool:
        """Whether what it holds is a whole batch."""
        return isinstance(self._held, Simulator)

    @property
    def env(self) -> Any:
        """The environment that it holds, here or in a worker, or None."""
        return self._held.envs[0] if isinstance(self._held, Worker) else self._held

    @property
    def is_hardware(self) -> bool:
        """Whether what it holds says that it is a real machine."""
        return self.env is not None and self.env.info.is_hardware

    @property
    def is_compilable(self) -> bool:
        """Whether what it holds is a `CompiledEnv`."""
        return self.env is not None and self.env.info.is_compilable

    def holds(self, source: EnvSource, in_worker: bool) -> bool:
        """Whether it has this very environment. A preset may have changed its arguments or its place."""
        if isinstance(self._held, CheckedEnv) and self._source:  # it can follow these without a new connection
            source = dataclasses.replace(source, pairing=self._source.pairing, info_keys=self._source.info_keys)
        return self._held is not None and self._source == source and isinstance(self._held, Worker) == in_worker

    def take(self, source: EnvSource, in_worker: bool) -> CheckedEnv | Simulator | Worker | None:
        """Hands over what it `holds`. Anything else is closed instead."""
        if not self.holds(source, in_worker):
            self.close()
        held = self._held
        if isinstance(held, CheckedEnv):
            held.arrange(source)
        self._held = None
        return held

    def close(self) -> None:
        """Closes the environment, unless it was taken."""
        if self._held:
            self._held.close()
        self._held = None
