"""PPO's settings."""

import functools
import math
from dataclasses import dataclass
from typing import ClassVar, Literal

from reverie.agents.components.rnd_config import RNDConfig
from reverie.agents.components.scouting.config import HAS_A_START, ScoutConfig
from reverie.agents.ppo.imitation_config import ImitationConfig
from reverie.config.conditions import ACTS
from reverie.config.fields import setting
from reverie.config.layers import Settings
from reverie.core.errors import InputError
from reverie.maths.schedules import Schedule

LONGEST_USUAL_SEQUENCE = 32
CLONINGS_LEAST_SPREAD = 0.02  # in a few episodes, what hardly moves is noise that a clone would lean on
FEWEST_UPDATES = 20  # that a run keeps, where its rollouts are lengthened
_IN_SEQUENCES = f"{ACTS} or recurrent"  # cloning's sequences must divide these too

_of_updates = functools.partial(setting, needs=ACTS)


def _longer_rollout(settings: Settings) -> int:
    """On a rollout smaller than the preset meant, the policy fits noise, and collapses now and then."""
    usual, count = settings["n_steps"], settings["num_envs"]
    room = settings.values.get("steps", 0) // (FEWEST_UPDATES * usual * count)
    return usual * max(min(settings["preset_envs"] // count, room), 1)


@dataclass(frozen=True, kw_only=True)
class PPOConfig(ScoutConfig, RNDConfig, ImitationConfig):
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

    scout: Literal["auto", "on", "off"] = setting("auto", when={f"{HAS_A_START} or rnd": "off"})
    n_steps: int = setting(
        128,
        "Steps taken in each environment between updates.",
        low=1,
        needs=_IN_SEQUENCES,
        when={(ACTS, "preset_envs"): _longer_rollout},
    )
    batch_size: int = setting(
        128,
        "Rows in a minibatch; an epoch's last one may be smaller.",
        low=1,
        needs=_IN_SEQUENCES,
        replaced_by="n_minibatches",
    )
    n_minibatches: int = _of_updates(
        0, "Minibatches in an epoch, in place of batch_size; 0 is off.", low=0, zero_is_off=True
    )
    n_epochs: int = _of_updates(10, "Passes over each rollout.", low=1, high=1000)
    gamma: float = _of_updates(0.99, "Weight of a reward one step later.", low=0, high=1, can_change=True)
    gae_lambda: float = _of_updates(
        0.95, "0 trusts the critic, 1 trusts sampled returns.", low=0, high=1, can_change=True
    )

    clip_range: float = _of_updates(0.2, "How far the probability ratio may move from 1.", above=0, can_change=True)
    clip_schedule: Schedule = _of_updates("constant", "How clip_range falls over the run.")
    clip_range_vf: float = _of_updates(0.0, "How far the critic's output may move; 0 is off.", low=0, zero_is_off=True)
    ent_coef: float = _of_updates(0.0, "Weight of the entropy bonus.", low=0, can_change=True)
    bounds_coef: float = setting(
        0.0,
        "Weight of a penalty on means beyond the action's bounds, where noise no longer explores.",
        low=0,
        needs=(ACTS, "is_continuous"),
    )
    vf_coef: float = _of_updates(0.5, "Weight of the critic's mean squared error.", low=0)
    target_kl: float = setting(
        0.0,
        "Skip the remaining epochs once one's mean KL passes this; 0 is off.",
        low=0,
        zero_is_off=True,
        needs="not n_epochs=1",
    )

    learning_rate: float = _of_updates(
        3e-4, "Adam's step size for the actor and any shared layers.", above=0, can_change=True
    )
    critic_learning_rate: float = _of_updates(
        0.0, "Adam's step size for the critic; 0 uses learning_rate.", low=0, zero_is_off=True, can_change=True
    )
    lr_schedule: Literal["constant", "linear", "step", "adaptive"] = _of_updates(
        "constant", "linear falls to 0; step halves after each fifth of the run; adaptive follows the KL."
    )
    desired_kl: float = setting(
        0.01, "The KL that an adaptive learning rate aims for.", above=0, can_change=True, needs="lr_schedule=adaptive"
    )
    actor_update_every: int = _of_updates(1, "The actor steps on every k-th minibatch, the critic on all.", low=1)
    max_grad_norm: float = _of_updates(0.5, "Limit on the gradient's norm; 0 is off.", low=0, zero_is_off=True)
    critic_max_grad_norm: float | None = _of_updates(
        None, "Clip the critic's gradient apart, at this norm; 0 is off. By default both are clipped as one.", low=0
    )
    weight_decay: float = setting(0.0, "Adam's decoupled weight decay (AdamW).", low=0)
    adam_eps: float = setting(1e-5, "Added to Adam's denominator.", low=1e-12)

    normalize_observations: bool = setting(
        True, "Standardise non-image observations, and clip them to ±10.", needs="has_vectors"
    )
    least_spread: float = setting(
        0.0,
        "Standardising divides by at least this, so jitter is not blown up.",
        low=0,
        needs=("has_vectors", "normalize_observations or gail"),
        default_when={"demos": CLONINGS_LEAST_SPREAD},
    )
    normalize_values: bool = _of_updates(True, "Standardise the critic's targets, so any scale of reward works.")
    normalize_rewards: bool = _of_updates(False, "Divide rewards by the discounted return's std; clip to ±10.")
    clip_rewards: bool = _of_updates(False, "Learn from rewards clipped to ±1.")
    normalize_advantage: bool = _of_updates(True, "Standardise advantages.")
    advantage_scope: Literal["minibatch", "rollout"] = setting(
        "minibatch", "What they are standardised over.", needs="normalize_advantage"
    )

    hidden_sizes: tuple[int, ...] = setting((64, 64), "Widths of the hidden layers.", low=1, high=8192)
    activation: Literal["tanh", "relu", "elu", "gelu"] = setting("tanh", "Of the hidden layers.", needs="hidden_sizes")
    layer_norm: bool = setting(False, "Normalise each hidden layer before its activation.", needs="hidden_sizes")
    shared_network: bool = setting(False, "Actor and critic share the encoder and hidden layers.", needs=ACTS)
    critic_keys: tuple[str, ...] = setting(
        (), "Keys of the observation that only the critic sees.", excludes="shared_network"
    )
    recurrent: Literal["none", "gru", "lstm"] = setting("none", "A cell with a memory, before the hidden layers.")
    recurrent_size: int = setting(64, "Width of that cell.", low=1, high=4096, needs="recurrent")
    sequence_length: int | None = setting(
        None,
        f"Steps that its gradients reach back. By default {LONGEST_USUAL_SEQUENCE}, or the most that divide n_steps "
        "and batch_size.",
        low=1,
        high=1024,
        needs="recurrent",
    )
    distribution: Literal["gaussian", "tanh"] = setting(
        "gaussian",
        "Continuous actions are clipped to their bounds (gaussian) or squashed into them (tanh).",
        needs="is_continuous",
    )
    state_dependent_std: bool = setting(
        False, "The network gives the log-std; otherwise it is a parameter.", needs="is_continuous"
    )
    log_std_init: float = setting(
        0.0,
        "Starting log-std, where 1 is half an action's range.",
        low=-10,
        high=2,
        needs=(ACTS, "is_continuous", "gail or not demos", "not bc_epochs"),
        hint="Leave it out. A clone goes on with bc_log_std.",
    )

    encoder: str = setting("", "An encoder of your own, by the name that it was registered under.")
    image_encoder: Literal["auto", "nature", "robot", "conv32", "conv64", "small", "grid", "flatten"] = setting(
        "auto", "The CNN for each image; auto picks by its size.", needs=("has_images", "not encoder")
    )
    image_features: int = setting(
        256, "Width of the layer after each CNN.", low=1, high=8192, needs=("has_images", "gail or not encoder")
    )
    frame_stack: int = setting(1, "How many of the latest observations the policy sees.", low=1, high=64)
    crop_size: int = setting(
        0,
        "Crop images to this side: at random to learn, centred to act; 0 is off.",
        low=0,
        zero_is_off=True,
        needs="has_images",
    )
    rescore_crops: bool = setting(
        True, "Score each random crop with the old policy too, so ratios start at 1.", needs=(ACTS, "crop_size")
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.crop_size in (1, 2):
            raise InputError(f"crop_size must be 0 or at least 3, got {self.crop_size}.")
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
