"""SAC's settings."""

import functools
from dataclasses import dataclass
from typing import ClassVar, Literal

from reverie.agents.components.replay_config import TransitionConfig
from reverie.agents.components.scouting.config import HAS_A_START, ScoutConfig
from reverie.config.conditions import ACTS, IMITATES
from reverie.config.fields import setting
from reverie.config.layers import Settings
from reverie.core.errors import InputError
from reverie.maths.schedules import Schedule

_of_iql = functools.partial(setting, needs="pretrain_updates or is_offline")
_of_cameras = functools.partial(setting, needs=("has_images", "not encoder"))


def _many_joints(settings: Settings) -> bool:
    """Narrow critics do well up to HalfCheetah's six, in half the time, and fall far short on Ant's eight."""
    return settings["continuous_actions"] > 6


@dataclass(frozen=True, kw_only=True)
class SACConfig(ScoutConfig, TransitionConfig):
    """Soft actor-critic: off-policy, for continuous actions, from state, cameras and demonstrations."""

    network_fields: ClassVar[tuple[str, ...]] = (
        *("norm", "unit_weights", "actor_sizes", "keep_sparse_small"),
        *("normalize_observations", "least_spread", "frame_stack", "encoder", "image_encoder", "image_features"),
    )
    critic_fields: ClassVar[tuple[str, ...]] = (
        *("distributional", "n_atoms", "reward_scaling", "n_critics", "hidden_sizes"),
    )
    acting_fields: ClassVar[tuple[str, ...]] = ("straightness",)  # to straighten a trained actor undoes its skill

    scout: Literal["auto", "on", "off"] = setting("auto", when={f"{HAS_A_START} or hindsight": "off"})
    n_steps: int = 1
    batch_size: int = setting(256, "Rows in an update; with demos, half of them are theirs.", low=2, high=65_536)
    train_freq: int = 1
    buffer_size: int = 1_000_000
    learning_rate: float = setting(
        1e-3,
        "Adam's step size. With straightness and no warm-up, a new actor starts flat and has 0.003 by default.",
        above=0,
        can_change=True,
        default_when={("straightness", "not learning_starts", "not init_from"): 3e-3},
    )
    lr_schedule: Schedule = "linear"
    final_rate_share: float = setting(
        0.5, "The share of learning_rate that lr_schedule ends on.", low=0, high=1, needs="not lr_schedule=constant"
    )
    tau: float = setting(0.02, "How far each update moves the target critics to the online ones.", above=0, high=1)
    actor_update_every: int = setting(
        3, "Critic updates for each of the actor and the temperature.", low=1, high=1000, needs=ACTS
    )
    initial_temperature: float = setting(
        0.01, "The entropy's weight at the start; it is then learned.", above=0, needs="not init_from"
    )
    entropy_per_dimension: float = setting(
        -0.5,
        "The entropy to aim for, for each dimension of the action.",
        low=-10,
        high=0.69,
        can_change=True,
        needs=ACTS,
    )
    bc_weight: float = setting(
        0.0,
        "Pulls the actor towards the demonstrated actions, relative to the mean |Q|.",
        low=0,
        can_change=True,
        needs=(ACTS, IMITATES),
    )
    steady_clone: bool = setting(
        False,
        "Keep a clone's standardising, and while rewards have been few, its small noise and up to 20 times bc_weight.",
        needs=(ACTS, "demos or init_from"),
    )
    straightness: float = setting(
        0.0,
        "Keeps the actor near to linear around the demonstrations. It counts for less beyond 1,000 steps of them.",
        low=0,
        needs=("demos", "normalize_observations", "bc_weight or pretrain_updates or is_offline"),
    )
    expectile: float = _of_iql(0.7, "Before the first step: IQL's value is this expectile of Q.", low=0.5, high=0.999)
    advantage_weight: float = _of_iql(10.0, "IQL's β: how much better actions are favoured; 0 is cloning.", low=0)

    keep_sparse_small: bool = setting(
        True,
        "Standardise a feature that is often 0, such as a contact force, by its size where it is not.",
        needs="normalize_observations",
    )
    norm: Literal["batch", "layer", "none"] = setting("layer", "The normalisation in each hidden layer.")
    unit_weights: bool = setting(True, "Keep each unit's incoming weights at length 1.")
    distributional: bool = setting(True, "The critics learn a distribution over atoms from -5 to 5.")
    n_atoms: int = setting(101, "Atoms in that distribution.", low=2, high=1024, needs="distributional")
    reward_scaling: Literal["peak", "std", "none"] = setting(
        "peak", "Divide rewards by the spread of discounted returns; peak also keeps the largest within ±5."
    )

    n_critics: int = setting(
        2, "With more than 2, targets take the lower of a random pair, and the actor the mean.", low=1, high=64
    )
    hidden_sizes: tuple[int, ...] = setting(
        (128, 128),
        "Hidden layers of each critic. With over 6 action dimensions, twice as wide by default.",
        low=2,
        high=8192,
        default_when={_many_joints: (256, 256)},
    )
    actor_sizes: tuple[int, ...] = setting((128, 128), "Hidden layers of the actor.", low=2, high=8192)
    image_encoder: Literal["auto", "nature", "robot", "small", "grid", "flatten"] = _of_cameras(
        "auto", "The CNN for each image; auto picks by its size."
    )
    image_features: int = _of_cameras(64, "Width of the projection of all cameras.", low=1, high=8192)
    shift_pixels: int = setting(
        4, "Shift images by up to this much in updates; 0 is off.", low=0, high=64, zero_is_off=True, needs="has_images"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.hidden_sizes and self.actor_sizes):
            raise InputError("hidden_sizes and actor_sizes each need at least one layer for sac.")
        if self.distributional and self.reward_scaling == "none":
            raise InputError(
                "A distributional critic holds values within ±5, so it needs reward_scaling. "
                "Set that to peak, or pass --no-distributional."
            )
        if self.unit_weights and self.norm == "none":
            raise InputError(
                "With unit_weights, only a normalisation's gains can change a layer's scale. "
                "Set norm to batch or layer, or pass --no-unit-weights."
            )
