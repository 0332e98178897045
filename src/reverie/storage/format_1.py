"""A stock agent's state, from format 1 to format 2."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from reverie.core.state import State, StateMismatch, capture_module
from reverie.storage.format_4 import STOCK_KEYS

_AGENTS = ("ppo", "rainbow", "cqn", "storm")
# Format 1 kept the sums of diagnostics as one array, in these orders.
_METRICS = {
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


def with_pixel_scales(weights: dict[str, np.ndarray], network: Any) -> dict[str, np.ndarray]:
    """Format 1 always scaled a picture by its declared range, which is how a new network starts."""
    return {name: array for name, array in capture_module(network).items() if "pixel_scale." in name} | weights


def agent_state(old: State, agent_name: str, agent: Any) -> State:
    """A user's own agent is still saved by its attributes' names, and needs no change."""
    if agent_name not in _AGENTS:
        return old
    new = {key: value for key, value in old.items() if key in STOCK_KEYS}
    for key in {"policy", "target"} & new.keys():
        new[key] = with_pixel_scales(old[key], getattr(agent, key))
    images = [image.key for image in agent.setup.observations.images]
    # Each picture stays at the scale that was learned on.
    new["pixel_ranges"] = {
        "seen": {key: [np.inf, -np.inf] for key in images},
        "is_settled": dict.fromkeys(images, True),
    }
    new["metrics"] = _metrics(old["metrics"], agent_name)
    carried = old["memory"] if "memory" in old else _carried(old["frames"], agent.acting.carried.arrays)
    new["actor"] = {"carried": carried}
    if "learning_since" in old:
        new["actor"] |= {"steps": old["steps"], "is_warming_up": old["learning_since"] is None}
    new |= optimisers(old, agent_name, agent)
    new["parts"] = {"demos": None, "phase": old.get("cloning"), "reward_models": {}}
    if agent_name == "ppo":
        new["parts"]["demos"] = new.pop("demos", None)
    if agent_name == "rainbow":
        new["actor"]["exploration"] = old["exploration"]
        new["behaviour"] = old["behaviour"] | {"returns": _metrics(old["behaviour"]["returns"], "returns")}
    for name in filter(old.get, ("rnd", "gail")):
        moments = _moments(old[name]["optimiser"], [agent.reward_pipeline.models[name].kept_optimiser.known])
        new["parts"]["reward_models"][name] = old[name] | {
            "metrics": _metrics(old[name]["metrics"], name),
            "optimiser": moments,
        }
    return new


def optimisers(old: State, agent_name: str, agent: Any) -> State:
    """As formats 2 to 4 have them. The order in which format 1 laid out the parameters is written out here."""
    named = agent.named_parameters()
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
    sums = zip(_METRICS[owner].split(), old["sums"].tolist(), strict=False)
    return {"totals": [[name, total, old["count"]] for name, total in sums if old["count"]], "latest": []}


def _carried(old: State, blank: dict[str, np.ndarray]) -> State:
    """Format 1 kept the latest whole stack, of which the next one needs all but the oldest frame."""
    if not blank:
        return {"tensors": {}}
    frames = {key: stack[:, -blank[key].shape[1] :] for key, stack in old["frames"].items()}
    return {"tensors": frames | {"length": (~old["starting"]).astype(np.int64)}}
