"""The settings of cloning and GAIL."""

import functools
from dataclasses import dataclass
from typing import ClassVar, Literal

from reverie.config.conditions import ACTS
from reverie.config.fields import Config, setting
from reverie.config.layers import Settings
from reverie.core.errors import InputError

DEFAULT_CLONING_EPOCHS = 100
MOST_CLONING_EPOCHS = 100_000
MOST_CRITIC_STEPS = 25_000  # for which a clone waits, by default
_CLONES = ("demos", "bc_epochs or not gail")

_of_cloning = functools.partial(setting, needs=_CLONES)
_of_gail = functools.partial(setting, needs="gail")


def _quarter_of_the_run(settings: Settings) -> int:
    return min(settings.values.get("steps", 0) // 4, MOST_CRITIC_STEPS)


@dataclass(frozen=True, kw_only=True)
class ImitationConfig(Config):
    """What PPO does with demonstrations."""

    can_pretrain: ClassVar[bool] = True
    learns_offline: ClassVar[bool] = True

    demo_every: int = setting(1, "Use every k-th demonstrated step, from a random offset.", low=1, needs="demos")
    demo_start: float = setting(
        0.0, "Use each demonstration from this share of its length.", low=0, high=1, needs="demos"
    )
    demo_end: float = setting(
        1.0, "Use each demonstration up to this share of its length.", low=0, high=1, needs="demos"
    )

    bc_epochs: int | None = setting(
        None,
        f"Epochs of behaviour cloning on demos, before PPO. By default {DEFAULT_CLONING_EPOCHS}, or 0 with gail.",
        low=0,
        high=MOST_CLONING_EPOCHS,
        zero_is_off=True,
        needs=("demos", "not offline_updates"),
    )
    bc_batch_size: int = _of_cloning(128, "Rows in a minibatch of cloning.", low=1)
    bc_learning_rate: float = _of_cloning(1e-3, "Adam's step size for cloning; it halves after each fifth.", above=0)
    bc_held_out: float = setting(
        0.1,
        "Share of the demonstrations that only measures the cloning.",
        low=0,
        high=0.9,
        needs=(ACTS, *_CLONES),
        when={"is_offline": lambda settings: settings["offline_held_out"]},
    )
    bc_log_std: float = setting(
        -2.5,
        "The log-std with which PPO goes on from a cloned policy.",
        low=-9.9,
        high=1.9,
        needs=(*_CLONES, "is_continuous"),
    )
    bc_rate_factor: float = setting(
        0.1, "After cloning, the actor learns at this share of learning_rate.", above=0, needs=(ACTS, *_CLONES)
    )
    bc_critic_steps: int = setting(
        0,
        "After cloning, only the critic learns for this many steps.",
        low=0,
        needs=(ACTS, *_CLONES),
        default_when={("demos", "not gail"): _quarter_of_the_run},
    )

    gail: bool = setting(
        False,
        "Learn from a discriminator's reward for looking like the demos.",
        needs=(ACTS, "demos"),
        when={"is_offline": False},
    )
    gail_actions: bool = _of_gail(True, "The discriminator sees actions as well as observations.")
    gail_reward: Literal["vanilla", "logit", "negative"] = _of_gail(
        "vanilla", "-ln(1 - D), which favours staying alive; ln D - ln(1 - D); or ln D, which favours finishing."
    )
    gail_env_weight: float = _of_gail(
        0.0, "Share of the environment's reward in the mix.", low=0, high=1, can_change=True
    )
    gail_penalty: float = _of_gail(10.0, "Weight of the discriminator's gradient penalty.", low=0)
    gail_entropy: float = _of_gail(0.0, "Weight of the discriminator's entropy bonus.", low=0)
    gail_learning_rate: float = _of_gail(
        3e-4, "Adam's step size for the discriminator; it follows lr_schedule.", above=0
    )
    gail_batch_size: int = _of_gail(128, "Rows from each side in a step of the discriminator.", low=1, high=65_536)
    gail_updates: int | None = _of_gail(
        None,
        "The discriminator's steps for each rollout. By default, enough to see a quarter of it.",
        low=1,
        high=10_000,
    )
    gail_hidden_sizes: tuple[int, ...] = _of_gail((256, 256), "The discriminator's tanh layers.", low=1, high=8192)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.demo_start >= self.demo_end:
            raise InputError(f"demo_start must be less than demo_end, got {self.demo_start} and {self.demo_end}.")

    def cloning_epochs(self, has_demos: bool) -> int:
        """How many the run has. Refuses settings that need demonstrations without any, and the reverse."""
        epochs = DEFAULT_CLONING_EPOCHS * (has_demos and not self.gail) if self.bc_epochs is None else self.bc_epochs
        if (epochs or self.gail) and not has_demos:
            raise InputError(
                f"{'gail' if self.gail else 'bc_epochs'} needs demonstrations. Give them with --demos PATH."
            )
        if has_demos and not (epochs or self.gail):
            raise InputError(
                "With bc_epochs 0 and gail off, ppo has no use for demos. Turn one on, or leave out demos."
            )
        return epochs
