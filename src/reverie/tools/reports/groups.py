"""Sorts runs into groups that differ only by seed, and names each by what sets it apart."""

import collections
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from reverie.core.errors import InputError, suggest
from reverie.core.user_code import short_name
from reverie.tools.reports.edits import versions
from reverie.tools.reports.runs import RunLog

BASELINE = "baseline"
_KEYS_ALWAYS_SHOWN = 2
# None of these changes what is learned, beyond rounding.
_BOOKKEEPING = {
    *("agent", "env", "seed", "device", "threads", "workers", "compiled", "restore_env", "time_limit", "rank_timeout"),
    *("torch_compile", "wandb", "checkpoint_every", "log_every", "eval_every", "eval_episodes", "eval_max_steps"),
    "log_info",
}

Settings = dict[str, str]
Labels = Mapping[Any, str] | Sequence[str]  # from a group's name or a folder to its label; or texts such as OLD=NEW


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, sort_keys=True, ensure_ascii=False)


def _settings(run: RunLog) -> Settings:
    flat = {key: value for key, value in run.config.items() if key not in _BOOKKEEPING}
    if isinstance(flat.get("env_args"), dict):
        flat |= {f"env_args.{key}": value for key, value in flat.pop("env_args").items()}
    return {key: _text(value) for key, value in flat.items()}


def _varying(settings: dict[RunLog, Settings], within: Callable[[RunLog], Any]) -> set[str]:
    first: dict[Any, Settings] = {}
    return {key for run, own in settings.items() for key, _ in own.items() ^ first.setdefault(within(run), own).items()}


def _labels(runs: Sequence[RunLog]) -> dict[RunLog, str]:
    """Of one agent's runs. What only the environment or the preset decides is no difference of its own."""
    settings = {run: _settings(run) for run in runs}
    presets_differ = "preset" in _varying(settings, lambda run: run.config["env"])
    differences: dict[RunLog, Settings] = {}
    for preset in {own.get("preset") for own in settings.values()} if presets_differ else [None]:
        alike = {run: own for run, own in settings.items() if not presets_differ or own.get("preset") == preset}
        keys = ["preset"] * presets_differ + sorted(_varying(alike, lambda run: run.config["env"]))
        differences |= {run: {key: own.get(key, "default") for key in keys} for run, own in alike.items()}
    # Where many settings are each changed in few groups, a group is named by how it departs from the usual.
    distinct = sorted({tuple(own.items()) for own in differences.values()})
    counts = collections.Counter(pair for pairs in distinct for pair in pairs)
    usual = dict(reversed([pair for pair, _ in counts.most_common()]))
    is_ablation = len(usual) > _KEYS_ALWAYS_SHOWN and len(distinct) > 2 and usual in differences.values()

    def label(own: Settings) -> str:
        shown = [f"{key}={value}" for key, value in own.items() if not is_ablation or value != usual[key]]
        return ", ".join(shown) or BASELINE * is_ablation

    return {run: label(differences[run]) for run in runs}


def _agent_labels(agents: Sequence[str]) -> dict[str, str]:
    """A subclass goes by its class's name, with its file's name or its whole path where that is needed to differ."""
    labels = {agent: agent for agent in agents}
    for shorten in (lambda agent: re.split(r"[/\\]", agent)[-1], short_name):
        counts = collections.Counter(map(shorten, agents))
        labels |= {agent: shorten(agent) for agent in agents if counts[shorten(agent)] == 1}
    return labels


def _names(runs: Sequence[RunLog]) -> dict[RunLog, str]:
    agents = sorted({run.config["agent"] for run in runs})
    names = {}
    for agent, shown in _agent_labels(agents).items():
        for run, label in _labels([run for run in runs if run.config["agent"] == agent]).items():
            names[run] = label if label and len(agents) == 1 else ", ".join(filter(None, (shown, label)))
    apart = versions(runs)
    return {run: f"{name}, code={apart[run]}" if run in apart else name for run, name in names.items()}


def _is_within(run: RunLog, folder: str) -> bool:
    return bool(folder) and run.path.resolve().is_relative_to(Path(folder).expanduser().resolve())


def _split(text: str, names: dict[RunLog, str]) -> tuple[str, str]:
    """OLD=NEW, where either side may hold equals signs of its own."""
    splits = [(text[: sign.start()], text[sign.end() :]) for sign in re.finditer("=", text)]
    if not splits:
        raise InputError(f"A label is written OLD=NEW, as in --label 'gamma=0.9=Short horizon', got '{text}'.")
    fitting = [pair for pair in splits if any(pair[0] == names[run] or _is_within(run, pair[0]) for run in names)]
    return (fitting or splits)[-1]


def _labelled(names: dict[RunLog, str], labels: Labels) -> dict[RunLog, str]:
    """A folder's label also sets its runs apart from any with the same settings."""
    texts = [labels] if isinstance(labels, str) else labels
    pairs = labels.items() if isinstance(labels, Mapping) else [_split(str(text), names) for text in texts]
    labelled = dict(names)
    for old, new in ((str(old), str(new)) for old, new in pairs):
        members = [run for run in names if names[run] == old] or [run for run in names if _is_within(run, old)]
        if not members:
            raise InputError(f"There is no setting or folder '{old}' to label.{suggest(old, names.values())}")
        if not new.strip() or new in {name for run, name in labelled.items() if run not in members}:
            raise InputError(f"The label '{new}' is empty, or is another setting's. Give each setting its own.")
        own = _names(members)
        are_alike = len(set(own.values())) == 1
        labelled |= {run: new if are_alike else f"{new}, {name}" for run, name in own.items()}
    return labelled


def group_runs(
    runs: Sequence[RunLog], warn: Callable[[str], None], labels: Labels = (), baseline: str = ""
) -> tuple[dict[str, list[RunLog]], str]:
    """The runs by their group's label, and the baseline's label if there is one, which comes first.

    Of two runs with the same settings and seed, the longer is kept.
    """
    names = _names(runs)
    labelled = _labelled(names, labels)
    groups: dict[str, dict[tuple[str, str], RunLog]] = collections.defaultdict(dict)
    for run, name in labelled.items():
        # Twice the same seed is one result, and counting it twice would feign certainty.
        key = (run.config["env"], _text(run.config.get("seed", str(run.path))))
        shorter, groups[name][key] = sorted([run, groups[name].get(key, run)], key=lambda each: each.steps)
        if shorter is not groups[name][key]:
            warn(f"Left out {shorter.path}: it repeats {groups[name][key].path}, with the same settings and seed.")
    wanted = baseline or BASELINE
    meant = {wanted} & groups.keys() or {labelled[run] for run in runs if names[run] == wanted}
    meant = meant or {labelled[run] for run in runs if _is_within(run, baseline)}
    if baseline and len(meant) != 1:
        raise InputError(f"The baseline '{baseline}' does not name one setting.{suggest(baseline, groups)}")
    first = meant.pop() if len(meant) == 1 else ""
    return {name: list(groups[name].values()) for name in sorted(groups, key=lambda name: (name != first, name))}, first
