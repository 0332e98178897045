"""STORM's settings."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from reverie.agents.components.replay_config import ReplayConfig
from reverie.agents.components.scouting.config import ScoutConfig
from reverie.config.fields import setting
from reverie.config.layers import Level, Settings
from reverie.core.errors import InputError
from reverie.maths.schedules import Schedule

_LATENTS = "predicts=latents"


def _room_before_a_rollout(settings: Settings) -> int:
    return int(max(settings["sequence_length"] - settings["horizon"], 1))


def _too_short_a_window(settings: Settings) -> bool:
    """For a horizon that nobody chose, if a rollout can still be as long as its context."""
    is_chosen = "horizon" in settings.only(level for level in Level if level > Level.PRESET).values
    return not is_chosen and settings["imagination_context"] <= _room_after_the_context(settings) < settings["horizon"]


def _room_after_the_context(settings: Settings) -> int:
    return int(max(settings["sequence_length"] - settings["imagination_context"], 1))


def _seen_halfway_through_a_rollout(settings: Settings) -> int:
    """The actor then acts on as much as it is trained on."""
    return int(min(settings["imagination_context"] + settings["horizon"] // 2, settings["sequence_length"]))


def _shared_among_the_joints(settings: Settings) -> float:
    """Their entropies add up, while each one's part in the return shrinks with their number."""
    return float(0.006 / settings["continuous_actions"])


@dataclass(frozen=True, kw_only=True)
class STORMConfig(ScoutConfig, ReplayConfig):
    """STORM: learns a transformer model of the world, and trains an actor and a critic in its imagination."""

    network_fields: ClassVar[tuple[str, ...]] = (
        *("predicts", "normalize_observations", "latent_variables", "latent_classes", "uniform_mix", "action_gain"),
        *("width", "layers", "heads", "sequence_length", "recall_weight", "acting_context", "act_on"),
        *("hidden_sizes", "codec_sizes", "image_size", "cnn_channels", "n_bins"),
    )
    uses_torch_compile: ClassVar[bool] = True
    uses_bfloat16: ClassVar[bool] = True

    train_freq: int = 4

    batch_size: int = setting(16, "Windows in an update of the world model.", low=1, high=65_536)
    sequence_length: int = setting(
        16, "Steps in a window, and the most that the transformer can see.", low=2, high=1024
    )
    learning_rate: float = setting(1e-3, "Adam's step size for the world model.", above=0, can_change=True)
    lr_schedule: Schedule = setting("constant", "Of both step sizes. linear falls to 0; step halves after each fifth.")
    max_grad_norm: float = setting(1000.0, "Limit on the world model's gradient; 0 is off.", low=0, zero_is_off=True)
    vector_weight: float = setting(
        10.0, "Weight of the squared error on non-image observations.", low=0, needs=("has_vectors", _LATENTS)
    )
    dynamics_weight: float = setting(0.5, "Weight of predicting the next latent, or the next observation.", low=0)
    representation_weight: float = setting(0.1, "Weight of the KL term that trains the encoder.", low=0, needs=_LATENTS)
    sharpness_weight: float = setting(
        0.0, "Weight of the posterior's entropy, which blurs every token.", low=0, needs=_LATENTS
    )
    recall_weight: float = setting(
        0.0, "Weight of recalling the earlier latents from each summary.", low=0, needs=_LATENTS
    )
    free_bits: float = setting(1.0, "A mean KL below this many nats is not trained.", low=0, needs=_LATENTS)
    normalize_observations: bool = setting(
        True, "Standardise non-image observations, and clip them to ±10.", needs="has_vectors"
    )

    predicts: Literal["latents", "observations"] = setting(
        "latents", "Learned codes, as in the paper, or the next observation itself: real numbers or binary grids."
    )
    latent_variables: int = setting(
        16, "Categorical variables that describe one observation.", low=1, high=256, needs=_LATENTS
    )
    latent_classes: int = setting(16, "Classes of each variable.", low=2, high=256, needs=_LATENTS)
    uniform_mix: float = setting(
        0.01, "Share of a uniform distribution in each variable's.", above=0, high=1, needs=_LATENTS
    )
    action_gain: float = setting(1.0, "Multiplies the action, which shares a token with all the variables.", above=0)
    width: int = setting(128, "Of the transformer.", low=1, high=8192)
    layers: int = setting(1, "Of the transformer.", low=1, high=64)
    heads: int = setting(4, "Attention heads; they must divide width.", low=1, high=256)
    dropout: float = setting(0.0, "In the transformer.", low=0, high=0.9)
    hidden_sizes: tuple[int, ...] = setting(
        (128,), "Hidden layers of the reward and termination heads, the actor and the critic.", low=1, high=8192
    )
    codec_sizes: tuple[int, ...] = setting(
        (128, 128),
        "Hidden layers that encode vectors and grids; reversed, they decode.",
        low=1,
        high=8192,
        needs=("has_vectors or has_grids", _LATENTS),
    )
    image_size: int = setting(
        64, "Pictures are resized to this side: 8, 16, 32, 64 or 128.", low=8, high=128, needs="has_pictures"
    )
    cnn_channels: int = setting(
        32, "Of the first convolution; each later one doubles them.", low=1, high=256, needs="has_pictures"
    )
    n_bins: int = setting(255, "Bins in which rewards and values are predicted.", low=3, high=4096)

    imagination_batch_size: int = setting(128, "Rollouts imagined for an update of the agent.", low=1, high=65_536)
    imagination_context: int = setting(
        4,
        "Real steps that come before each rollout; by default sequence_length - horizon.",
        low=1,
        high=1023,
        default_when={"sequence_length": _room_before_a_rollout},
    )
    rewarded_share: float = setting(
        0.0, "Share of the rollouts that start shortly before an unusual reward; it is rounded up.", low=0, high=1
    )
    horizon: int = setting(
        12,
        "Steps in an imagined rollout; by default cut to fit the window, but never below imagination_context.",
        low=1,
        high=1023,
        when={_too_short_a_window: _room_after_the_context},
    )
    soft_termination: bool = setting(True, "Discount by the chance of an end; otherwise it is rounded to 0 or 1.")
    gamma: float = setting(0.985, "Weight of a reward one step later.", low=0, high=1)
    gae_lambda: float = setting(0.95, "0 trusts the critic, 1 trusts imagined returns.", low=0, high=1)
    ent_coef: float = setting(
        3e-4,
        "Weight of the entropy bonus. If it predicts observations and the preset has none, 0.006 over the joints.",
        low=0,
        can_change=True,
        default_when={("predicts=observations", "continuous_actions"): _shared_among_the_joints},
    )
    actor_gradient: Literal["auto", "score", "pathwise"] = setting(
        "auto",
        "score is the paper's, and pathwise goes through the model. auto picks that for over 2 continuous actions.",
    )
    least_return_scale: float = setting(
        1.0,
        "Advantages are divided by the returns' spread, or by this if it is more. Lower it for rare rewards.",
        above=0,
    )
    actor_learning_rate: float = setting(
        3e-4, "Adam's step size for the actor and the critic.", above=0, can_change=True
    )
    actor_max_grad_norm: float = setting(100.0, "Limit on their gradient's norm; 0 is off.", low=0, zero_is_off=True)
    tau: float = setting(0.02, "How far the slow critic moves towards the critic at each update.", above=0, high=1)

    acting_context: int = setting(
        10,
        "Earlier steps of its episode that the policy sees; by default imagination_context + horizon / 2.",
        low=1,
        high=1024,
        default_when={"sequence_length": _seen_halfway_through_a_rollout},
    )
    act_on: Literal["posterior", "prior"] = setting(
        "posterior", "The newest observation's latent, or the model's prediction of it."
    )

    demo_buffer_size: int = setting(100_000, needs="demos")
    demo_batch_size: int = setting(
        4, "Windows of demonstrations added to each batch.", low=0, high=65_536, needs="demos"
    )
    demo_imagination_batch_size: int = setting(
        32, "Rollouts added that start from demonstrations.", low=0, high=65_536, needs="demos"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % self.heads:
            raise InputError(f"heads must divide width, got {self.heads} and {self.width}.")
        if self.image_size & (self.image_size - 1):
            raise InputError(f"image_size must be 8, 16, 32, 64 or 128, got {self.image_size}.")
        if not self.hidden_sizes or not self.codec_sizes:
            raise InputError("hidden_sizes and codec_sizes each need at least one layer.")
        if self.act_on == "prior" and self.predicts != "latents":
            raise InputError("act_on prior needs predicts to be latents. Use --predicts latents, or leave act_on out.")
        needs = {
            "imagination_context + horizon": self.imagination_context + self.horizon,
            "acting_context": self.acting_context,
        }
        for name, steps in needs.items():
            if steps > self.sequence_length:
                raise InputError(
                    f"{name} is {steps}, but the transformer learns only {self.sequence_length} positions. "
                    "Lower it, or raise sequence_length."
                )
