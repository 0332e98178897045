"""One environment whose every answer is checked. Gymnasium's flags are interpreted here alone."""

import contextlib
import numbers
import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np

from reverie.core.actions import ActionLayout
from reverie.core.errors import describe
from reverie.core.observations import BadObservation, ObservationLayout, Observations
from reverie.envs.families.atari import LIFE_LOST, NativeAtari
from reverie.envs.generators import OwnGenerators
from reverie.envs.snapshot import Snapshot, Snapshotter
from reverie.envs.source import EnvSource
from reverie.envs.spaces import describe_env

MAX_REWARD = 1e38

# Reward, terminated, truncated, whether a life was lost, and success (None if it is not reported).
StepResult = tuple[float, bool, bool, bool, bool | None]


class Misbehaviour(Exception):
    """What an environment did wrong. The pool adds where and when."""


class CheckedEnv:
    """Wraps one environment: converts its observations and actions, and raises `Misbehaviour` on a fault."""

    def __init__(self, source: EnvSource) -> None:
        self.env = source.make()
        innermost = getattr(self.env, "unwrapped", self.env)
        self.identity = id(innermost)
        # Only directly inside the family's own wrapper: another one might change the action.
        self.native = innermost if isinstance(innermost, NativeAtari) and self.env.env is innermost else None
        try:
            self.info = describe_env(self.env)
            self.observation_layout = ObservationLayout(self.info.observation_space)
            self.action_layout = ActionLayout(self.info.action_space)
        except BaseException:
            self.close()
            raise
        self._write = self.observation_layout.write
        self._decode = self.action_layout.decode
        self.observation: Any = None  # the latest, as the environment gave it
        self._snapshotter = Snapshotter(self.env)
        self.generators = OwnGenerators()

    def reset(self, seed: int, out: Observations) -> None:
        """Starts an episode, and writes its first observation into `out`."""
        try:
            if self.generators.are_needed:
                with self.generators.swapped_in(seed):
                    result = self.env.reset(seed=seed)
            else:
                result = self.env.reset(seed=seed)
        except (Exception, SystemExit) as error:
            raise Misbehaviour(f"reset() raised {describe(error)}") from error
        if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict)):
            raise Misbehaviour("reset() must return (observation, info), with a dict as info")
        self.observation = result[0]
        try:
            self._write(self.observation, out)
        except BadObservation as error:
            raise Misbehaviour(f"after reset(), {error}") from None

    def begin_step(self, action: np.ndarray) -> None:
        """Starts the step that `step` will collect. Only a `native` environment can."""
        assert self.native
        self.native.begin_step(self._decode(action))

    def step(self, action: np.ndarray, out: Observations) -> StepResult:
        """Takes an agent's action row, and writes the next observation into `out`."""
        return self.step_with(self._decode(action), out)

    def step_with(self, action: Any, out: Observations) -> StepResult:
        """Like `step`, for an action that is already in the environment's own space."""
        try:
            if self.generators.are_needed:
                with self.generators.swapped_in():
                    result = self.env.step(action)
            else:
                result = self.env.step(action)
        except (Exception, SystemExit) as error:
            if _is_from_the_old_api(error):
                raise _wrong_length(4) from error
            raise Misbehaviour(f"step() raised {describe(error)}") from error
        try:
            self.observation, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            raise _wrong_length(len(result) if isinstance(result, tuple | list) else 1) from None
        try:
            self._write(self.observation, out)
        except BadObservation as error:
            raise Misbehaviour(str(error)) from None
        if not (isinstance(reward, float) and -MAX_REWARD <= reward <= MAX_REWARD):
            reward = as_reward(reward)
        if terminated is not False:
            terminated = as_flag("terminated", terminated)
        if truncated is not False:
            truncated = as_flag("truncated", truncated) and not terminated
        if isinstance(info, dict) and info:
            return reward, terminated, truncated, info.get(LIFE_LOST) is True, _success(info)
        return reward, terminated, truncated, False, None

    @property
    def frames_per_second(self) -> float | None:
        """The frame rate that the environment declares, if that is a plausible one."""
        fps = getattr(self.env, "metadata", {}).get("render_fps")
        return float(fps) if isinstance(fps, numbers.Real) and 1 <= float(fps) <= 1000 else None

    def render(self) -> np.ndarray:
        """The environment's current picture, as [height, width, 3] bytes."""
        frame = np.asarray(self.env.render())
        if frame.ndim != 3 or frame.shape[2] not in (3, 4):
            raise ValueError("render() did not return an RGB array")
        is_fractions = frame.dtype.kind == "f" and frame.max() <= 1
        return (frame[..., :3] * 255 if is_fractions else frame[..., :3]).astype(np.uint8, order="C")

    def snapshot(self) -> Snapshot:
        """Captures the environment's plain attributes, and the global generators if it draws from them."""
        return self._snapshotter.take() | {"generators": self.generators.get_state()}

    def constants(self) -> dict[str, str]:
        """A digest of each numeric attribute that still has the value that the constructor gave it."""
        return self._snapshotter.constants()

    def apply_snapshot(self, snapshot: Snapshot) -> bool:
        """Restores a snapshot, and returns whether that brought back the whole state."""
        self.generators.set_state(snapshot.get("generators"))
        return self._snapshotter.apply(snapshot)

    def close(self) -> None:
        """Closes the environment, ignoring any error."""
        # A broken environment must not hide the error that broke it.
        with contextlib.suppress(Exception):
            self.env.close()


def counts_as_success(reported: bool | None, terminated: bool, last_reward: float) -> bool:
    """Whether an episode succeeded: as reported, or with no report, if it ended in a rewarded termination."""
    return bool(terminated and last_reward > 0) if reported is None else reported


def _is_from_the_old_api(error: BaseException) -> bool:
    """Gymnasium's own wrappers trip over a four-tuple before it can be checked. The user's code may say the same."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return "expected 5, got 4" in str(error) and frame.f_globals.get("__name__", "").startswith("gymnasium.")


def _wrong_length(length: int) -> Misbehaviour:
    old = " (the old Gym API's four-tuple)" if length == 4 else ""
    return Misbehaviour(
        f"step() returned {length} values{old}. It must return 5: (observation, reward, terminated, truncated, info)"
    )


def _scalar(value: Any) -> Any:
    """The one number inside a NumPy scalar, array or tensor; anything else as it is."""
    try:
        return value.item()
    except (AttributeError, ValueError, RuntimeError):
        return value


def as_reward(value: Any) -> float:
    """A reward as a float. Raises `Misbehaviour` unless it is one finite number."""
    reward = _scalar(value)
    if not isinstance(reward, numbers.Real):
        shape = f" of shape {value.shape}" if isinstance(value, np.ndarray) else ""
        raise Misbehaviour(f"the reward must be one number, but is a {type(value).__name__}{shape}")
    if reward != reward:
        raise Misbehaviour("the reward is NaN")
    if reward < -MAX_REWARD or not reward <= MAX_REWARD:
        raise Misbehaviour(f"the reward is {reward}; it must be finite, and within ±{MAX_REWARD}")
    return float(reward)


def as_flag(name: str, value: Any) -> bool:
    """An episode's end flag as a bool. Raises `Misbehaviour` unless it is true or false."""
    flag = _scalar(value)
    if not isinstance(flag, numbers.Real) or flag not in (0, 1):
        raise Misbehaviour(f"{name} must be True or False, but is {str(value)[:40]}")
    return bool(flag)


def _success(info: dict[str, Any]) -> bool | None:
    for key in ("success", "is_success"):
        if key in info and (verdict := _verdict(info[key])) is not None:
            return verdict
    return None


def _verdict(report: Any) -> bool | None:
    """A flag, or a table of flags: its `task` if it has one, as robosuite's do, and otherwise all of them."""
    if isinstance(report, Mapping):
        parts = [report["task"]] if "task" in report else report.values()
        verdicts = [verdict for part in parts if (verdict := _verdict(part)) is not None]
        return all(verdicts) if verdicts else None
    value = _scalar(report)
    return bool(value) if isinstance(value, numbers.Real) else None
