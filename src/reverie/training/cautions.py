"""Warnings about what would otherwise make a result silently misleading."""

from reverie.core.spaces import Group
from reverie.envs.spaces import EnvInfo

_CRITIC_KEYS = ("critic", "privileged_state")  # Isaac Lab's and mjlab's; MuJoCo Playground's
_FAR_BELOW = 0.5  # of the larger return's size


def about_unused_mask(convention: str) -> str:
    """The hint for an environment that offers a mask to a run that does not ask for it."""
    return f"The environment offers an action mask, as {convention}, which is not used. To keep to it: --action-mask"


def about_privileged_keys(info: EnvInfo) -> list[str]:
    """A warning for each part of the observation that is named as if only a critic should see it."""
    keys = info.observation_space.parts if isinstance(info.observation_space, Group) else {}
    return [
        f"The policy will see observation['{key}'], and need it wherever it is used. If that is for the critic alone, "
        f"train ppo with --critic-keys {key}"
        for key in _CRITIC_KEYS
        if key in keys
    ]


def about_missing_adapter(family: str) -> str:
    """The hint for a family's environment that the user's own code has made."""
    return (
        f"This {family} environment was made without the family's adapter, so it gets a general preset. To keep both, "
        "name its id and add --wrapper, or make it with reverie.make_env(id)."
    )


def about_greedy_returns(evaluated: float, trained: float | None) -> str | None:
    """A hint at `--sample` if greedy episodes return far less than training's, and otherwise None."""
    if trained is None or trained - evaluated <= _FAR_BELOW * max(abs(trained), abs(evaluated)):
        return None
    return (
        f"Greedy episodes return {evaluated:.5g}, far below training's {trained:.5g}. "
        "The policy may rely on its randomness: --sample evaluates it with sampled actions."
    )


def about_diverged_workers(names: list[str]) -> str:
    """The warning for variables that the caller and its workers no longer agree on."""
    return (
        f"Each worker has its own copy of {', '.join(names[:5])}, and that now differs from this process's: what one "
        "side writes, the other never sees. If the environment shares it with your code, use --workers 0."
    )
