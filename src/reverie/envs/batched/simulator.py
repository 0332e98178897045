"""A batched environment's own dialect: how it resets, what it is seeded with, and where its methods are."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from reverie.core.arrays import device_of, to_device
from reverie.core.errors import InputError
from reverie.envs.calls import MethodCall, find_method, no_such_method
from reverie.envs.checked import Misbehaviour, raised_in, reset_result, wrong_length
from reverie.envs.masks import METHOD
from reverie.envs.snapshot import attribute_of, layers_of
from reverie.envs.source import EnvSource
from reverie.envs.spaces import describe_env
from reverie.envs.statistics import refuse_statistics


class Simulator:
    """Calls one batched environment, and raises `Misbehaviour` if that fails."""

    def __init__(self, source: EnvSource, env: Any) -> None:
        self.source = source
        self.env = env
        self.device: Any = None  # of its tensors, once it has given some
        # By this, Isaac Lab and mjlab say that the time limit is part of the task, so that nothing follows it.
        self.has_finite_horizon = getattr(attribute_of(env, "cfg"), "is_finite_horizon", False) is True
        self._innermost = layers_of(env)[-1]
        self._has_sub_envs = isinstance(self._innermost, SyncVectorEnv | AsyncVectorEnv)
        try:
            self.info = describe_env(env)
            if not source.allows_statistics:
                refuse_statistics(self.info.statistics_keepers)
            self.observation_layout, self.action_layout = self.info.layouts(source.action_mask, source.pairing)
            self.mode = self._reset_mode()
            self.ask_for_masks = self._mask_method()
            self._require_whole_batches()
        except BaseException:
            self.close()
            raise

    def _reset_mode(self) -> AutoresetMode:
        """The attribute goes first, as all of Gymnasium's vector environments of one class share their metadata."""
        env = self.env
        declared = attribute_of(env, "autoreset_mode") or (attribute_of(env, "metadata") or {}).get("autoreset_mode")
        if attribute_of(env, "auto_reset") is False:
            raise InputError(f"{self.source.name} has auto_reset off. Turn it on; its final observations are kept.")
        if declared is None and attribute_of(env, "is_vector_env"):  # Isaac Lab's and mjlab's contract
            return AutoresetMode.DISABLED if self._takes_env_ids else AutoresetMode.SAME_STEP
        try:
            mode = AutoresetMode(declared)
        except ValueError:
            raise InputError(
                f"{self.source.name} is a batch, but does not say how its episodes restart. Set its "
                "metadata['autoreset_mode'] to a gymnasium.vector.AutoresetMode. For ManiSkill, use ManiSkillVectorEnv."
            ) from None
        # These two can reset single rows, which saves the step that would only reset them. A wrapper may not allow it.
        is_bare = type(env) in (SyncVectorEnv, AsyncVectorEnv)
        return AutoresetMode.DISABLED if is_bare and mode is AutoresetMode.NEXT_STEP else mode

    @property
    def _takes_env_ids(self) -> bool:
        return getattr(attribute_of(self.env, "cfg"), "auto_reset", True) is False

    def _require_whole_batches(self) -> None:
        count = self.info.count
        batch_size = attribute_of(self.env, "batch_size")
        if attribute_of(self.env, "is_async") is True or (isinstance(batch_size, int) and 0 < batch_size < count):
            raise InputError(
                f"{self.source.name} steps whichever of its {count} environments are ready first. "
                "Leave out its batch_size."
            )

    def _mask_method(self) -> Callable[[], Any] | None:
        if method := find_method(self.env, METHOD):
            return method
        return (lambda: list(self._innermost.call(METHOD))) if self._sub_envs_have(METHOD) else None

    def _sub_envs_have(self, name: str) -> bool:
        """An `AsyncVectorEnv` would lose its workers if it were simply asked."""
        return self._has_sub_envs and all(self._innermost.call("has_wrapper_attr", name))

    def reset(self, seeds: Sequence[int]) -> tuple[Any, dict[str, Any]]:
        """Resets every row. Only Gymnasium's own two classes take a seed for each."""
        rest = [None] * (self.info.count - len(seeds))
        observations, info = self._reset(seed=[*seeds, *rest] if self._has_sub_envs else seeds[0])
        self.device = device_of(observations)
        return observations, info

    def reset_rows(self, rows: np.ndarray, seed_of: Callable[[int], int]) -> tuple[Any, dict[str, Any]]:
        """Resets some rows, of a batch that leaves that to its caller."""
        if self._takes_env_ids:
            return self._reset(env_ids=to_device(rows, self.device))
        chosen = np.zeros(self.info.count, bool)
        chosen[rows] = True
        if not self._has_sub_envs:
            return self._reset(options={"reset_mask": chosen})
        seeds = [seed_of(row) if is_chosen else None for row, is_chosen in enumerate(chosen.tolist())]
        return self._reset(seed=seeds, options={"reset_mask": chosen})

    def _reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        return reset_result(self.guarded("reset", lambda: self.env.reset(**options)))

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """The actions go as tensors to an environment that answers in them."""
        result = self.guarded("step", lambda: self.env.step(to_device(actions, self.device)))
        if not (isinstance(result, tuple | list) and len(result) == 5):
            raise wrong_length(len(result) if isinstance(result, tuple | list) else 1)
        if not isinstance(result[4], dict):
            raise Misbehaviour(f"step() must return a dict as its info, not a {type(result[4]).__name__}")
        return tuple(result)

    @staticmethod
    def guarded(name: str, call: Callable[[], Any]) -> Any:
        """The result of a call to the method of that name."""
        try:
            return call()
        except (Exception, SystemExit) as error:
            raise raised_in(f"{name}()", error) from error

    def call(self, call: MethodCall) -> list[Any]:
        """The answer of the batch's own method, or else those of all its environments."""
        if method := find_method(self.env, call.name):
            return [call.make(method)]
        if self._sub_envs_have(call.name):
            return list(call.make(functools.partial(self._innermost.call, call.name)))
        raise no_such_method(self.env, call.name)

    def close(self) -> None:
        """Closes the environment, unless it is the user's object, and ignores any error."""
        if not self.source.is_object:
            with contextlib.suppress(Exception):
                self.env.close()
