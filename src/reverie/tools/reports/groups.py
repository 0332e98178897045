"""Sorts runs into groups that differ only by seed, and names each by what sets it apart."""

import collections
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from reverie.core.user_code import short_name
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


def group_runs(runs: Sequence[RunLog], warn: Callable[[str], None]) -> dict[str, list[RunLog]]:
    """The runs by their group's label. Of two with the same settings and seed, the longer is kept."""
    agents = sorted({run.config["agent"] for run in runs})
    groups: dict[str, dict[tuple[str, str], RunLog]] = collections.defaultdict(dict)
    for agent, shown in _agent_labels(agents).items():
        for run, label in _labels([run for run in runs if run.config["agent"] == agent]).items():
            name = label if label and len(agents) == 1 else ", ".join(filter(None, (shown, label)))
            # Twice the same seed is one result, and counting it twice would feign certainty.
            key = (run.config["env"], _text(run.config.get("seed", str(run.path))))
            shorter, groups[name][key] = sorted([run, groups[name].get(key, run)], key=lambda each: each.steps)
            if shorter is not groups[name][key]:
                warn(f"Left out {shorter.path}: it repeats {groups[name][key].path}, with the same settings and seed.")
    return {name: list(groups[name].values()) for name in sorted(groups, key=lambda name: (name != BASELINE, name))}
