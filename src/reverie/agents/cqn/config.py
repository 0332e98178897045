"""CQN's settings."""

import functools
from dataclasses import dataclass
from typing import ClassVar, Literal

from reverie.agents.components.replay_config import ChunkLengths, SupportConfig
from reverie.config.conditions import ACTS, IMITATES
from reverie.config.fields import setting
from reverie.config.layers import Settings
from reverie.core.errors import InputError

MAX_CELLS = 1_000_000
_USUAL_ATOMS, _FEWEST_ATOMS = 51, 11
_MOST_ATOMS_IN_ALL = 8 * _USUAL_ATOMS
_HAS_CHUNKS = "not chunk=1"

_of_imitation = functools.partial(setting, needs=IMITATES)


def _noise_std_start_to_differ_from_its_end(settings: Settings) -> bool:
    return settings["noise_std_start"] != settings["noise_std_end"]


def _atoms_for_its_joints(settings: Settings) -> int:
    """An update's cost is nearly all in its logits, which number joints × bins × atoms."""
    return int(min(max(_MOST_ATOMS_IN_ALL // settings["continuous_actions"] | 1, _FEWEST_ATOMS), _USUAL_ATOMS))


@dataclass(frozen=True, kw_only=True)
class CQNConfig(ChunkLengths, SupportConfig):
    """Coarse-to-fine Q-Network: off-policy, for continuous actions, from state, cameras and demonstrations."""

    network_fields: ClassVar[tuple[str, ...]] = (
        *("levels", "bins", "n_atoms", "v_min", "v_max", "normalize_observations", "least_spread"),
        *("frame_stack", "encoder", "image_encoder", "feature_size", "hidden_sizes"),
    )
    uses_torch_compile: ClassVar[bool] = True

    chunk: int = setting(1, needs="demos or init_from")
    play: int = setting(
        1,
        "How many of them are played before the next plan; by default all.",
        default_when={_HAS_CHUNKS: lambda settings: settings["chunk"]},
    )
    levels: int = setting(3, "How many times each action dimension is subdivided.", low=1, high=8)
    bins: int = setting(5, "Parts in each subdivision.", low=2, high=256)
    n_atoms: int = setting(
        _USUAL_ATOMS,
        "Atoms in the value support. With over 8 action dimensions, fewer by default, down to 11; with chunks, 11.",
        default_when={"continuous_actions": _atoms_for_its_joints, _HAS_CHUNKS: _FEWEST_ATOMS},
    )
    tau: float = setting(0.02, "How far each update moves the target critic to the online one.", above=0, high=1)
    weight_decay: float = setting(0.0, "AdamW's decay, of matrices and convolutions only.", low=0)
    always_bootstrap: bool = setting(False, "Treat every termination as a time limit.")
    act_with_target: bool = setting(False, "Act with the target critic rather than the online one.")

    noise_std_start: float = setting(
        0.5, "Starting std of the exploration noise; 1 is half a range.", low=0, can_change=True, needs=ACTS
    )
    noise_std_end: float = setting(0.1, "Its final std.", low=0, can_change=True, needs=f"{ACTS} or sample")
    noise_fraction: float = setting(
        0.3,
        "Share of the run over which it falls.",
        low=0,
        high=1,
        needs=(ACTS, _noise_std_start_to_differ_from_its_end),
    )

    demo_batch_size: int = _of_imitation(64, "Rows that an update adds from the demonstrations.", low=1, high=65_536)
    demo_buffer_size: int = 50_000
    imitate_successes: bool = setting(
        True, "With demos, the agent's own successful episodes join them.", needs=(ACTS, IMITATES)
    )
    imitation_fraction: float = setting(
        1.0,
        "Share of the run after which it stops imitating, if the demos' rewards are dense and have no final prize.",
        low=0,
        high=1,
        needs=(ACTS, "demos", "dominance_weight or margin_weight"),
    )
    scale_actions_to_demos: bool = setting(
        True, "Subdivide the range that the demos use, widened by a fifth.", needs=("demos", "not init_from")
    )
    td_weight: float = setting(1.0, "Weight of the temporal-difference loss.", low=0)
    dominance_weight: float = _of_imitation(
        1.0, "Weight of the stochastic-dominance loss on demonstrations.", low=0, can_change=True
    )
    margin_weight: float = _of_imitation(1.0, "Weight of the margin loss on demonstrations.", low=0, can_change=True)
    margin: float = _of_imitation(
        0.01,
        "How far a demonstrated bin's Q-value should lead the others; with chunks, 0.1 by default.",
        low=0,
        default_when={_HAS_CHUNKS: 0.1},
    )
    relative_margin: bool = _of_imitation(
        True, "The margin loss measures Q-values as if the support were the paper's ±2."
    )

    image_encoder: Literal["auto", "motion", "control", "manipulation"] = setting(
        "auto",
        "The CNN for each camera: a small one for any size, one that sees motion, or either of the paper's.",
        needs=("has_images", "not encoder"),
    )
    prediction_weight: float = setting(
        2.0,
        "Weight of predicting the next rewards and the cameras' next features, which trains the encoder.",
        low=0,
        needs=("has_images", "not encoder", "image_encoder=motion"),
    )
    shift_pixels: int = setting(
        4, "Shift images by up to this much in updates; 0 is off.", low=0, high=64, zero_is_off=True, needs="has_images"
    )
    feature_size: int = setting(64, "Width of the projections of the cameras and of the state.", low=2, high=8192)
    hidden_sizes: tuple[int, ...] = setting((128, 128), "Hidden layers of each stream.", low=2, high=8192)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bins**self.levels > MAX_CELLS:
            raise InputError(
                f"bins to the power of levels must be at most {MAX_CELLS:,}, got {self.bins**self.levels:,}: "
                "float32 actions cannot tell finer cells apart."
            )
        if not self.hidden_sizes:
            raise InputError("hidden_sizes needs at least one layer for cqn.")
