"""The work of each row of the speed benchmark. Every library is configured from these settings."""

import tomllib
from dataclasses import dataclass
from typing import Any

from benchmarks.shared import ROOT, TASKS_FILE


@dataclass(frozen=True)
class Row:
    agent: str
    env: str
    preset: str
    settings: dict[str, Any]
    warm_steps: int  # not timed: they hold compilation and the first updates
    timed_steps: int
    targets: dict[str, float]  # peer -> the lead that reverie aims for
    device: str = "cpu"


@dataclass(frozen=True)
class UpdateRow:
    """Single updates, for work that is too slow to time as a whole run."""

    agent: str
    env: str
    preset: str
    repeats: int
    targets: dict[str, float]  # `plain` is CQN level by level; `eager` is reverie with --no-compiled, in float32
    device: str = "cpu"


_SB3_DEFAULTS = {"num_envs": 1, "n_steps": 2048, "batch_size": 64, "n_epochs": 10}
_WIDE = {"num_envs": 8, "n_steps": 128, "batch_size": 256, "n_epochs": 4}
_NORMALISED = _SB3_DEFAULTS | {"normalize_observations": True, "normalize_rewards": True}
_ZOO_LSTM = _NORMALISED | {"num_envs": 8, "n_steps": 32, "batch_size": 256, "n_epochs": 20, "learning_rate": 1e-3}
_ZOO_LSTM |= {"gamma": 0.98, "gae_lambda": 0.8, "lr_schedule": "linear", "clip_schedule": "linear"}
_ZOO_LSTM |= {"recurrent": "lstm", "recurrent_size": 64, "hidden_sizes": [64], "activation": "relu"}
_BATCHED = {"n_steps": 24, "n_minibatches": 4, "n_epochs": 5, "hidden_sizes": [64, 64], "ent_coef": 0.01}
_DQN = {"num_envs": 1, "hidden_sizes": [128, 128], "batch_size": 64, "train_freq": 1, "buffer_size": 100_000}
_DQN |= {"learning_starts": 1000, "target_update_interval": 250, "learning_rate": 5e-4}
_DQN |= {"lr_schedule": "constant", "normalize_observations": False}


def _preset(name: str, **defaults: Any) -> dict[str, Any]:
    """A Rainbow preset's settings, read from its file so that the peers need no reverie."""
    path = ROOT / "src/reverie/agents/rainbow/presets.toml"
    values = defaults | tomllib.loads(path.read_text())[name]
    return {key: value for key, value in values.items() if key not in _NOT_SETTINGS}


_NOT_SETTINGS = (
    "description",
    "chosen_for",
    "family_env_args",
    "steps",
    "life_loss_keeps_memory",
    "sample",
    "sample_eps",
)
_SHARED = {"buffer_size": 100_000, "learning_starts": 1000, "n_steps": 3, "noisy_sigma": 0.5, "stream_sizes": []}
_MINATAR, _ATARI = _preset("minatar", image_encoder="grid", **_SHARED), _preset("atari-100k", **_SHARED)
_WALKER = "dm_control/walker-walk-v0"

ROWS: dict[str, Row | UpdateRow] = {
    "1": Row("ppo", "CartPole-v1", "sb3", _SB3_DEFAULTS, 4096, 20_480, {"sb3": 25, "sbx": 10}),
    "2": Row("ppo", "CartPole-v1", "sb3", _WIDE, 4096, 65_536, {"sb3": 4, "sbx": 4}),
    "3": Row("ppo", "HalfCheetah-v5", "sb3", _NORMALISED, 4096, 16_384, {"sb3": 8, "sbx": 8}),
    "4": Row("rainbow", "CartPole-v1", "dqn", _DQN, 2000, 5000, {"sb3": 8, "sbx": 8}),
    "5": Row("rainbow", "MinAtar/Breakout-v1", "minatar", _MINATAR, 2000, 4000, {"tianshou": 3}),
    "6": Row("rainbow", "ALE/Qbert-v5", "atari-100k", _ATARI, 1650, 400, {"tianshou": 2, "cleanrl": 2}),
    "7-state": UpdateRow("cqn", _WALKER, "vector", 100, {"plain": 3}),
    "7-pixels": UpdateRow("cqn", _WALKER, "control", 1, {"cqn": 2}),
    "8": UpdateRow("storm", "ALE/Boxing-v5", "atari-100k", 1, {"storm": 2}),
    "8-classic": Row("storm", "CartPole-v1", "classic", {}, 2000, 2000, {}),
    "9-rainbow": Row(
        "rainbow", "ALE/Qbert-v5", "atari-100k", _ATARI, 1650, 400, {"tianshou": 3, "cleanrl": 3, "eager": 3}, "cuda"
    ),
    "9-ppo": UpdateRow("ppo", "ALE/Pong-v5", "atari", 5, {"sb3": 3, "eager": 3}, "cuda"),
    "9-cqn": UpdateRow("cqn", _WALKER, "control", 20, {"cqn": 3, "eager": 3}, "cuda"),
    "9-storm": UpdateRow("storm", "ALE/Boxing-v5", "atari-100k", 10, {"storm": 3, "eager": 3}, "cuda"),
    "10": Row("ppo", "HalfCheetah-v5", "sb3", _NORMALISED, 4096, 16_384, {"stock": 0.8}),
    "11": Row("ppo", f"{TASKS_FILE}:cartpole", "sb3", _ZOO_LSTM, 1024, 4096, {"contrib": 10}),
    "12": Row("ppo", "Taxi-v4", "sb3", _SB3_DEFAULTS | {"action_mask": True}, 4096, 10_240, {"contrib": 10}),
    "13": Row(
        "ppo", f"{TASKS_FILE}:cartpoles", "batched", _BATCHED, 2 * 24_576, 30 * 24_576, {"rsl_rl": 1.5, "sb3": 1.5}
    ),
}

# Beside an earlier commit, no row may be more than 10% slower.
LEAD_OVER_RELEASE = 0.9
