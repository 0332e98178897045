"""Reads a stored run's settings with the meaning that they had, so that any default and any preset can change.

A stored config lists every setting of its time. One that it lacks is newer than the run, and has its entry below.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reverie.storage.files import check_version

VERSION = "format_version"
# Up to format 4 a config had no version, and is known by what every release has listed.
_LISTED_BEFORE_FORMAT_5 = {"agent", "env", "preset", "restore_env", "rank_timeout", "life_loss_ends_episode", "wandb"}

# What runs did before each setting existed. Add to these for a new setting, or for one whose default was None.
_BEFORE_IN_EVERY_RUN: dict[str, Any] = {
    **{name: [] for name in ("wrappers", "train_wrappers", "log_info", "max_change")},
    **{name: {} for name in ("demo_keys", "observation_keys", "eval_env_args")},
    **dict.fromkeys(("action_mask", "clip_demo_actions", "init_optimiser", "life_loss_keeps_memory"), False),
    **dict.fromkeys(("hardware", "real_time", "sample", "torch_compile"), False),
    **{"demo_rewards": "stored", "eval_env": "", "max_faults": 0, "relative_to": "none"},
}
_BEFORE_IN_REPLAY = {"pretrain_updates": 0, "least_spread": 0.0, "hindsight": False, "hindsight_share": 0.8}
_BEFORE_BY_AGENT: dict[str, dict[str, Any]] = {
    "ppo": {
        **{"bc_critic_steps": 0, "n_minibatches": 0, "bounds_coef": 0.0, "desired_kl": 0.01, "weight_decay": 0.0},
        **{"least_spread": 0.0, "layer_norm": False, "critic_keys": [], "recurrent": "none", "recurrent_size": 64},
        "scout": "off",
    },
    "rainbow": {
        **_BEFORE_IN_REPLAY,
        **{"demo_buffer_size": 100_000, "tau": 0.0, "weight_decay": 0.0, "warm_up_rewards": 0},
        **{"softmax_prior": [], "layer_norm": False, "scout": "off"},
    },
    "cqn": {
        **_BEFORE_IN_REPLAY,
        **{"relative_margin": False, "chunk": 1, "play": 1, "imitation_fraction": 1.0, "prediction_weight": 2.0},
    },
    "sac": {
        **_BEFORE_IN_REPLAY,
        **{"bc_weight": 0.0, "expectile": 0.7, "advantage_weight": 10.0, "n_critics": 2},
        **{"straightness": 0.0, "steady_clone": False, "keep_sparse_small": False, "scout": "off"},
    },
    "storm": {
        **{"pretrain_updates": 0, "sharpness_weight": 0.0, "recall_weight": 0.0, "action_gain": 1.0},
        **{"actor_gradient": "score", "rewarded_share": 0.0},
        **{"predicts": "latents", "least_return_scale": 1.0, "scout": "off"},
    },
}


def is_stored(values: Mapping[str, Any]) -> bool:
    """Whether a run wrote this config, and not a user."""
    return VERSION in values or values.keys() >= _LISTED_BEFORE_FORMAT_5


def migrated_config(values: Mapping[str, Any], agent_name: str, path: Path) -> dict[str, Any]:
    """A stored config in today's terms, without its version. `agent_name` is that of the stock agent behind it."""
    check_version({VERSION: 4, **values}, path)
    settings = _completed(migrated_agent_settings(values, agent_name), _BEFORE_IN_EVERY_RUN)
    return {name: value for name, value in settings.items() if name != VERSION}


def migrated_agent_settings(values: Mapping[str, Any], agent_name: str) -> dict[str, Any]:
    """Likewise, for the agent's settings alone, as a policy file has them."""
    return _completed(values, _BEFORE_BY_AGENT.get(agent_name, {}))


def _completed(values: Mapping[str, Any], before: Mapping[str, Any]) -> dict[str, Any]:
    return {**values, **{name: value for name, value in before.items() if name not in values}}
