"""PPO's settings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from reverie.agents.components.rnd_config import RNDConfig
from reverie.agents.ppo.imitation_config import ImitationConfig
from reverie.config.fields import setting
from reverie.core.errors import InputError
from reverie.maths.schedules import Schedule

LONGEST_USUAL_SEQUENCE = 32
CLONINGS_LEAST_SPREAD = 0.02  # in a few episodes, what hardly moves is noise that a clone would lean on
MOST_CRITIC_STEPS = 25_000  # for which a clone waits, by default
FEWEST_UPDATES = 20  # that a run keeps, where its rollouts are lengthened


@dataclass(frozen=True, kw_only=True)
class PPOConfig(RNDConfig, ImitationConfig):
    """Proximal Policy Optimization: on-policy, for discrete, continuous and mixed actions."""

    network_fields: ClassVar[tuple[str, ...]] = (
        "hidden_sizes",
        "activation",
        "layer_norm",
        "distribution",
        "state_dependent_std",
        "log_std_init",
        "normalize_observations",
        "least_spread",
        "encoder",
        "image_encoder",
        "image_features",
        "frame_stack",
        "crop_size",
        "recurrent",
        "recurrent_size",
        "critic_keys",
    )
    critic_fields: ClassVar[tuple[str, ...]] = ("shared_network", "normalize_values", "normalize_rewards")
    usually_keeps_critic: ClassVar[bool] = False  # the rewards may be other ones, and a clone has no critic

    n_steps: int = setting(128, "Steps taken in each environment between updates.", low=1)
    batch_size: int = setting(128, "Rows in a minibatch; an epoch's last one may be smaller.", low=1)
    n_minibatches: int = setting(
        0, "Minibatches in an epoch, in place of batch_size; 0 is off.", low=0, zero_is_off=True
    )
    n_epochs: int = setting(10, "Passes over each rollout.", low=1, high=1000)
    gamma: float = setting(0.99, "Weight of a reward one step later.", low=0, high=1, can_change=True)
    gae_lambda: float = setting(0.95, "0 trusts the critic, 1 trusts sampled returns.", low=0, high=1, can_change=True)

    clip_range: float = setting(0.2, "How far the probability ratio may move from 1.", above=0, can_change=True)
    clip_schedule: Schedule = setting("constant", "How clip_range falls over the run.")
    clip_range_vf: float = setting(0.0, "How far the critic's output may move; 0 is off.", low=0, zero_is_off=True)
    ent_coef: float = setting(0.0, "Weight of the entropy bonus.", low=0, can_change=True)
    bounds_coef: float = setting(
        0.0, "Weight of a penalty on means beyond the action's bounds, where noise no longer explores.", low=0
    )
    vf_coef: float = setting(0.5, "Weight of the critic's mean squared error.", low=0)
    target_kl: float = setting(
        0.0, "Skip the remaining epochs once one's mean KL passes this; 0 is off.", low=0, zero_is_off=True
    )

    learning_rate: float = setting(
        3e-4, "Adam's step size for the actor and any shared layers.", above=0, can_change=True
    )
    critic_learning_rate: float = setting(
        0.0, "Adam's step size for the critic; 0 uses learning_rate.", low=0, zero_is_off=True, can_change=True
    )
    lr_schedule: Literal["constant", "linear", "step", "adaptive"] = setting(
        "constant", "linear falls to 0; step halves after each fifth of the run; adaptive follows the KL."
    )
    desired_kl: float = setting(0.01, "The KL that an adaptive learning rate aims for.", above=0, can_change=True)
    actor_update_every: int = setting(1, "The actor steps on every k-th minibatch, the critic on all.", low=1)
    max_grad_norm: float = setting(0.5, "Limit on the gradient's norm; 0 is off.", low=0, zero_is_off=True)
    critic_max_grad_norm: float | None = setting(
        None, "Clip the critic's gradient apart, at this norm; 0 is off. By default both are clipped as one.", low=0
    )
    weight_decay: float = setting(0.0, "Adam's decoupled weight decay (AdamW).", low=0)
    adam_eps: float = setting(1e-5, "Added to Adam's denominator.", low=1e-12)

    normalize_observations: bool = setting(True, "Standardise non-image observations, and clip them to ±10.")
    least_spread: float = setting(0.0, "Standardising divides by at least this, so jitter is not blown up.", low=0)
    normalize_values: bool = setting(True, "Standardise the critic's targets, so any scale of reward works.")
    normalize_rewards: bool = setting(False, "Divide rewards by the discounted return's std; clip to ±10.")
    clip_rewards: bool = setting(False, "Learn from rewards clipped to ±1.")
    normalize_advantage: bool = setting(True, "Standardise advantages.")
    advantage_scope: Literal["minibatch", "rollout"] = setting("minibatch", "What they are standardised over.")

    hidden_sizes: tuple[int, ...] = setting((64, 64), "Widths of the hidden layers.", low=1, high=8192)
    activation: Literal["tanh", "relu", "elu", "gelu"] = setting("tanh", "Of the hidden layers.")
    layer_norm: bool = setting(False, "Normalise each hidden layer before its activation.")
    shared_network: bool = setting(False, "Actor and critic share the encoder and hidden layers.")
    critic_keys: tuple[str, ...] = setting((), "Keys of the observation that only the critic sees.")
    recurrent: Literal["none", "gru", "lstm"] = setting("none", "A cell with a memory, before the hidden layers.")
    recurrent_size: int = setting(64, "Width of that cell.", low=1, high=4096)
    sequence_length: int | None = setting(
        None,
        f"Steps that its gradients reach back. By default {LONGEST_USUAL_SEQUENCE}, or the most that divide n_steps "
        "and batch_size.",
        low=1,
        high=1024,
    )
    distribution: Literal["gaussian", "tanh"] = setting(
        "gaussian", "Continuous actions are clipped to their bounds (gaussian) or squashed into them (tanh)."
    )
    state_dependent_std: bool = setting(False, "The network gives the log-std; otherwise it is a parameter.")
    log_std_init: float = setting(0.0, "Starting log-std, where 1 is half an action's range.", low=-10, high=2)

    encoder: str = setting("", "An encoder of your own, by the name that it was registered under.")
    image_encoder: Literal["auto", "nature", "robot", "conv32", "conv64", "small", "grid", "flatten"] = setting(
        "auto", "The CNN for each image; auto picks by its size."
    )
    image_features: int = setting(256, "Width of the layer after each CNN.", low=1, high=8192)
    frame_stack: int = setting(1, "How many of the latest observations the policy sees.", low=1, high=64)
    crop_size: int = setting(
        0, "Crop images to this side: at random to learn, centred to act; 0 is off.", low=0, zero_is_off=True
    )
    rescore_crops: bool = setting(True, "Score each random crop with the old policy too, so ratios start at 1.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.crop_size in (1, 2):
            raise InputError(f"crop_size must be 0 or at least 3, got {self.crop_size}.")
        if self.critic_keys and self.shared_network:
            raise InputError("critic_keys needs a critic with layers of its own. Turn shared_network off.")
        if self.sequence_length and self.recurrent == "none":
            raise InputError("sequence_length is for a recurrent cell. Set recurrent to gru or lstm, or leave it out.")
        if self._common_length % self.steps_in_a_sequence:
            batch = "" if self.n_minibatches else f" and batch_size ({self.batch_size})"
            raise InputError(
                f"sequence_length must divide n_steps ({self.n_steps}){batch}, got {self.sequence_length}."
            )

    @property
    def _common_length(self) -> int:
        return self.n_steps if self.n_minibatches else math.gcd(self.n_steps, self.batch_size)

    @property
    def steps_in_a_sequence(self) -> int:
        """How many consecutive steps a minibatch keeps together."""
        if self.recurrent == "none":
            return 1
        usual = (length for length in range(LONGEST_USUAL_SEQUENCE, 0, -1) if self._common_length % length == 0)
        return self.sequence_length or next(usual)

    @classmethod
    def fitted(cls, preset: dict[str, Any], given: Mapping[str, Any], count: int) -> dict[str, Any]:
        """See `Config`."""
        fitted = dict(preset)
        if given.get("critic_keys", preset.get("critic_keys")):
            fitted["shared_network"] = False
        usual_size = preset.get("batch_size", cls.batch_size)
        if given.get("n_minibatches") and given.get("batch_size", usual_size) != usual_size:
            raise InputError("n_minibatches takes the place of batch_size. Leave out one of the two.")
        if "batch_size" in given:
            fitted["n_minibatches"] = 0
        steps = given.get("steps", preset.get("steps", 0))
        if given.get("demos") and not given.get("gail"):
            fitted.setdefault("bc_critic_steps", min(steps // 4, MOST_CRITIC_STEPS))
        if given.get("demos"):
            fitted.setdefault("least_spread", CLONINGS_LEAST_SPREAD)
        if 0 < count < preset.get("num_envs", 0):
            # On a rollout smaller than the preset meant, the policy fits noise, and collapses now and then.
            usual = preset.get("n_steps", cls.n_steps)
            room = steps // (FEWEST_UPDATES * usual * count)
            fitted["n_steps"] = usual * max(min(preset["num_envs"] // count, room), 1)
        return fitted
