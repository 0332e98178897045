"""The flow agent's settings."""

import functools
from dataclasses import dataclass
from typing import ClassVar, Literal

from reverie.agents.components.replay_config import ChunkConfig, played, pretraining_setting
from reverie.config.conditions import ACTS, IMITATES
from reverie.config.fields import setting
from reverie.config.layers import Settings
from reverie.core.errors import InputError
from reverie.maths.schedules import Schedule

CLONING_UPDATES = 30_000
_FEWEST_UPDATES = 5000
_PASSES = 1000
_of_cameras = functools.partial(setting, needs=("has_images", "not encoder"))
_of_critics = functools.partial(setting, needs=("improve", "not is_unrewarded"))
_handed_on = functools.partial(setting, needs="improve")  # a clone keeps these for the run that goes on from it
_CANNOT_IMITATE = (ACTS, *(f"not {name}" for name in IMITATES.split(" or ")))


def _updates_for_the_data(settings: Settings) -> int:
    """A small dataset is learned long before the usual number."""
    updates = round(_PASSES * settings["offline_frames"] / settings["batch_size"], -2)
    return min(max(int(updates), _FEWEST_UPDATES), CLONING_UPDATES)


def _refuse_to_only_clone(_: Settings) -> bool:
    raise InputError(
        "With improve off, flow learns only from demonstrations and corrections, and this run has neither. "
        "Give --demos PATH, or leave out --no-improve."
    )


@dataclass(frozen=True, kw_only=True)
class FlowConfig(ChunkConfig):
    """Flow matching on chunks of actions: it clones people's demonstrations, and with rewards improves on them."""

    network_fields: ClassVar[tuple[str, ...]] = ("width", "depth", "image_encoder", "image_features")
    critic_fields: ClassVar[tuple[str, ...]] = ("play", "hidden_sizes")
    acting_fields: ClassVar[tuple[str, ...]] = ("flow_steps", "candidates", "margin")
    usual_held_out: ClassVar[float] = 0.02  # that loss says little about how well it plays

    learning_starts: int = setting(1000, excludes="")  # it must not turn the cloning off unasked
    pretrain_updates: int = pretraining_setting(CLONING_UPDATES, _updates_for_the_data, yields_to_warm_up=False)
    batch_size: int = setting(256, "Rows in an update; with demos, half of them are theirs.", low=2, high=65_536)
    buffer_size: int = 1_000_000
    train_freq: int = 8
    learning_rate: float = setting(2e-3, "The flow's step size, while it clones.", above=0, can_change=True)
    lr_schedule: Schedule = setting("linear", "It runs over the cloning, and again over the steps.")
    online_rate_share: float = setting(
        0.02,
        "The share of learning_rate that a clone starts its steps with.",
        low=0,
        high=1,
        needs=(ACTS, "pretrain_updates or init_from"),
    )
    weight_decay: float = setting(0.05, "AdamW's, for every weight.", low=0, high=1)
    jitter: float = setting(
        0.4,
        "The most noise on a demonstration's standardised vector. It fades as the flow's loss falls below 0.2.",
        low=0,
        zero_is_off=True,
        needs="normalize_observations",
    )

    width: int = setting(256, "Of the flow's layers.", low=2, high=8192)
    depth: int = setting(4, "The flow's residual blocks.", low=1, high=64)
    flow_steps: int = setting(10, "Euler steps from noise to a chunk.", low=1, high=100)
    image_encoder: Literal["auto", "nature", "robot", "small", "grid", "flatten"] = _of_cameras(
        "auto", "The CNN for each image; auto picks by its size."
    )
    image_features: int = _of_cameras(128, "Width of the one projection of all cameras.", low=1, high=8192)
    shift_pixels: int = setting(
        4, "Shift images by up to this much in updates; 0 is off.", low=0, high=64, zero_is_off=True, needs="has_images"
    )

    improve: bool = setting(
        True,
        "Learn critics from any rewards, and follow them. Without that, it only clones.",
        when={("not improve", *_CANNOT_IMITATE): _refuse_to_only_clone},
    )
    gamma: float = _of_critics(0.99)
    n_steps: int = _of_critics(
        8,
        "Rewards summed before bootstrapping: at most play, and by default that.",
        default_when={"improve": played},
    )
    candidates: int = _handed_on(16, "Chunks that are drawn for a plan; the critics pick one.", low=1, high=256)
    margin: float = _handed_on(
        0.005, "The least gain that the critics act on, as a share of the largest return.", low=0, can_change=True
    )
    critic_warmup: int = _of_critics(1000, "Updates of the critics before they have a say.", low=0)
    critic_learning_rate: float = _of_critics(1e-3, "The critics' step size.", above=0, can_change=True)
    tau: float = _of_critics(0.02, "How far each update moves the target value to the online one.", above=0, high=1)
    hidden_sizes: tuple[int, ...] = _handed_on((128, 128), "Hidden layers of each critic.", low=2, high=8192)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.improve and self.n_steps > self.play:
            raise InputError(
                f"n_steps must be at most play, got {self.n_steps} and {self.play}: "
                "a critic sees only the actions that are played. Leave it out."
            )
