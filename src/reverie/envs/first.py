"""The first environment of a run, which is made early because its spaces pick the preset."""

from reverie.envs.checked import CheckedEnv
from reverie.envs.source import EnvSource
from reverie.envs.spaces import EnvInfo
from reverie.envs.watchdog import Supervision, Watchdog
from reverie.envs.workers import Worker


class FirstEnv:
    """Keeps the environment that `describe` made until a pool takes it, so that none is made only to be looked at."""

    def __init__(self) -> None:
        self._held: CheckedEnv | Worker | None = None
        self._source: EnvSource | None = None

    def describe(self, source: EnvSource, in_worker: bool) -> EnvInfo:
        """Makes the environment, here or in a worker, and returns what is known of it."""
        self.close()
        self._source = source
        watchdog = Watchdog(Supervision())
        try:
            with watchdog.watching(0, "its constructor"):
                if not in_worker:
                    self._held = CheckedEnv(source)
                    return self._held.info
                self._held = Worker(source)
                watchdog.hosts[0] = self._held
                self._held.grow_to(1)
                self._held.envs[0].wait_until_made()
                return self._held.envs[0].info
        finally:
            watchdog.close()

    def take(self, source: EnvSource, in_worker: bool) -> CheckedEnv | Worker | None:
        """Hands over what it holds. If the preset has changed its arguments or its place, it is closed instead."""
        if self._source != source or isinstance(self._held, Worker) != in_worker:
            self.close()
        held = self._held
        self._held = None
        return held

    def close(self) -> None:
        """Closes the environment, unless it was taken."""
        if self._held:
            self._held.close()
        self._held = None
