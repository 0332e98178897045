"""Rainbow's settings."""

import functools
from dataclasses import dataclass
from typing import ClassVar, Literal

from reverie.agents.components.replay_config import SupportConfig
from reverie.agents.components.rnd_config import RNDConfig
from reverie.agents.components.scouting.config import HAS_A_START, ScoutConfig
from reverie.config.conditions import ACTS
from reverie.config.fields import setting
from reverie.core.errors import InputError

ImageEncoderName = Literal["auto", "nature", "data_efficient", "impala", "small", "grid", "flatten"]
INHERITED_EPSILON = 0.1  # acting wholly at random would waste a policy that is already trained
_EPSILON_OR_NO_NOISE = "exploration=epsilon or not noisy"

_of_epsilon = functools.partial(setting, needs=(ACTS, _EPSILON_OR_NO_NOISE, "exploration=epsilon or exploration=auto"))
_of_softmax = functools.partial(setting, needs=(ACTS, "exploration=softmax or exploration=mirl"))


@dataclass(frozen=True, kw_only=True)
class RainbowConfig(ScoutConfig, RNDConfig, SupportConfig):
    """Rainbow: off-policy Q-learning for discrete actions. With every switch off it is DQN."""

    network_fields: ClassVar[tuple[str, ...]] = (
        *("dueling", "distributional", "noisy", "n_atoms", "v_min", "v_max", "normalize_observations", "least_spread"),
        *("frame_stack", "encoder", "image_encoder", "impala_width", "impala_pooling"),
        *("hidden_sizes", "stream_sizes", "layer_norm", "d2rl", "d2rl_width"),
    )
    keeps_demos_apart: ClassVar[bool] = False

    scout: Literal["auto", "on", "off"] = setting(
        "auto", when={f"{HAS_A_START} or rnd or hindsight or exploration=softmax or exploration=mirl": "off"}
    )
    learning_starts: int = setting(1000, implies={"warm_up_rewards": 0})
    n_atoms: int = setting(51, needs="distributional")
    v_min: float | None = setting(None, needs="distributional")
    v_max: float | None = setting(None, needs="distributional")

    double: bool = setting(True, "The online network picks the next action, and the target network values it.")
    dueling: bool = setting(True, "Separate streams for the state's value and each action's advantage.")
    prioritized: bool = setting(True, "Replay steps in proportion to their loss.")
    distributional: bool = setting(True, "Learn the distribution of returns (C51); otherwise Huber loss.")
    noisy: bool = setting(True, "Learned noise on the weights of every linear layer.", when={"exploration=noisy": True})

    adam_eps: float = setting(1.5e-4, "Added to Adam's denominator.", low=1e-12)
    max_grad_norm: float = setting(10.0, "Limit on the gradient's norm; 0 is off.", low=0, zero_is_off=True)
    target_update_interval: int = setting(500, "Steps between copies to the target network.", low=1, replaced_by="tau")
    tau: float = setting(
        0.0, "In place of copies, how far each update moves the target; 0 is off.", low=0, high=1, zero_is_off=True
    )
    weight_decay: float = setting(0.0, "Adam's decoupled weight decay.", low=0)
    clip_rewards: bool = setting(False, "Learn from rewards clipped to ±1.")

    priority_loss: Literal["kl", "cross_entropy"] = setting(
        "kl", "A distributional row's loss and priority.", needs="distributional"
    )
    priority_alpha: float = setting(
        0.5, "Rows are drawn in proportion to priority to this power.", low=0, high=1, needs="prioritized"
    )
    priority_beta: float = setting(
        0.4, "Strength of the importance weights; it rises to 1.", low=0, high=1, needs="prioritized"
    )
    noisy_sigma: float = setting(
        0.5, "Starting size of the noise.", low=0, needs=("not init_from", "noisy"), implies={"noisy": True}
    )

    exploration: Literal["auto", "noisy", "epsilon", "softmax", "mirl"] = setting(
        "auto", "auto is noisy if the layers are, and otherwise epsilon.", needs=ACTS
    )
    exploration_initial_eps: float = _of_epsilon(
        1.0,
        "Starting chance of a random action.",
        low=0,
        high=1,
        can_change=True,
        when={"init_from": INHERITED_EPSILON},
    )
    exploration_final_eps: float = _of_epsilon(
        0.01, "Final chance of a random action.", low=0, high=1, can_change=True, needs=(ACTS, _EPSILON_OR_NO_NOISE)
    )
    exploration_fraction: float = _of_epsilon(0.1, "Share of the run over which that chance falls.", low=0, high=1)
    sample_eps: float | None = setting(
        None,
        "Chance of a random action in a sampled policy. By default 0 if noisy, else exploration_final_eps.",
        low=0,
        high=1,
    )
    warm_up_rewards: int = setting(
        0,
        "The random warm-up goes on until so many steps were paid, for at most a quarter of the run.",
        low=0,
        zero_is_off=True,
        needs=(ACTS, "not pretrain_updates"),
        # The first four give something to go on before any reward is met.
        when={"rnd or hindsight or demos or init_from or not learning_starts": 0},
    )
    softmax_beta_start: float = _of_softmax(0.001, "Inverse temperature of softmax and mirl at first.", low=1e-6)
    softmax_beta_middle: float = _of_softmax(1.0, "Inverse temperature after the first stage.", low=1e-6)
    softmax_beta_end: float = _of_softmax(100.0, "Inverse temperature after the second stage, and on.", low=1e-6)
    softmax_first_fraction: float = _of_softmax(0.1, "Share of the run in the first stage.", low=0, high=1)
    softmax_second_fraction: float = _of_softmax(0.2, "Share of the run in the second stage.", low=0, high=1)
    softmax_prior: tuple[float, ...] = _of_softmax(
        (), "A weight for each action: softmax's prior, and where MIRL's starts. By default they are equal.", above=0
    )
    mirl_prior_rate: float = setting(
        1e-4, "How far each step moves MIRL's prior to its policy.", low=0, high=1, needs="exploration=mirl"
    )

    image_encoder: ImageEncoderName = setting(
        "auto", "The CNN for each image; auto picks by its size.", needs=("has_images", "not encoder")
    )
    impala_width: int = setting(2, "Multiplies IMPALA's channels.", low=1, high=16, needs="image_encoder=impala")
    impala_pooling: int = setting(
        8, "Largest side of IMPALA's output; 0 is off.", low=0, zero_is_off=True, needs="image_encoder=impala"
    )
    hidden_sizes: tuple[int, ...] = setting((128, 128), "Hidden layers that both streams share.", low=1, high=8192)
    stream_sizes: tuple[int, ...] = setting((), "Hidden layers of each stream.", low=1, high=8192, replaced_by="d2rl")
    layer_norm: bool = setting(
        False, "Normalise each hidden layer before its ReLU.", needs="hidden_sizes or stream_sizes or d2rl"
    )
    d2rl: bool = setting(False, "In place of stream_sizes, four layers that each see the shared features.")
    d2rl_width: int = setting(256, "Width of those four layers.", low=1, high=8192, needs="d2rl")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.exploration == "noisy" and not self.noisy:
            raise InputError("exploration is noisy, but noisy is off. Turn it on, or set exploration to epsilon.")
