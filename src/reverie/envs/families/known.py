"""The known families of environments: how each is registered, and its quirks."""

import functools
import importlib
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from reverie.core.errors import import_extra
from reverie.core.spaces import Leaf
from reverie.envs.families import atari
from reverie.envs.families.plain import make_plain
from reverie.envs.families.rendering import choose_backend
from reverie.envs.families.robots import adapt_dm_control, mend_quadruped, register_meta_world

_MARK = "_reverie_family"

Adapter = Callable[[Leaf, Any], Any]


def _as_stored(leaf: Leaf, column: Any) -> Any:
    return column


@dataclass(frozen=True)
class Family:
    """A group of environments that share an extra, a way to register and an adapter."""

    name: str
    package: str  # where the family's environment classes live
    needs: tuple[str, ...] = ()  # modules that the extra of the family's name installs
    ids: str = "(?!)"  # the ids that exist only once `register` has run
    prepare: Callable[[], object] = lambda: None  # before its modules are imported
    register: Callable[[], object] = lambda: None
    make: Callable[[EnvSpec, dict[str, Any]], gym.Env] = make_plain
    adapt_stored: Adapter = _as_stored  # what `make` does to an observation, for a column that was stored without it
    time_limit: int | None = None  # where the simulator has one of its own

    def load(self, env_id: str) -> None:
        """Imports the family's packages and registers its ids, or says which extra `env_id` needs."""
        self.prepare()
        with warnings.catch_warnings():  # dm_control would turn on every deprecation warning, for each time it comes
            for module in self.needs:
                import_extra(module, self.name.replace("_", "-"), env_id)
        self.register()


def _route_mujoco_warnings() -> None:
    """By default MuJoCo prints each one every time, and writes a log file into the current folder."""
    import mujoco

    if mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(_warn_for_mujoco)


def _warn_for_mujoco(message: str) -> None:
    category = DeprecationWarning if "deprecated" in message else RuntimeWarning
    warnings.warn(f"MuJoCo: {message}", category, stacklevel=1)


class _ForgetStickyAction(gym.Wrapper):
    """MinAtar carries its last action over a reset, so a seed alone would not determine an episode."""

    def reset(self, **kwargs: Any) -> Any:
        result = self.env.reset(**kwargs)
        self.env.unwrapped.game.last_action = 0  # type: ignore[attr-defined]
        return result


def _register_minatar() -> None:
    if "MinAtar/Breakout-v1" not in gym.registry:
        importlib.import_module("minatar.gym").register_envs()


@functools.cache
def _minigrid_channels() -> tuple[np.ndarray, np.ndarray]:
    """For each one-hot channel: which of a cell's three codes it reads, and the value that it marks."""
    from minigrid.core.constants import COLOR_TO_IDX, OBJECT_TO_IDX, STATE_TO_IDX

    sizes = [len(OBJECT_TO_IDX), len(COLOR_TO_IDX), len(STATE_TO_IDX)]
    return np.repeat(np.arange(3), sizes), np.concatenate([np.arange(size, dtype=np.uint8) for size in sizes])


def _make_minigrid(spec: EnvSpec, args: dict[str, Any]) -> gym.Env:
    """A cell's object, colour and state are codes, not brightnesses: each becomes one-hot channels."""
    env = make_plain(spec, args)
    source, code = _minigrid_channels()
    parts = dict(env.observation_space.spaces)  # type: ignore[attr-defined]
    parts["image"] = gym.spaces.Box(0, 1, (*parts["image"].shape[:2], len(code)), np.bool_)
    return gym.wrappers.TransformObservation(
        env, lambda seen: {**seen, "image": seen["image"][..., source] == code}, gym.spaces.Dict(parts)
    )


def _adapt_stored_minigrid(leaf: Leaf, column: Any) -> Any:
    source, code = _minigrid_channels()
    holds_codes = leaf.shape[2:] == code.shape and column.shape[1:] == (*leaf.shape[:2], 3)
    return column[()][..., source] == code if holds_codes else column


def _register_dm_control() -> None:
    _route_mujoco_warnings()
    mend_quadruped()


def _make_dm_control(spec: EnvSpec, args: dict[str, Any]) -> gym.Env:
    ours = {name: args[name] for name in ("action_repeat", "cameras", "image_size", "shadows") if name in args}
    return adapt_dm_control(make_plain(spec, {name: args[name] for name in args.keys() - ours.keys()}), **ours)


FAMILIES = (
    Family("classic", "gymnasium.envs.classic_control"),
    Family("box2d", "gymnasium.envs.box2d", ("Box2D", "pygame")),
    Family(
        "mujoco",
        "gymnasium.envs.mujoco",
        ("mujoco", "imageio"),
        prepare=choose_backend,
        register=_route_mujoco_warnings,
    ),
    Family(
        "atari",
        "ale_py",
        ("ale_py", "cv2"),
        ids=r"ALE/|\w+NoFrameskip-v\d",
        register=atari.quieten,
        make=atari.make_atari,
        time_limit=27_000,
    ),
    Family(
        "minatar",
        "minatar",
        ("minatar",),
        ids="MinAtar/",
        register=_register_minatar,
        make=lambda spec, args: _ForgetStickyAction(make_plain(spec, args)),
    ),
    Family(
        "minigrid",
        "minigrid",
        ("minigrid",),
        ids="MiniGrid-|BabyAI-",
        make=_make_minigrid,
        adapt_stored=_adapt_stored_minigrid,
    ),
    Family(
        "dm_control",
        "shimmy",
        ("dm_control.suite", "shimmy"),
        ids="dm_control/",
        prepare=choose_backend,
        register=_register_dm_control,
        make=_make_dm_control,
    ),
    Family(
        "metaworld",
        "reverie.envs.families.robots",
        ("metaworld",),
        ids="meta-?world/",
        prepare=choose_backend,
        register=register_meta_world,
    ),
)


def register_family_of(env_id: str) -> None:
    """Loads the family that an id belongs to, if the id exists only once that is loaded."""
    for family in FAMILIES:
        if re.match(family.ids, env_id, re.IGNORECASE):
            family.load(env_id)


def adapter_of_stored(family: str) -> Adapter:
    """The `adapt_stored` of the family of that name, if there is one."""
    return next((each.adapt_stored for each in FAMILIES if each.name == family), _as_stored)


def mark_as_adapted(env: Any, family: Family) -> None:
    """Lets `family_within` find the family below any wrappers that a user adds."""
    setattr(env.unwrapped, _MARK, family.name)


def is_marked(env: Any) -> bool:
    """Whether it was made by its id here, with its family's adapter."""
    return hasattr(getattr(env, "unwrapped", env), _MARK)


def family_within(env: Any) -> tuple[Family | None, bool]:
    """The family of an environment that has been made, and whether it has all of that family's adapter."""
    innermost = getattr(env, "unwrapped", env)
    if marked := next((family for family in FAMILIES if family.name == getattr(innermost, _MARK, None)), None):
        return marked, True
    spec = getattr(innermost, "spec", None)
    family = family_of(spec) if isinstance(spec, EnvSpec) else None
    return family, family is not None and family.make is make_plain


def family_of(spec: EnvSpec) -> Family | None:
    """The family of a registered environment, going by the package of its entry point, or None."""
    entry = getattr(spec.entry_point, "func", spec.entry_point)  # a partial's own function
    entry = entry if isinstance(entry, str) else getattr(entry, "__module__", "")
    module = entry.partition(":")[0] + "."
    found = next((family for family in FAMILIES if module.startswith(family.package + ".")), None)
    # Shimmy also serves other simulators.
    return None if found and found.package == "shimmy" and spec.namespace != found.name else found
