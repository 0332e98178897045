"""One environment whose every answer is checked. Gymnasium's flags are interpreted here alone."""

import contextlib
import numbers
import traceback
from typing import Any

import numpy as np

from reverie.core.actions import BadAction
from reverie.core.errors import InputError, describe, halt_within
from reverie.core.generators import OwnGenerators
from reverie.core.masks import MASK, BadMask
from reverie.core.observations import BadObservation, Observations, part_at
from reverie.envs import masks
from reverie.envs.calls import MethodCall, find_method, no_such_method
from reverie.envs.families.atari import NativeAtari
from reverie.envs.info import Report, report_of, scalar
from reverie.envs.sensing import find_sensing
from reverie.envs.snapshot import Snapshot, Snapshotter
from reverie.envs.source import EnvSource
from reverie.envs.spaces import declares_hardware, describe_env
from reverie.envs.statistics import refuse_statistics

MAX_REWARD = 1e38

StepResult = tuple[float, bool, bool, Report | None]  # the reward, terminated, truncated, and what the info says


class Misbehaviour(Exception):
    """What an environment did wrong. The pool adds where and when. `row` says which of a batch's it was."""

    def __init__(self, problem: str, row: int = 0) -> None:
        super().__init__(problem)
        self.row = row
        self.is_halt = False  # the environment has asked that nothing goes on


def raised_in(method: str, error: BaseException) -> Misbehaviour:
    """The fault of a method that raised this."""
    halt = halt_within(error)
    inner = f", from {describe(halt)}" if halt is not None and halt is not error else ""
    fault = Misbehaviour(f"{method} raised {describe(error)}{inner}")
    fault.is_halt = halt is not None
    return fault


class CheckedEnv:
    """Wraps one environment: converts its observations and actions, and raises `Misbehaviour` on a fault."""

    def __init__(self, source: EnvSource, made: Any = None) -> None:
        self.env = source.make() if made is None else made
        self._source = source
        self._is_open = True
        innermost = getattr(self.env, "unwrapped", self.env)
        self.identity = id(innermost)
        # Only directly inside the family's own wrapper: another one might change the action.
        self.native = innermost if isinstance(innermost, NativeAtari) and self.env.env is innermost else None
        try:
            self.info = describe_env(self.env)
            if self.info.count:
                raise InputError(
                    f"{source.name} is a batch of {self.info.count}, but workers, videos and recordings need single "
                    "environments. Leave out workers, or name a single environment."
                )
            if not source.allows_statistics:
                refuse_statistics(self.info.statistics_keepers)
            self.arrange(source)
        except BaseException:
            self.close()
            raise
        self._ask_for_mask = find_method(self.env, masks.METHOD)
        self.observation: Any = None  # the latest, as the environment gave it
        self.latest_info: Any = None
        self._snapshotter = Snapshotter(self.env)
        self.generators = OwnGenerators()

    def arrange(self, source: EnvSource) -> None:
        """Follows a source that differs from its own at most in how answers are read."""
        self.observation_layout, self.action_layout = self.info.layouts(source.action_mask, source.pairing)
        self._write = self.observation_layout.write
        self._decode = self.action_layout.decode
        self._mask_layout = self.observation_layout.mask
        self._logged_keys = (*source.logged_keys, *source.info_keys)
        self._needed_keys = source.info_keys

    def reset(self, seed: int, out: Observations) -> None:
        """Starts an episode, and writes its first observation into `out`."""
        is_first = self.latest_info is None
        try:
            if self.generators.are_needed:
                with self.generators.swapped_in(seed):
                    result = self.env.reset(seed=seed)
            else:
                result = self.env.reset(seed=seed)
        except (Exception, SystemExit) as error:
            raise raised_in("reset()", error) from error
        self.observation, self.latest_info = reset_result(result)
        if self._mask_layout and is_first and not self.mask_convention():
            raise masks.no_mask(self._source.name)
        try:
            self._write(self.observation, out)
            if self._mask_layout:
                out[MASK][...] = self._mask_layout.read(self._given_mask())
        except (BadObservation, BadMask) as error:
            raise Misbehaviour(f"after reset(), {error}") from None

    def mask_convention(self) -> str:
        """Where the environment offers an action mask, as far as is known, or nothing."""
        return masks.mask_convention(self.info.observation_space, self._ask_for_mask is not None, self.latest_info)

    def _given_mask(self) -> Any:
        assert self._mask_layout
        if self._mask_layout.is_in_observation:
            return part_at(self.observation, (MASK,))
        if self._ask_for_mask:
            try:
                with self._own_generators():
                    return self._ask_for_mask()
            except Exception as error:
                raise raised_in(masks.BY_METHOD, error) from error
        return self.latest_info.get(MASK) if isinstance(self.latest_info, dict) else None

    def _own_generators(self) -> contextlib.AbstractContextManager[None]:
        return self.generators.swapped_in() if self.generators.are_needed else contextlib.nullcontext()

    def call(self, call: MethodCall) -> Any:
        """Calls a method of the environment or of a wrapper, and returns its answer."""
        if not (method := find_method(self.env, call.name)):
            raise no_such_method(self.env, call.name)
        with self._own_generators():
            return call.make(method)

    def begin_step(self, action: np.ndarray) -> None:
        """Starts the step that `step` will collect. Only a `native` environment can."""
        assert self.native
        self.native.begin_step(self._decode(action))

    def step(self, action: np.ndarray, out: Observations) -> StepResult:
        """Takes an agent's action row, and writes the next observation into `out`."""
        action = self._decode(action)
        try:
            if self.generators.are_needed:
                with self.generators.swapped_in():
                    result = self.env.step(action)
            else:
                result = self.env.step(action)
        except (Exception, SystemExit) as error:
            if _is_from_the_old_api(error):
                raise wrong_length(4) from error
            raise raised_in("step()", error) from error
        try:
            self.observation, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            raise wrong_length(len(result) if isinstance(result, tuple | list) else 1) from None
        self.latest_info = info
        if not (isinstance(reward, float) and -MAX_REWARD <= reward <= MAX_REWARD):
            is_whole = type(reward) is int and -MAX_REWARD <= reward <= MAX_REWARD
            reward = float(reward) if is_whole else as_reward(reward)
        if terminated is not False:
            terminated = as_flag("terminated", terminated)
        if truncated is not False:
            truncated = as_flag("truncated", truncated) and not terminated
        try:
            self._write(self.observation, out)
            if self._mask_layout:
                out[MASK][...] = self._mask_layout.read(self._given_mask(), is_final=terminated or truncated)
            has_info = isinstance(info, dict) and info
            report = report_of(info, self._logged_keys, self.action_layout) if has_info else None
        except (BadObservation, BadMask, BadAction) as error:
            raise Misbehaviour(str(error)) from None
        for key in self._needed_keys:
            if not (report and key in report.logged):
                raise Misbehaviour(f"the agent needs a finite number in each step's info['{key}'], but this has none")
        return reward, terminated, truncated, report

    def can_sense(self) -> bool:
        """Whether it has a method `sense`. Refuses a wrapper through which that cannot be called."""
        self._sense = find_sensing(self.env)
        return self._sense is not None

    def sense(self, out: Observations) -> None:
        """Writes a fresh observation into `out`. Call `can_sense` first."""
        assert self._sense
        try:
            with self._own_generators():
                self.observation = self._sense()
            self._write(self.observation, out)
            if self._mask_layout and self._mask_layout.is_in_observation:
                out[MASK][...] = self._mask_layout.read(self._given_mask())
        except (BadObservation, BadMask) as error:
            raise Misbehaviour(f"after sense(), {error}") from None
        except Exception as error:
            raise raised_in("sense()", error) from error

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
        """Closes the environment once, and ignores any error. The user's object stays open, unless it is hardware."""
        was_open = self._is_open
        self._is_open = False
        if was_open and (not self._source.is_object or self._source.is_hardware or declares_hardware(self.env)):
            # A broken environment must not hide the error that broke it.
            with contextlib.suppress(Exception):
                self.env.close()


def reset_result(result: Any) -> tuple[Any, dict[str, Any]]:
    """The observation and the info. Raises `Misbehaviour` unless that is what `reset` gave."""
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict)):
        raise Misbehaviour("reset() must return (observation, info), with a dict as info")
    return result[0], result[1]


def _is_from_the_old_api(error: BaseException) -> bool:
    """Gymnasium's own wrappers trip over a four-tuple before it can be checked. The user's code may say the same."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return "expected 5, got 4" in str(error) and frame.f_globals.get("__name__", "").startswith("gymnasium.")


def wrong_length(length: int) -> Misbehaviour:
    """The fault of a step that gave so many values."""
    old = " (the old Gym API's four-tuple)" if length == 4 else ""
    return Misbehaviour(
        f"step() returned {length} values{old}. It must return 5: (observation, reward, terminated, truncated, info)"
    )


def as_reward(value: Any) -> float:
    """A reward as a float. Raises `Misbehaviour` unless it is one finite number."""
    reward = scalar(value)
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
    flag = scalar(value)
    if not isinstance(flag, numbers.Real) or flag not in (0, 1):
        raise Misbehaviour(f"{name} must be True or False, but is {str(value)[:40]}")
    return bool(flag)
