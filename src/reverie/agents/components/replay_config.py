"""The settings of the agents that learn from replay."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from reverie.config.fields import Config, setting
from reverie.core.errors import InputError
from reverie.maths.schedules import Schedule

USUAL_PRETRAINING = 1000
USUAL_OFFLINE_UPDATES = 10_000
_SPARE_FRAMES = 2500  # a memory must hold a few of the longest windows


@dataclass(frozen=True, kw_only=True)
class ReplayConfig(Config):
    """The fields that a `SequenceReplay` and its clock read."""

    learning_rate: float = setting(5e-4, "Adam's step size.", above=0, can_change=True)
    lr_schedule: Schedule = setting("constant", "linear falls to 0; step halves after each fifth of the run.")
    batch_size: int = setting(64, "Rows that an update draws from the replay memory.", low=1, high=65_536)
    buffer_size: int = setting(100_000, "Frames in the replay memory.", low=1)
    learning_starts: int = setting(1000, "Random steps before the first update.", low=0)
    train_freq: int = setting(2, "Environment steps for each gradient_steps updates.", low=1)
    gradient_steps: int = setting(1, "Updates for each train_freq steps.", low=1, high=1000)
    demo_buffer_size: int = setting(100_000, "Frames in the memory of demonstrations.", low=1)
    pretrain_updates: int = setting(
        0, f"Updates on the demos alone, before the first step. With no warm-up, {USUAL_PRETRAINING} by default.", low=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pretrain_updates and self.learning_starts:
            raise InputError("pretrain_updates takes the place of the random warm-up. Set learning_starts to 0.")

    @classmethod
    def fitted(cls, preset: dict[str, Any], given: Mapping[str, Any], count: int) -> dict[str, Any]:
        """On hardware, demonstrations take the place of random moves."""
        if given.get("demos") and (given.get("hardware") or given.get("pretrain_updates")):
            preset = preset | {"learning_starts": 0}
        has_warm_up = given.get("learning_starts", preset.get("learning_starts", cls.learning_starts))
        pretrains = given.get("demos") and not (has_warm_up or given.get("init_from"))
        return {"pretrain_updates": USUAL_PRETRAINING} | preset if pretrains else preset


@dataclass(frozen=True, kw_only=True)
class TransitionConfig(ReplayConfig):
    """The fields that a `Replay` reads."""

    gamma: float = setting(0.99, "Weight of a reward one step later.", low=0, high=1)
    n_steps: int = setting(3, "Rewards summed before bootstrapping; 1 is off.", low=1, high=1000)
    normalize_observations: bool = setting(True, "Standardise non-image observations, and clip them to ±10.")
    least_spread: float = setting(0.0, "Standardising divides by at least this, so jitter is not blown up.", low=0)
    frame_stack: int = setting(1, "How many of the latest observations the policy sees.", low=1, high=64)
    encoder: str = setting("", "An encoder of your own, by the name that it was registered under.")
    hindsight: bool = setting(False, "Also learn each step as if its goal had been one that the episode reached.")
    hindsight_share: float = setting(0.8, "The share of drawn rows that get such a goal.", above=0, high=1)

    @classmethod
    def offline_settings(
        cls, given: Mapping[str, Any], *, updates: int | None, held_out: float, frames: int
    ) -> dict[str, Any]:
        """Its memories hold just the data."""
        sizes = dict.fromkeys(("buffer_size", "demo_buffer_size"), frames + _SPARE_FRAMES)
        return sizes | dict(given) | {"pretrain_updates": updates or USUAL_OFFLINE_UPDATES, "learning_starts": 0}


@dataclass(frozen=True, kw_only=True)
class SupportConfig(TransitionConfig):
    """With the fields that a `ValueSupport` reads."""

    n_atoms: int = setting(51, "Atoms in the value support.", low=2, high=1024)
    v_min: float | None = setting(None, "The support's low end; by default it adapts.", low=-1e30, high=1e30)
    v_max: float | None = setting(None, "The support's high end; by default it adapts.", low=-1e30, high=1e30)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.v_min is not None and self.v_max is not None and self.v_min >= self.v_max:
            raise InputError(f"v_min must be less than v_max, got {self.v_min} and {self.v_max}.")
