"""Picks a run's preset: the one that is named, that of the run to start from, or the one that fits the spaces."""

from collections.abc import Callable

from reverie.agents.registry import AgentKind
from reverie.config.conditions import is_on
from reverie.config.fields import fields_of
from reverie.config.layers import GIVEN_LEVELS, USERS_LEVELS, Layer, Level, Settings
from reverie.config.presets import Preset, chosen_for
from reverie.core.errors import InputError
from reverie.envs.source import EnvSource, find_env
from reverie.envs.spaces import EnvInfo
from reverie.storage.inheritance import Parent
from reverie.storage.user_layers import checked

_LARGE_BATCH = 256


def with_preset(
    kind: AgentKind, settings: Settings, source: EnvSource, info: Callable[[], EnvInfo], parent: Parent | None
) -> tuple[str, Settings]:
    """The preset's name, and the settings with its layers. `info` is called only if the spaces have to decide."""
    presets = kind.presets()
    stored = settings.only([Level.STORED]).values
    given = settings.only([Level.AGENT, *GIVEN_LEVELS]).values
    named = kind.preset(str(given["preset"])) if "preset" in given else None
    if stored:
        if named and named.name != stored.get("preset"):
            raise InputError(
                f"preset would have no effect, as the config is a stored run's, which lists every setting. Leave out "
                f"one of the two, or give what {named.name} sets as flags: reverie presets {kind.name} {named.name}"
            )
        if not (named := presets.get(str(stored.get("preset")))):  # a later release may not have it
            return str(stored.get("preset", "")), settings.plus(preset_envs=0)
    chosen = [named] if named else []
    if not named or named.extends_default:
        traits = _traits(info(), settings.only(USERS_LEVELS))
        usual = chosen_for(presets.values(), traits)
        inherited = _inherited(kind, parent, traits) if parent and not (named or settings["demos"]) else None
        chosen = chosen or [inherited or usual]
        chosen = [usual, *chosen] if chosen[0].extends_default else chosen
    beneath = settings.plus(*(_layer(kind, each, settings, source) for each in chosen))
    meant = beneath.only([Level.PRESET, Level.AGENT]).values.get("num_envs", 0)
    # A preset that was named keeps its numbers, unless the environment leaves the user no choice.
    may_adapt = not named or named.extends_default or any("num_envs" in layer.fixed for layer in settings.layers)
    return chosen[-1].name, beneath.plus(preset_envs=meant if may_adapt and beneath["num_envs"] < meant else 0)


def _layer(kind: AgentKind, preset: Preset, settings: Settings, source: EnvSource) -> Layer:
    values = preset.values_for(source.name)
    by_family = values.pop("family_env_args", {})
    stored = settings.only([Level.STORED]).values
    sources = {("env", "env_args"): source}
    sources |= {("eval_env", "eval_env_args"): find_env(settings["eval_env"])} if settings["eval_env"] else {}
    for (name, arguments), each in sources.items():
        # Tables are merged, so a stored run would otherwise get the arguments that its preset has gained since.
        if each.family and each.name != stored.get(name):
            values[arguments] = by_family.get(each.family.name, {})
    origin = f" in the preset {preset.name}"
    return Layer(Level.PRESET, origin, checked(kind, settings.fields, values, origin))


def _inherited(kind: AgentKind, parent: Parent, traits: dict[str, str]) -> Preset | None:
    """The parent's preset, unless either run is a large batch, whose settings suit no other."""
    presets = kind.presets()
    preset = presets.get(str(parent.stored.get("preset")))
    usual = chosen_for(presets.values(), traits)
    if preset is None:
        # A policy file does not name its preset, but its settings show whether that was one for demonstrations.
        theirs = parent.policy.config.to_dict()
        defaults = {name: field.default for name, field in fields_of(kind.config_class).items()}
        preset = max(
            (usual, chosen_for(presets.values(), traits | {"demos": "yes"})),
            key=lambda each: sum(theirs.get(name) == value for name, value in (defaults | each.values).items()),
        )
    return None if any("batch" in wanted for each in (preset, usual) for wanted in each.chosen_for) else preset


def _traits(info: EnvInfo, asked: Settings) -> dict[str, str]:
    """What a preset may be `chosen_for`: the spaces, and whether the user has turned a setting on."""
    observations, actions = info.layouts(asked["action_mask"])
    is_one_hot = not observations.images and all(part.one_hot_starts is not None for part in observations.vectors)
    is_grid = observations.images and all(part.is_grid for part in observations.images)
    return {name: "yes" if is_on(asked[name]) else "no" for name in asked.fields} | {
        "family": info.family,
        "observations": "image" if observations.images else "vector",
        "grid": "yes" if is_grid else "no",
        "one_hot": "yes" if is_one_hot else "no",
        "actions": "continuous" if actions.continuous_size else "discrete",
        "batch": "large" if info.count >= _LARGE_BATCH else "small",
    }
