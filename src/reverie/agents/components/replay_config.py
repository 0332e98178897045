"""The settings of the agents that learn from replay."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from reverie.config.conditions import ACTS, IMITATES
from reverie.config.fields import Config, setting
from reverie.config.layers import Settings
from reverie.core.errors import InputError
from reverie.maths.schedules import Schedule

USUAL_PRETRAINING = 1000
USUAL_OFFLINE_UPDATES = 10_000
_SPARE_FRAMES = 2500  # a memory must hold a few of the longest windows
_TO_HOLD_THE_DATA = {"is_offline": lambda settings: settings["offline_frames"] + _SPARE_FRAMES}
_STARTS_FROM_DEMOS = ("demos", "not learning_starts", "not init_from")


def pretraining_setting(usual: int, offline: Callable[[Settings], int], *, yields_to_warm_up: bool = True) -> Any:
    """The field `pretrain_updates`, with its defaults before a run's first step and in an offline run."""
    by_default = _STARTS_FROM_DEMOS if yields_to_warm_up else ("demos", "not init_from")
    unless = "With no warm-up" if yields_to_warm_up else "Without init_from"
    return setting(
        0,
        f"Updates on the demos alone, before the first step. {unless}, {usual} by default.",
        low=0,
        needs=(ACTS, "demos"),
        excludes="learning_starts",
        default_when={by_default: usual},
        when={
            # Without them, its first move would be a random one.
            (*_STARTS_FROM_DEMOS, "hardware"): lambda settings: settings["pretrain_updates"] or usual,
            "is_offline": lambda settings: settings["offline_updates"] or offline(settings),
        },
    )


@dataclass(frozen=True, kw_only=True)
class ReplayConfig(Config):
    """The fields that a `SequenceReplay` and its clock read."""

    learning_rate: float = setting(5e-4, "Adam's step size.", above=0, can_change=True)
    lr_schedule: Schedule = setting("constant", "linear falls to 0; step halves after each fifth of the run.")
    batch_size: int = setting(64, "Rows that an update draws from the replay memory.", low=1, high=65_536)
    buffer_size: int = setting(100_000, "Frames in the replay memory.", low=1, needs=ACTS, when=_TO_HOLD_THE_DATA)
    learning_starts: int = setting(
        1000,
        "Random steps before the first update.",
        low=0,
        needs=ACTS,
        excludes="pretrain_updates",
        when={"is_offline": 0, ("demos", "hardware"): 0},
    )
    train_freq: int = setting(2, "Environment steps for each gradient_steps updates.", low=1, needs=ACTS)
    gradient_steps: int = setting(1, "Updates for each train_freq steps.", low=1, high=1000, needs=ACTS)
    demo_buffer_size: int = setting(
        100_000,
        "Frames in the memory of demonstrations.",
        low=1,
        needs=("keeps_demos_apart", ACTS, IMITATES),
        when=_TO_HOLD_THE_DATA,
    )
    pretrain_updates: int = pretraining_setting(USUAL_PRETRAINING, lambda _: USUAL_OFFLINE_UPDATES)


@dataclass(frozen=True, kw_only=True)
class TransitionConfig(ReplayConfig):
    """The fields that a `Replay` reads."""

    learns_offline: ClassVar[bool] = True

    gamma: float = setting(0.99, "Weight of a reward one step later.", low=0, high=1)
    n_steps: int = setting(3, "Rewards summed before bootstrapping; 1 is off.", low=1, high=1000)
    normalize_observations: bool = setting(
        True, "Standardise non-image observations, and clip them to ±10.", needs="has_vectors"
    )
    least_spread: float = setting(
        0.0, "Standardising divides by at least this, so jitter is not blown up.", low=0, needs="normalize_observations"
    )
    frame_stack: int = setting(1, "How many of the latest observations the policy sees.", low=1, high=64)
    encoder: str = setting("", "An encoder of your own, by the name that it was registered under.")
    hindsight: bool = setting(
        False, "Also learn each step as if its goal had been one that the episode reached.", needs="has_env"
    )
    hindsight_share: float = setting(
        0.8, "The share of drawn rows that get such a goal.", above=0, high=1, needs="hindsight"
    )


def played(settings: Settings) -> int:
    """`play` as it was given, or else half the chunk."""
    return int(settings.values.get("play") or max(settings["chunk"] // 2, 1))


@dataclass(frozen=True, kw_only=True)
class ChunkLengths(TransitionConfig):
    """With the lengths of a plan, for an agent whose greedy plans take no noise."""

    network_fields: ClassVar[tuple[str, ...]] = ("chunk",)
    acting_fields: ClassVar[tuple[str, ...]] = ("play",)

    chunk: int = setting(16, "Consecutive actions that are learned and planned together.", low=1, high=256)
    play: int = setting(
        8,
        "How many of them are played before the next plan; by default half.",
        low=1,
        high=256,
        default_when={"chunk": played},
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.play > self.chunk:
            raise InputError(f"play must be at most chunk, got {self.play} and {self.chunk}.")


@dataclass(frozen=True, kw_only=True)
class ChunkConfig(ChunkLengths):
    """With the fields that a `ChunkPolicy` and a `ChunkReplay` read."""

    acting_fields: ClassVar[tuple[str, ...]] = ("temperature",)

    temperature: float = setting(
        0.7, "The spread of a plan's noise: 1 copies all the data's variety.", low=0, high=2, can_change=True
    )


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
