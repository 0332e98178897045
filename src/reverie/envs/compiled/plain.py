"""Decides whether a `CompiledEnv` can run compiled, and steps it in plain Python where it cannot."""

import contextlib
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from reverie.core.spaces import leaves
from reverie.core.state import State
from reverie.envs.checked import CheckedEnv
from reverie.envs.compiled import saving
from reverie.envs.compiled.base import CompiledEnv
from reverie.envs.compiled.draws import drawn_names
from reverie.envs.pool import EnvPool
from reverie.envs.snapshot import Snapshotter, layers_of
from reverie.envs.source import EnvSource

_UNDERSTOOD = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)


def why_plain(source: EnvSource, first: object) -> str:
    """Why the environment, of which this is the first copy, must run in plain Python, or nothing."""
    if source.plain_because:
        return source.plain_because
    if not isinstance(first, CheckedEnv):
        return "it has workers. Leave those out to compile it"
    if source.is_hardware or first.info.is_hardware:
        return "it is hardware"
    if source.is_object:
        return "it is an object, which stays yours to look at and change. Give its class to compile it"
    *wrappers, env = layers_of(first.env)
    if names := [type(wrapper).__name__ for wrapper in wrappers if type(wrapper) not in _UNDERSTOOD]:
        return f"the wrapper {names[-1]} is not compiled. Move what it does into the class to compile it"
    for name in ("step", "reset", "__setattr__", "__getattribute__"):
        if name in vars(env) or getattr(type(env), name) is not getattr(CompiledEnv, name):
            return f"it has a {name}() of its own. Leave only start(), advance() and observe() to compile it"
    spaces = (first.info.observation_space, first.info.action_space)
    if any(leaf.dtype.char in "eg" for space in spaces for _, leaf in leaves(space)):
        return "numba lacks the dtype of its spaces. Use float32 to compile it"
    return ""


class PlainPool(EnvPool):
    """Copies of a `CompiledEnv` in plain Python. They have the episodes that compiled ones would have."""

    def __init__(self, reason: str, source: EnvSource, count: int, **options: Any) -> None:
        super().__init__(source, count, **options)
        self.reason = reason

    def describe(self) -> list[str]:
        """Says why it is not compiled."""
        return [f"The environment runs in plain Python, as {self.reason}."]

    def restore(
        self, state: State, *, replay: bool, on_progress: Callable[[int, int], None] = lambda done, total: None
    ) -> list[int]:
        """It also takes the state of a run that was compiled so far."""
        if saving.KEY in state:
            self._require_fit(state, saving.KEY)
            with self._watching(0, "its constructor"):
                drawn = drawn_names(self.source, [], state[saving.KEY]["digests"])
            state = state | {"envs": [self._converted(state, index, drawn) for index in range(self.count)]}
            state["ended"] = saving.ended_rows(state)
        return super().restore(state, replay=replay, on_progress=on_progress)

    def _converted(self, state: State, index: int, drawn: set[str]) -> dict[str, Any]:
        with self._watching(index, "replay"), contextlib.closing(CheckedEnv(self.source)) as spare:
            # The spare's own draw may by chance be the saved one, which its snapshot would leave out.
            attributes = vars(layers_of(spare.env)[-1])
            own = {name: attributes.pop(name) for name in {*drawn, *state[saving.KEY]["changed"]} & attributes.keys()}
            snapshotter = Snapshotter(spare.env)
            attributes.update(own)
            is_back = saving.bring_back(spare, state, index, drawn)
            snapshot = spare.snapshot() | snapshotter.take() | {"complete": True} if is_back else None
        episode = saving.episode_of(state, index).get_state(self.action_layout.size)
        return episode | {"episodes_begun": saving.episodes_begun(state)[index], "snapshot": snapshot}
