"""Brings a checkpoint of an earlier format up to today's. `tests/fixtures` holds a run of each format."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from reverie.agents.continuous import ContinuousAgent
from reverie.agents.ppo.algorithm import PPO
from reverie.agents.protocol import Agent
from reverie.agents.sac.networks import SACPolicy
from reverie.agents.stock import StockAgent
from reverie.core.state import State, StateMismatch, capture_module, described
from reverie.storage.files import FORMAT_VERSION

_AGENTS_1 = ("ppo", "rainbow", "cqn", "storm")
# Format 1 kept the sums of diagnostics as one array, in these orders.
_METRICS_1 = {
    "ppo": "policy_loss value_loss entropy approx_kl clip_fraction gradient_norm entropy_loss value_error "
    "explained_variance learning_rate",
    "rainbow": "loss loss_min loss_max q_value priority_mean priority_max weight_mean weight_min edge_share "
    "gradient_norm",
    "cqn": "loss td_loss dominance_loss margin_loss edge_share demo_share gradient_norm "
    + " ".join(f"q_level_{level}" for level in range(8)),
    "storm": "world_loss reconstruction_loss reward_loss termination_loss dynamics_loss representation_loss kl "
    "world_gradient_norm agent_loss policy_loss value_loss slow_value_loss entropy imagined_return return_scale "
    "normalising_ratio agent_gradient_norm",
    "rnd": "rnd_error rnd_bonus",
    "gail": "gail_policy_loss gail_expert_loss gail_entropy gail_penalty gail_policy_score gail_expert_score "
    "gail_reward",
    "returns": "clipped_return shaped_return",
}


def migrated(state: State, version: int, agent_name: str, agent: Agent) -> State:
    """A whole checkpoint, in today's format. `agent` is new, and built from the run's config."""
    for start in range(version, FORMAT_VERSION):
        try:
            state = _MIGRATIONS[start](state, agent_name, agent)
        except (KeyError, TypeError, AttributeError, IndexError) as error:
            raise StateMismatch(f"it is of format {start}, and differs in {error}") from error
    return state


def with_pixel_scales(weights: dict[str, np.ndarray], network: Any) -> dict[str, np.ndarray]:
    """Format 1 always scaled a picture by its declared range, which is how a new network starts."""
    return {name: array for name, array in capture_module(network).items() if "pixel_scale." in name} | weights


def with_action_range(weights: dict[str, np.ndarray], policy: Any) -> dict[str, np.ndarray]:
    """Before format 4, SAC's actions always spanned their bounds, which is how a new policy starts."""
    ends = ("action_low", "action_high") if isinstance(policy, SACPolicy) else ()
    return {name: array for name, array in capture_module(policy).items() if name in ends} | weights


def without_empty_spread(weights: dict[str, Any]) -> dict[str, Any]:
    """Before format 5, an action head that needs no `log_std` had an empty one."""
    return {name: each for name, each in weights.items() if not (name.endswith(".log_std") and not np.size(each))}


def _from_1(state: State, agent_name: str, agent: Any) -> State:
    """Format 2 has moments by parameter name, an actor apart from the learner, and the extras among `parts`.

    A user's own agent is still saved by its attributes' names, and needs no change.
    """
    if "tally" in state:
        state = state | {"tally": {"pretraining_epochs": 0} | state["tally"]}
    if agent_name not in _AGENTS_1:
        return state
    old, new = state["agent"], agent.get_state()
    new |= {key: old[key] for key in new.keys() & old.keys()}
    for key in {"policy", "target"} & new.keys():
        new[key] = with_pixel_scales(old[key], getattr(agent, key))
    ranges = new["pixel_ranges"]
    ranges["is_settled"] = dict.fromkeys(ranges["is_settled"], True)  # at the scale that it has learned on
    new["metrics"] = _metrics(old["metrics"], agent_name)
    actor = new["actor"]
    actor["carried"] = old["memory"] if "memory" in old else _carried(old["frames"], actor["carried"]["tensors"])
    if "learning_since" in old:
        actor |= {"steps": old["steps"], "is_warming_up": old["learning_since"] is None}
    new |= _optimisers_from_1(old, agent_name, agent)
    if agent_name == "ppo":
        _ppo_from_1(old, new)
    if agent_name == "rainbow":
        _rainbow_from_1(old, new)
    for name in filter(old.get, ("rnd", "gail")):
        part = new["parts"]["reward_models"][name] | old[name]
        part["metrics"] = _metrics(old[name]["metrics"], name)
        part["optimiser"] = _moments(old[name]["optimiser"], [agent.parts.reward_models[name].descend.known])
        new["parts"]["reward_models"][name] = part
    return state | {"agent": new}


def _from_2(state: State, agent_name: str, agent: Any) -> State:
    """Format 3 has what batched environments, adaptive rates, logged info and curricula need. All start blank."""
    if "tally" in state:
        envs = [saved | {"call_steps": []} for saved in state["envs"]["envs"]]
        state = state | {"tally": state["tally"] | {"info_sums": {}}, "changes": []}
        state["envs"] = state["envs"] | {"envs": envs, "calls": []}
    if isinstance(agent, PPO):
        old, new = state["agent"], agent.get_state()
        rollout = {key: new["rollout"][key] for key in ("distributions", "idle", "uncounted")} | old["rollout"]
        state = state | {
            "agent": {key: new[key] for key in ("adaptive_rate", "uncounted")} | old | {"rollout": rollout}
        }
    return state


def _from_3(state: State, agent_name: str, agent: Any) -> State:
    """Format 4 has what corrections, faults, success at the last step and SAC's offline learning need."""
    state = dict(state)
    if "tally" in state:
        # The last reports of open and unlogged episodes were not kept, so any success stands in for them.
        old = state["tally"]
        successes = old["unlogged"]["successes"]
        unlogged = old["unlogged"] | {"final_successes": successes, "unaided_successes": successes, "corrections": 0}
        shares = dict.fromkeys(("final_success_rate", "unaided_success_rate", "correction_share"))
        state["tally"] = old | shares | {"unlogged": unlogged, "faults": 0}
        if "envs" in state["envs"]:
            envs = [saved | {"final_success": saved["success"], "corrections": 0} for saved in state["envs"]["envs"]]
            state["envs"] = state["envs"] | {"envs": envs}
    if isinstance(agent, ContinuousAgent):
        new = agent.get_state()
        added = {"corrected_steps", "is_inherited", "iql_value"} & new.keys()
        policy = with_action_range(state["agent"]["policy"], agent.policy)
        state["agent"] = {key: new[key] for key in added} | state["agent"] | {"policy": policy}
    return state


def _from_4(state: State, agent_name: str, agent: Any) -> State:
    """Format 5 has `torch.optim` optimisers, and the global generators. Every function gets a fresh try at tracing."""
    state = state | {"surroundings": agent.setup.surroundings.get_state()}
    if not isinstance(agent, StockAgent):
        return state
    old = _without(state["agent"], "minimise", "minimise_offline", "value_of")
    old |= _optimisers_from_4(old, agent)
    old |= {"policy": without_empty_spread(old["policy"]), "actor": _without(old["actor"], "choose")}
    parts = old["parts"]
    models = dict(parts["reward_models"])
    for name in {"rnd", "gail"} & models.keys() & agent.parts.reward_models.keys():
        if descent := getattr(agent.parts.reward_models[name], "descend", None):
            optimiser = _adam_from_4(models[name]["optimiser"], descent)
            models[name] = _without(models[name], "minimise", "score") | {"optimiser": optimiser}
    old["parts"] = parts | {"reward_models": models, "phase": parts["phase"] and _without(parts["phase"], "minimise")}
    return state | {"agent": old}


def _without(state: State, *names: str) -> State:
    return {key: value for key, value in state.items() if key not in names}


def _adam_from_4(moments: State, descent: Any) -> State:
    """The settings were always the config's. A parameter that has had no step has no state."""
    state = {}
    for name, own in moments.items():
        if own["step"] and own["first"].size:
            arrays = {"step": np.float32(own["step"]), "exp_avg": own["first"], "exp_avg_sq": own["second"]}
            state[name] = described({key: torch.tensor(array) for key, array in arrays.items()}, name)
    return {"optimisers": [{"kind": "AdamW", "groups": descent.get_state()["optimisers"][0]["groups"], "state": state}]}


def _optimisers_from_4(old: State, agent: StockAgent) -> State:
    return {key: _adam_from_4(old[key], descent) for key, descent in agent.descents().items()}


def optimisers_of(saved: State, version: int, agent_name: str, agent: StockAgent) -> State:
    """The states of a stock agent's optimisers, by their keys, from that agent's state in any format."""
    saved = _optimisers_from_1(saved, agent_name, agent) if version == 1 else saved
    return _optimisers_from_4(saved, agent) if version < 5 else saved


def _ppo_from_1(old: State, new: State) -> None:
    new["rollout"] = {key: value for key, value in old["rollout"].items() if key != "noise"}
    new["parts"]["demos"] = old.get("demos")
    if old.get("cloning"):
        new["parts"]["phase"] |= old["cloning"]


def _rainbow_from_1(old: State, new: State) -> None:
    new["actor"]["exploration"] = old["exploration"]
    new["behaviour"] = old["behaviour"] | {"returns": _metrics(old["behaviour"]["returns"], "returns")}


def _optimisers_from_1(old: State, agent_name: str, agent: Any) -> State:
    """As formats 2 to 4 have them. The order in which format 1 laid out the parameters is written out here."""
    named = agent.trained_parameters()
    groups = [named]
    if agent_name == "storm":
        return {
            "optimiser": _moments(old["optimiser"], [_within(named, "critic.") | _within(named, "actor.")]),
            "world_optimiser": _moments(old["world_optimiser"], [_within(named, "world.")]),
        }
    if agent_name == "ppo":
        groups = list(agent.policy.parameter_groups().values())
    if agent_name == "cqn":
        matrices = {name: each for name, each in named.items() if each.ndim > 1}
        vectors = {name: each for name, each in named.items() if each.ndim <= 1}
        trained = {name: each for name, each in _within(matrices, "encoder.").items() if each.requires_grad}
        groups = [trained, _within(matrices, "critic."), _within(vectors, "critic."), _within(vectors, "encoder.")]
    return {"optimiser": _moments(old["optimiser"], groups)}


def _within(parameters: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {name: each for name, each in parameters.items() if name.startswith(prefix)}


def _moments(old: State, groups: Sequence[dict[str, Any]]) -> State:
    """Format 1 laid all parameters end to end, group by group, each with its own strides."""
    if sum(each.numel() for group in groups for each in group.values()) != len(old["first_moments"]):
        raise StateMismatch("the optimiser was saved for a network of another size")
    state, start = {}, 0
    for group, step in zip(groups, old["steps"], strict=True):
        for name, parameter in group.items():
            strides = [4 * stride for stride in parameter.stride()]
            first, second = (
                np.lib.stride_tricks.as_strided(old[key][start:], tuple(parameter.shape), strides).copy()
                for key in ("first_moments", "second_moments")
            )
            state[name] = {"first": first, "second": second, "step": np.asarray(step)}
            start += parameter.numel()
    return state


def _metrics(old: State, owner: str) -> State:
    sums = zip(_METRICS_1[owner].split(), old["sums"].tolist(), strict=False)
    return {"totals": [[name, total, old["count"]] for name, total in sums if old["count"]], "latest": []}


def _carried(old: State, blank: dict[str, np.ndarray]) -> State:
    """Format 1 kept the latest whole stack, of which the next one needs all but the oldest frame."""
    if not blank:
        return {"tensors": {}}
    frames = {key: stack[:, -blank[key].shape[1] :] for key, stack in old["frames"].items()}
    return {"tensors": frames | {"length": (~old["starting"]).astype(np.int64)}}


# Each gives the next format.
_MIGRATIONS: dict[int, Callable[[State, str, Any], State]] = {1: _from_1, 2: _from_2, 3: _from_3, 4: _from_4}
