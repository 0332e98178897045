"""The conditions that fields declare, and the words for them.

A condition is `NAME`, `not NAME`, `NAME=VALUE` or `not NAME=VALUE`, or several of those joined by `or`. A name is that
of a setting or of one of `FACTS`. A condition may also be a function of the settings, which is named for what it tests.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from reverie.config.fields import Condition, Conditions, Config, Field, plain

ACTS = "not is_offline"
# An operator's corrections become demonstrations too, and there may be an operator in any control loop.
IMITATES = "demos or is_online or hardware or real_time or control_period"

# What a condition may ask of a run, besides its settings.
FACTS = {
    "has_env": "an environment to step, which only train has",
    "is_online": "a step-by-step learner",
    "is_offline": "an offline run",
    "offline_updates": "a number of updates",
    "offline_held_out": "a share of the data to hold out",
    "offline_frames": "data",
    "is_unrewarded": "an offline run whose data has no rewards",
    "has_vectors": "an observation with a part that is no image",
    "has_images": "an observation with images",
    "has_pictures": "an observation with images that are larger than a grid",
    "has_grids": "an observation with a small grid",
    "is_continuous": "continuous actions",
    "continuous_actions": "continuous actions",
    "preset_envs": "fewer environments than the preset has",
    "keeps_demos_apart": "an agent that keeps demonstrations in a memory of their own",
    "uses_torch_compile": "an agent that has losses for it, such as cqn or storm",
    "uses_bfloat16": "an agent that can compute in bfloat16, such as storm",
}
_WORDS = FACTS | {
    ACTS: "steps in an environment, which an offline run does not take",
    IMITATES: "demonstrations (--demos PATH), or a control loop (--control-period or --hardware) in which an operator "
    "corrects it",
    "not is_online": "a run, but a step-by-step learner leaves the loop to you",
    "not is_unrewarded": "rewards in the data, or --demo-rewards final",
    "not offline_updates": "updates to be left out",
    "not eval_every=0": "evaluations",
    "demos": "demonstrations (--demos PATH)",
    "not demos": "a run without demonstrations",
    "init_from": "a run to start from (--init-from RUN)",
    "not init_from": "a run that does not start from another",
    "eval_env": "an environment to evaluate on (--eval-env ENV)",
    "eval_env or not hardware": "a simulator as eval_env, or evaluation would open a second connection",
    f"eval_env or {ACTS}": "an environment to evaluate on (--eval-env ENV)",
}


def facts_of(command: str, config_class: type[Config] | None = None) -> dict[str, Any]:
    """What is known of a run from its command, which is train, online or offline, and from its agent."""
    facts = {"has_env": command == "train", "is_online": command == "online", "is_offline": command == "offline"}
    return facts | {name: getattr(config_class, name) for name in FACTS if hasattr(config_class, name)}


def is_on(value: Any) -> bool:
    """Whether a setting is anything but false, 0, empty or none."""
    return bool(value) and value != "none"


def each_of(conditions: Conditions) -> tuple[Condition, ...]:
    """One condition or several, as a tuple."""
    return conditions if isinstance(conditions, tuple) else (conditions,)


def _terms(condition: Condition) -> Iterator[tuple[bool, str, str]]:
    """Whether each alternative is negated, its name, and any value that it names."""
    for term in condition.split(" or ") if isinstance(condition, str) else ():
        name, _, value = term.removeprefix("not ").partition("=")
        yield term.startswith("not "), name, value


def names_in(condition: Condition) -> list[str]:
    """The settings and facts that it asks about."""
    return list(dict.fromkeys(name for _, name, _ in _terms(condition)))


def holds(condition: Condition, known: Any) -> bool:
    """Whether it may hold, by what is `known` by name. So it does if it asks for something that is not known."""
    try:
        return (
            bool(condition(known)) if callable(condition) else any(_holds(*each, known) for each in _terms(condition))
        )
    except KeyError:
        return True


def _holds(is_negated: bool, name: str, value: str, known: Any) -> bool:
    return (str(plain(known[name])).lower() == value.lower() if value else is_on(known[name])) != is_negated


def needs_of(field: Field, fields: Mapping[str, Field]) -> Iterator[Condition]:
    """All that a field needs to have an effect. That includes whatever the switches which it needs do."""
    others = {name: each for name, each in fields.items() if name != field.name}
    for condition in each_of(field.rule.needs):
        terms = list(_terms(condition))
        for is_negated, name, value in terms if len(terms) == 1 else ():
            if name in others and (value or not is_negated):
                yield from needs_of(others[name], others)
        yield condition
    if field.rule.replaced_by:
        yield f"not {field.rule.replaced_by}"


def first_unmet(field: Field, fields: Mapping[str, Field], known: Any) -> Condition | None:
    """Why a field has no effect, or None if it may have one."""
    return next((condition for condition in needs_of(field, fields) if not holds(condition, known)), None)


def in_words(condition: Condition) -> str:
    """What follows "needs" in a sentence."""
    if callable(condition):
        return condition.__name__.strip("_").replace("_", " ")
    words = [
        _WORDS.get(term)
        or (f"{name} {'not ' * is_negated}to be {value}" if value else f"{name} to be {'off' if is_negated else 'on'}")
        for term, (is_negated, name, value) in zip(condition.split(" or "), _terms(condition), strict=True)
    ]
    return _WORDS.get(condition) or ", or ".join(words)
