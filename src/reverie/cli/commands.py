"""One function for each command. Each imports what it needs only after its flags have been read."""

import argparse
import contextlib
import dataclasses
import gc
import importlib
import inspect
import json
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

import reverie
from reverie.agents.registry import AGENTS, BUILT_IN, AgentKind, find_agent
from reverie.cli.flags import Parser
from reverie.config.conditions import facts_of, first_unmet
from reverie.config.fields import Field, Rule, coerce, fields_of
from reverie.core.signals import closing_on_signals
from reverie.storage.config import RESUME_FIELDS, RUN_FIELDS, STAND_IN_FIELDS, RunConfig, all_fields
from reverie.storage.config_file import read_config_file

_ENV_HELP = "A Gymnasium id, module:Id-v0, or file.py:factory."
_MOVED_ENV_HELP = "Stands in for the run's own environment, if that has moved or has no name."
_BEST_HELP = "Use the best evaluated policy, not the latest."
_FLAGS_WITH_TEXT = {"--out", "--preset", "--config"} | {
    field.flag for field in RUN_FIELDS.values() if field.is_table or str in (field.kind, field.item)
}
_CHECKED_FIELDS = (
    *("env_args", "wrappers", "train_wrappers", "action_mask", "log_info", "eval_env", "eval_env_args"),
    *("workers", "hardware"),
)


def _import_the_api() -> None:
    """It makes half a million objects that last, which the garbage collector would go through again and again."""
    if "reverie.api" not in sys.modules:
        gc.disable()
        try:
            importlib.import_module("reverie.api")
        finally:
            gc.freeze()
            gc.enable()


def train(words: Sequence[str]) -> None:
    """Train an agent on an environment."""
    kind = _agent_named_in(words)
    parser = Parser(
        f"reverie train {kind.name}" if kind else "reverie train",
        _description_of(kind) if kind else f"{train.__doc__} For an agent's flags: reverie train AGENT --help",
        usage="reverie train AGENT ENV [flags]",
        epilog="Defaults are in brackets. A preset overrides them, then the config file, then flags.",
    )
    parser.add_argument(
        "agent", nargs="?", metavar="AGENT", help=f"One of: {', '.join(AGENTS)}; or a subclass, as file.py:Class."
    )
    parser.add_argument("env", nargs="?", metavar="ENV", help=_ENV_HELP)
    parser.add_argument("--out", metavar="DIR", help="A new folder for the run. By default, one under runs/.")
    parser.add_argument("--preset", metavar="NAME", help="By default, one is picked for the environment.")
    parser.add_argument("--config", metavar="FILE.toml", help="Settings, with the flags' names as keys.")
    _add_settings(parser, "train", kind)
    options = parser.read(words)
    _import_the_api()
    reverie.train(**options)


def offline(words: Sequence[str]) -> None:
    """Learn from a dataset alone, with no environment."""
    kind = _agent_named_in(words)
    parser = Parser(
        "reverie offline",
        f"{offline.__doc__} ppo clones, sac uses IQL, and the others their own losses.",
        usage="reverie offline AGENT --demos PATH [flags]",
    )
    names = ", ".join(name for name, each in AGENTS.items() if each.config_class.learns_offline)
    parser.add_argument("agent", metavar="AGENT", help=f"One of: {names}; or a subclass, as file.py:Class.")
    parser.add_argument("--updates", metavar="N", help="How many. By default 10k; for flow 30k, for ppo 100 epochs.")
    parser.add_argument(
        "--held-out", metavar="SHARE", help="Of the steps, that only measures the loss. [0.1; flow 0.02]"
    )
    parser.add_argument("--image-size", metavar="N", help="Resize pictures. By default only those beyond 128, to 84.")
    parser.add_argument("--out", metavar="DIR", help="A new folder for the run. By default, one under runs/.")
    parser.add_argument("--preset", metavar="NAME", help="By default, one is picked for the data.")
    _add_settings(parser, "offline", kind)
    options = parser.read(words)
    _import_the_api()
    reverie.offline(demos=options.pop("demos", ()), **options)


def _add_settings(parser: Parser, command: str, kind: AgentKind | None) -> None:
    """Those that the command has no use for are hidden. They are still read, so that a refusal can say why."""
    fields = all_fields(kind) if kind else RUN_FIELDS
    facts = facts_of(command, kind.config_class if kind else None)
    hidden = [name for name, field in fields.items() if first_unmet(field, fields, facts)]
    defaults = kind.own_defaults() if kind else {}

    def shown(field: Field) -> Field:
        is_own = field.name in defaults
        return dataclasses.replace(field, default=coerce(field, defaults[field.name])) if is_own else field

    parser.add_fields("run", map(shown, RUN_FIELDS.values()), hidden=hidden)
    if kind:
        first = inspect.get_annotations(kind.config_class) | inspect.get_annotations(kind.base.config_class)
        taken = ("--updates", "--held-out", "--image-size") if command == "offline" else ()
        own = [shown(field) for field in fields_of(kind.config_class).values() if field.flag not in taken]
        parser.add_fields(kind.label, sorted(own, key=lambda field: field.name not in first), hidden=hidden)


def _description_of(kind: AgentKind) -> str | None:
    own = kind.agent_class().__doc__ if kind.base is not kind else None
    return own or (kind.base.config_class if kind.base.name in BUILT_IN else kind.config_class).__doc__


def _agent_named_in(words: Sequence[str]) -> AgentKind | None:
    """Finds the agent before the flags are parsed, because it decides which flags exist."""
    if words and not words[0].startswith("-"):
        return find_agent(words[0])
    split = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    for before, word in zip(["", *split], split, strict=False):
        is_class = ":" in word and word.rpartition(":")[2].isidentifier()
        if (word.lower() in AGENTS or is_class) and before.lower().replace("_", "-") not in _FLAGS_WITH_TEXT:
            return find_agent(word)
    if "--config" in split[:-1]:
        name = read_config_file(Path(split[split.index("--config") + 1])).get("agent")
        return None if name is None else find_agent(name)
    return None


def resume(words: Sequence[str]) -> None:
    """Continue a run from its latest checkpoint."""
    parser = Parser("reverie resume", f"{resume.__doc__} --steps is the new total; schedules stretch to it.")
    parser.add_argument("run", metavar="DIR", help="The run folder.")
    parser.add_argument("--env", metavar="ENV", help=_MOVED_ENV_HELP)
    parser.add_argument("--updates", metavar="N", help="The new total of an offline run.")
    parser.add_fields(
        "changes to the run", [RUN_FIELDS[name] for name in RESUME_FIELDS + STAND_IN_FIELDS], defaults=False
    )
    options = parser.read(words)
    _import_the_api()
    reverie.resume(**options)


def evaluate(words: Sequence[str]) -> None:
    """Play episodes with a run's policy."""
    parser = Parser("reverie evaluate", evaluate.__doc__, has_quiet=False)
    parser.add_argument("run", metavar="DIR", help="The run folder, or a policy file.")
    _add_episode_flags(parser)
    parser.add_argument(
        "--sample",
        action=argparse.BooleanOptionalAction,
        help="Sample actions from the policy. By default they are greedy, unless the run was trained with --sample.",
    )
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parser.add_argument("--video", metavar="FILE", help="Write a video of the episodes, as .mp4 or .gif.")
    parser.add_argument("--env", metavar="ENV", help="Another environment, or the run's own if that has moved.")
    options = parser.read(words)
    as_json = options.pop("json", False)
    with contextlib.redirect_stdout(sys.stderr):  # an environment's prints are no part of the result
        result = reverie.evaluate(**options)
    if as_json:
        summary = {"mean_return": result.mean_return, **vars(result)}
        print(json.dumps({name: value for name, value in summary.items() if value is not None}))
        return
    rates = {
        ", success rate {:.0%}": result.success_rate,
        ", at the last step {:.0%}": result.final_success_rate,
        ", without help {:.0%}": result.unaided_success_rate,
    }
    success = "".join(text.format(rate) for text, rate in rates.items() if rate is not None)
    print(
        f"Mean return {result.mean_return:.5g} (std {statistics.pstdev(result.returns):.3g}) over "
        f"{len(result.returns)} episodes, mean length {statistics.fmean(result.lengths):.5g}{success}"
    )


def dream(words: Sequence[str]) -> None:
    """Make a video of a STORM episode beside its world model's prediction."""
    parser = Parser("reverie dream", dream.__doc__)
    parser.add_argument("run", metavar="DIR", help="The run folder.")
    parser.add_argument("--out", metavar="FILE", required=True, help="An .mp4 or .gif file.")
    parser.add_argument("--steps", metavar="N", help="The most steps to show. [200]")
    parser.add_argument(
        "--horizon", metavar="N", help="Steps predicted between looks at the truth. By default the run's."
    )
    parser.add_argument("--seed", metavar="S", help="Determines the episode. [0]")
    parser.add_argument("--best", action="store_true", help=_BEST_HELP)
    parser.add_argument("--env", metavar="ENV", help=_MOVED_ENV_HELP)
    options = parser.read(words)
    reverie.dream(**options)


def export(words: Sequence[str]) -> None:
    """Write a run's policy as an ONNX model."""
    parser = Parser("reverie export", f"{export.__doc__} It is checked against the original first.")
    parser.add_argument("run", metavar="DIR", help="The run folder, or a policy file.")
    parser.add_argument("--out", metavar="FILE.onnx", required=True, help="The model.")
    parser.add_argument("--best", action="store_true", help=_BEST_HELP)
    options = parser.read(words)
    reverie.export(**options)


def sweep(words: Sequence[str]) -> None:
    """Train every run of a grid or a search."""
    parser = Parser("reverie sweep", f"{sweep.__doc__} Run again, it skips finished runs and resumes the others.")
    parser.add_argument("file", metavar="FILE.toml", help="A config file with a [grid], [variants] or [search].")
    _add_engine_flags(parser)
    parser.add_argument("--out", metavar="DIR", help="Stands in for the file's out.")
    options = parser.read(words)
    _import_the_api()
    from reverie.tools.sweeps.driver import require_success

    require_success(reverie.sweep(**options))


def reproduce(words: Sequence[str]) -> None:
    """Run a paper's protocol, and report it beside the published scores."""
    from reverie.tools.papers.protocols import Paper, paper_names

    papers = "".join(f"\n  {name:<20}{Paper.named(name).description}" for name in paper_names())
    parser = Parser(
        "reverie reproduce",
        f"{reproduce.__doc__} Run again, it goes on where it stopped.\n{papers}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("paper", metavar="PAPER", help="One of the above.")
    parser.add_argument(
        "--env", dest="envs", action="append", metavar="TASK", help="Only this task, as in Pong; may be repeated."
    )
    parser.add_argument("--seeds", metavar="N", help="Runs of each task. By default, the protocol's number.")
    parser.add_argument("--config", metavar="FILE.toml", help="Changes to the sweep, such as a [slurm] table.")
    _add_engine_flags(parser)
    parser.add_argument("--out", metavar="DIR", help="The sweep's folder. By default, runs/PAPER.")
    changes = [RUN_FIELDS[name] for name in ("steps", "device", "threads", "time_limit")]
    parser.add_fields("changes to each run", changes, defaults=False)
    options = parser.read(words)
    from reverie.tools.sweeps.driver import require_success

    require_success(reverie.reproduce(**options))


def _add_engine_flags(parser: Parser) -> None:
    parser.add_argument("--engine", metavar="local|slurm", help="Where the runs go. [local]")
    parser.add_argument("--jobs", metavar="N", help="Runs at once. By default one for each core, or Slurm's choice.")


def report(words: Sequence[str]) -> None:
    """Compare runs: tables, verdicts, a page and figures."""
    parser = Parser("reverie report", f"{report.__doc__} Runs may still be going.")
    parser.add_argument("runs", nargs="+", metavar="DIR", help="Run folders, or folders that hold them.")
    parser.add_argument(
        "--out", action="append", metavar="FILE", help="An .html, .csv, .tex, .svg, .pdf or .png file; may be repeated."
    )
    parser.add_argument(
        "--score",
        metavar="final|mean|evaluation",
        help="The last tenth's or the whole run's training return, or the latest evaluation. [final]",
    )
    parser.add_argument("--metric", metavar="COLUMN", help="Score and plot this logged column. [episode_return]")
    parser.add_argument(
        "--label",
        dest="labels",
        action="append",
        metavar="OLD=NEW",
        help="Rename a setting or a folder's runs; may be repeated.",
    )
    parser.add_argument("--baseline", metavar="NAME", help="The setting or folder that the others are tested against.")
    parser.add_argument(
        "--panel",
        dest="panels",
        action="append",
        metavar="NAME",
        help="steps, time, iqm, profile or a logged column; may be repeated. By default the first four.",
    )
    parser.add_argument("--separate", action="store_true", help="Write each panel of a figure to a file of its own.")
    parser.add_argument("--separate-tables", action="store_true", help="Write each table to a .tex file of its own.")
    parser.add_argument("--maths", action="store_true", help="Typeset what a label has between dollar signs.")
    parser.add_argument("--figure-size", metavar="WxH", help="Of each figure's file, in inches, as in 3.5x2.5.")
    parser.add_argument("--smooth", metavar="SHARE", help="Average each curve over this share of it, up to 0.5. [0]")
    parser.add_argument("--ignore-edits", action="store_true", help="Pool runs from before and after an edit to code.")
    parser.add_argument(
        "--reference",
        action="append",
        metavar="FILE.csv",
        help="Published scores, with the columns env, label and score.",
    )
    parser.add_argument("--tidy", metavar="FILE.csv", help="Also write a row for each run and logged step.")
    options = parser.read(words)
    from reverie.tools.reports.report import FIGURES, require_an_out

    # In Python these also shape what a notebook shows.
    out = [Path(path) for path in options.get("out", ())]
    require_an_out(out, (".html", *FIGURES), "plots", smooth="smooth" in options)
    require_an_out(out, (".html", ".tex", *FIGURES), "plots and LaTeX", maths="maths" in options)
    reverie.report(*options.pop("runs"), **options)


def record(words: Sequence[str]) -> None:
    """Record demonstrations from a trained or scripted policy."""
    parser = Parser("reverie record", f"{record.__doc__} They are written as a Minari dataset.")
    parser.add_argument("source", metavar="SOURCE", help="A run folder, file.py:function, or expert (Meta-World's).")
    parser.add_argument("--out", metavar="PATH", required=True, help="A new folder for the dataset.")
    parser.add_argument("--append", action="store_true", help="Add to the dataset that is already there.")
    parser.add_argument("--env", metavar="ENV", help=f"{_ENV_HELP} By default the run's own.")
    _add_episode_flags(parser, "action_mask")
    parser.add_argument("--successes-only", action="store_true", help="Play on until that many have succeeded.")
    options = parser.read(words)
    reverie.record(**options)


def _add_episode_flags(parser: Parser, *others: str) -> None:
    parser.add_argument("--episodes", metavar="N", help="How many. [10]")
    parser.add_argument("--seed", metavar="S", help="Determines the episodes. [0]")
    parser.add_argument("--best", action="store_true", help=_BEST_HELP)
    parser.add_argument("--max-episode-steps", metavar="N", help=RUN_FIELDS["eval_max_steps"].rule.help)
    names = ("env_args", "wrappers", "hardware", "control_period", "observation_keys", *others)
    parser.add_fields("environment", [RUN_FIELDS[name] for name in names])


def check(words: Sequence[str]) -> None:
    """Is this environment fit to train on?"""
    parser = Parser("reverie check", check.__doc__, has_quiet=False)
    parser.add_argument("env", metavar="ENV", help=_ENV_HELP)
    parser.add_argument("--replay", metavar="FAULT", help="Replay an episode from a run's faults folder.")
    parser.add_argument("--steps", metavar="N", help="Random steps to take. By default 1000, or on hardware none.")
    parser.add_argument("--seed", metavar="S", default=0, help="Determines those steps. [0]")
    parser.add_fields("environment", [RUN_FIELDS[name] for name in _CHECKED_FIELDS])
    parser.add_fields("ppo", [fields_of(AGENTS["ppo"].config_class)["critic_keys"]])
    options = parser.read(words)
    from reverie.diagnose.check import check_env, replay_fault
    from reverie.storage.sources import with_code_named

    env = options["env"]
    run = RunConfig(**with_code_named({name: options[name] for name in (*_CHECKED_FIELDS, "seed") if name in options}))
    with closing_on_signals():
        if "replay" in options:
            replay_fault(env, run, Path(options["replay"]), print)
        else:
            steps = coerce(Field("steps", int, None, Rule("", low=1)), options.get("steps"))
            check_env(env, run, options.get("critic_keys", ()), steps, print)


def presets(words: Sequence[str]) -> None:
    """List the presets, or show what one sets."""
    parser = Parser("reverie presets", presets.__doc__, has_quiet=False)
    parser.add_argument("agent", nargs="?", metavar="AGENT", help="Only this agent's.")
    parser.add_argument("name", nargs="?", metavar="NAME", help="Show this one's settings.")
    options = parser.read(words)
    kinds = [find_agent(options["agent"])] if "agent" in options else list(AGENTS.values())
    if "name" in options:
        import tomli_w

        print(tomli_w.dumps(kinds[0].preset(options["name"]).values | kinds[0].own_defaults()), end="")
        return
    width = max((len(name) for kind in kinds for name in kind.presets()), default=0)
    for kind in kinds:
        print(kind.label)
        for preset in kind.presets().values():
            print(f"  {preset.name:<{width}}  {preset.description}")


COMMANDS = {
    command.__name__: command
    for command in (train, offline, resume, evaluate, dream, export, record, sweep, reproduce, report, check, presets)
}
