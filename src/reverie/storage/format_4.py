"""A stock agent's state, from format 4 to format 5. What formats 2 and 3 lack starts blank."""

from typing import Any

import numpy as np
import torch

from reverie.agents.components.commands import UNLIMITED
from reverie.agents.policy import PolicyModule
from reverie.core.state import State, described, rebuilt

_UNCHANGED = (
    "generator",
    "metrics",
    "updates",
    "target",
    "slow_critic",
    "percentiles",
    "behaviour",
    "reward_scale",
    "iql_value",
)
_OF_EVERY_AGENT = (
    "policy",
    "actor",
    "parts",
    "pixel_ranges",
    "optimiser",
    "minimise",
    "generator",
    "metrics",
    "updates",
)
_OF_PPO = ("rollout", "target_maker", "minibatches", "adaptive_rate", "uncounted", "value_of")
_OF_REPLAY = (
    "replay",
    "steps",
    "learning_since",
    "demos",
    "world_optimiser",
    "unfitted",
    "unfitted_count",
    "fitted_rows",
)
_OF_OTHERS = (
    "survey",
    "edge_watch",
    "corrected_steps",
    "is_inherited",
    "minimise_offline",
    "episode_lengths",
    "successes_added",
)
STOCK_KEYS = {*_UNCHANGED, *_OF_EVERY_AGENT, *_OF_PPO, *_OF_REPLAY, *_OF_OTHERS}
_PPO_NOTES = {"raw": "raw_action", "log_prob": "old_log_prob", "value": "value", "distribution": "old_distribution"}


def policy_and_commands(weights: State, policy: PolicyModule, *, is_of_demos: bool) -> tuple[State, State]:
    """CQN's and SAC's range was among their weights, and an action head that needs no `log_std` had an empty one.

    A policy that `is_of_demos` alone has never been beyond its bounds, which were those of its data.
    """
    own = policy.state_dict()
    ends = {"action_low": "own_low", "action_high": "own_high"}
    gone = [name for name in weights if name not in own and (name in ends or name.endswith(".log_std"))]
    commands: State = {ends[name]: weights[name].tolist() for name in gone if name in ends}
    layout = policy.action_layout
    if is_of_demos and layout.bounded.any():
        bound = [UNLIMITED] * len(layout.choices) + np.where(layout.bounded, 1.0, UNLIMITED).tolist()
        commands |= {"low": [-each for each in bound], "high": bound, "is_limited": True}
    return {name: each for name, each in weights.items() if name not in gone}, commands


def agent_state(old: State, agent: Any, *, is_of_demos: bool) -> State:
    """A subclass's own attributes stay as they are."""
    new = agent.get_state()
    is_ppo = "rollout" in old and "target_maker" in old
    ours = {*_OF_EVERY_AGENT, *(_OF_PPO if is_ppo else _OF_REPLAY + _OF_OTHERS)}
    declared = {key for base in type(agent).__mro__ for key in vars(base).get("stored_keys", ())}
    new = {key: new[key] for key in declared} | {key: old[key] for key in old if key not in ours or key in _UNCHANGED}
    new["policy"], commands = policy_and_commands(old["policy"], agent.policy, is_of_demos=is_of_demos)
    changes = described(rebuilt(new["_networks"]["changes"]) | {"commands": commands}, "changes")
    new["_networks"] = {"pixel_ranges": old["pixel_ranges"], "optimisers": optimisers(old, agent), "changes": changes}
    new["acting"] |= {
        key: old["actor"][key] for key in ("carried", "generator", "steps", "is_warming_up") if key in old["actor"]
    }
    new["reward_pipeline"] = {"models": _reward_models(old["parts"]["reward_models"], agent)}
    (_ppo if is_ppo else _off_policy)(old, new, agent)
    return new


def _reward_models(old: State, agent: Any) -> State:
    models = dict(old)
    for name, model in agent.reward_pipeline.models.items():
        if name in old and hasattr(model, "kept_optimiser"):
            blank = model.get_state()
            models[name] = {key: old[name].get(key, blank[key]) for key in blank}
            models[name]["optimiser"] = _adam(old[name]["optimiser"], blank["optimiser"])
    return models


def _ppo(old: State, new: State, agent: Any) -> None:
    rollout, phase = old["rollout"], old["parts"]["phase"]
    before = old["updates"] * agent.rollout.size - old.get("uncounted", 0)
    new["steps"] = new["acting"]["steps"] = (
        before + rollout["filled"] * agent.setup.num_envs - rollout.get("uncounted", 0)
    )
    raw = rollout["actions"]
    choices = len(agent.setup.actions.choices)
    is_squashed = np.pad(agent.setup.actions.bounded & (agent.config.distribution == "tanh"), (choices, 0))
    arrays = {f"observations.{key}": array for key, array in rollout["observations"].items()}
    arrays |= {"columns.action": np.where(is_squashed, np.tanh(raw), raw), "columns.raw_action": raw}
    arrays |= {"columns.old_log_prob": rollout["log_probs"], "columns.value": rollout["values"]}
    arrays |= (
        {"columns.old_distribution": rollout["distributions"]} if np.size(rollout.get("distributions", ())) else {}
    )
    arrays["finals.value"] = rollout["final_values"]
    new["rollout"] |= {key: rollout[key] for key in ("filled", "terminated", "truncated", "idle") if key in rollout}
    new["rollout"] |= {"reward": rollout["rewards"], "steps_before": before, "minibatch_count": old["minibatches"]}
    new["rollout"]["arrays"] = [[name, array[: rollout["filled"]]] for name, array in arrays.items()]
    new["return_scale"] = old["target_maker"]
    new["step_sizes"] |= {"adaptive_rate": old["adaptive_rate"]} if "adaptive_rate" in old else {}
    cloning = new["imitation"]["cloning"]
    new["imitation"] = {
        "demos": old["parts"]["demos"],
        "cloning": phase and {key: phase.get(key, cloning[key]) for key in cloning},
    }


def _off_policy(old: State, new: State, agent: Any) -> None:
    new["steps"] = old["steps"]
    replay = new["replay"]
    replay |= {"memory": old["replay"], "demos": old.get("demos")}
    replay["clock"]["learning_since"] = old["learning_since"]
    if "unfitted" in old:
        replay["normaliser_fit"] = {
            "waiting": old["unfitted"],
            "waiting_count": old["unfitted_count"],
            "fitted_rows": old["fitted_rows"],
        }
    if "corrected_steps" in old:
        replay["corrections"] = {"steps": old["corrected_steps"]}
    if "value_support" in new:
        new["value_support"] = {"survey": old["survey"], "edge_watch": old["edge_watch"]}
    if "exploration" in old["actor"]:
        new["exploration"] = {"prior": old["actor"]["exploration"]["prior"]}
    if "successes_added" in old:
        new["successes"] = {"episode_lengths": old["episode_lengths"], "added": old["successes_added"]}


def optimisers(old: State, agent: Any) -> State:
    """By their names."""
    return {name: _adam(old[name], blank) for name, blank in agent.get_state()["_networks"]["optimisers"].items()}


def _adam(moments: State, blank: State) -> State:
    """The settings were always the config's. A parameter that has had no step has no state."""
    state = {}
    for name, own in moments.items():
        if own["step"] and own["first"].size:
            arrays = {"step": np.float32(own["step"]), "exp_avg": own["first"], "exp_avg_sq": own["second"]}
            state[name] = described({key: torch.tensor(array) for key, array in arrays.items()}, name)
    return blank | {"optimisers": [blank["optimisers"][0] | {"kind": "AdamW", "state": state}]}


def step_in_flight(old: State, agent: Any) -> State:
    """The step that a hang interrupted."""
    notes = {new: old["notes"][name] for name, new in _PPO_NOTES.items() if name in old["notes"]}
    notes |= {"reward_penalty": old["notes"]["penalties"]} if "penalties" in old["notes"] else {}
    return {"inputs": old["inputs"], "command": old["action"], "notes": notes}


def tally_after(epochs: int) -> State:
    """An offline run counted only its epochs."""
    counts = ("step", "episodes", "logged_step", "evaluated_step", "faults", "wall_time", "logged_time")
    unknown = ("best_return", "episode_return", "episode_length", "success_rate")
    shares = ("final_success_rate", "unaided_success_rate", "correction_share")
    sums = ("episodes", "return", "length", "successes", "final_successes", "unaided_successes", "corrections")
    blank = {"reports_success": False, "unlogged": dict.fromkeys(sums, 0), "info_sums": {}}
    return dict.fromkeys(counts, 0) | dict.fromkeys(unknown + shares) | blank | {"pretraining_epochs": epochs}
