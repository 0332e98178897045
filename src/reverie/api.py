"""The functions that `import reverie` offers."""

import dataclasses
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from reverie.agents.policy import PolicyModule
from reverie.agents.registry import AgentLike
from reverie.config.fields import Field, Rule, coerce, fields_of
from reverie.core.console import Console
from reverie.core.entry import command
from reverie.core.errors import InputError
from reverie.core.signals import closing_on_signals
from reverie.core.user_code import find_function
from reverie.distributed.process import fixed_arithmetic, pick_threads
from reverie.envs.source import EnvLike, Wrapper, find_env
from reverie.envs.statistics import refuse_statistics
from reverie.inference.evaluation import Evaluation
from reverie.inference.policy import Policy
from reverie.inference.recording import EXPERT, record_episodes
from reverie.storage.config import RunConfig
from reverie.storage.config_file import read_config_file
from reverie.storage.folder import RunFolder
from reverie.storage.offline_plan import plan_offline
from reverie.storage.plan import load_policy_of_run
from reverie.storage.policy_file import load_policy, origin_of_policy
from reverie.storage.seen_observations import seen_observations
from reverie.storage.sources import with_code_named, wrapped
from reverie.storage.stored_source import source_of_run
from reverie.tools.evaluating import evaluate_policy, fitted_to_machine
from reverie.tools.export.agreement import CHECKED_BATCHES, CHECKED_STEPS
from reverie.tools.export.onnx_file import export_policy
from reverie.tools.notebook import Run
from reverie.tools.papers.protocols import Paper
from reverie.tools.papers.reproduce import reproduce_paper
from reverie.tools.sweeps.driver import SweepResult, run_sweep
from reverie.tools.sweeps.file import Sweep
from reverie.tools.video.episodes import MAX_DREAM_STEPS, write_dream_video
from reverie.training.curriculum import Curriculum
from reverie.training.hooks import Callback, Callbacks
from reverie.training.launch import resume_run, start_offline, start_run
from reverie.training.learner import Learner

__all__ = [
    "Curriculum",
    "Learner",
    "Policy",
    "Run",
    "dream",
    "evaluate",
    "export",
    "load",
    "make_env",
    "offline",
    "online",
    "record",
    "reproduce",
    "resume",
    "sweep",
    "train",
]

PathLike = str | os.PathLike[str]
_UPDATES = Field("updates", int, None, Rule("", low=1))
_JOBS = Field("jobs", int, None, Rule("", low=1, high=10_000))


@command
@closing_on_signals()
def train(
    agent: AgentLike | None = None,
    env: EnvLike | None = None,
    *,
    out: PathLike | None = None,
    preset: str | None = None,
    config: PathLike | None = None,
    quiet: bool = False,
    on_metrics: Callback | None = None,
    on_evaluation: Callback | None = None,
    **settings: Any,
) -> Run:
    """Trains `agent` on `env`: an id, `module:Id-v0`, `file.py:factory`, a function that makes one, or an object.

    An object, or what a function makes, may be a batch, such as a Gymnasium vector environment.

    `agent` is a name such as "ppo", a subclass of a stock agent, or such a class as `file.py:Class`.
    `settings` are the flags of `reverie train AGENT --help`, such as `steps=50_000` or `gamma=0.9`.
    They override the `config` file, which overrides the `preset`. The file may name the agent and env.
    `on_metrics` and `on_evaluation` are given each row of those logs as a dict, and return True to stop early.
    One that has a second parameter is also given the run's `Curriculum`.
    """
    named = {name: value for name, value in {"out": out, "preset": preset}.items() if value is not None}
    run = start_run(
        agent,
        env,
        None if config is None else Path(config),
        settings | named,
        Console(quiet=quiet),
        Callbacks(on_metrics, on_evaluation),
    )
    return Run.of(run)


@command
@closing_on_signals()
def resume(
    run: PathLike,
    *,
    steps: int | str | None = None,
    env: EnvLike | None = None,
    quiet: bool = False,
    on_metrics: Callback | None = None,
    on_evaluation: Callback | None = None,
    **settings: Any,
) -> Run:
    """Continues a run from its latest checkpoint, up to `steps` in all if that is given.

    `env` stands in for an environment that has moved or has no name. `settings` are the other
    flags of `reverie resume --help`.
    """
    changes = settings if steps is None else settings | {"steps": steps}
    if "updates" in changes:
        changes = changes | {"updates": coerce(_UPDATES, changes["updates"])}
    return Run.of(resume_run(RunFolder(run), env, changes, Console(quiet=quiet), Callbacks(on_metrics, on_evaluation)))


@command
@closing_on_signals()
def offline(
    agent: AgentLike,
    demos: Any,
    *,
    updates: int | str | None = None,
    out: PathLike | None = None,
    preset: str | None = None,
    held_out: float = 0.1,
    image_size: int | None = None,
    quiet: bool = False,
    on_metrics: Callback | None = None,
    on_evaluation: Callback | None = None,
    **settings: Any,
) -> Run:
    """Learns from `demos` alone, with no environment: ppo clones, sac uses IQL, and cqn its own losses.

    The policy takes the data's own keys, and answers in its units. `held_out` is the share of the steps that only
    measures the loss. Pictures are resized to `image_size` a side; by default only those beyond 128 are, to 84.
    `on_metrics` is given each epoch's row, and with an `eval_env`, `on_evaluation` each evaluation's, as in `train`.
    `settings` are the other flags of `reverie offline AGENT --help`.
    """
    held_out = coerce(Field("held_out", float, 0.1, Rule("", low=0, high=0.9)), held_out)
    count = coerce(_UPDATES, updates)
    plan, info = plan_offline(
        agent,
        settings | {"demos": demos} | ({"preset": preset} if preset else {}),
        updates=count,
        held_out=held_out,
        image_size=coerce(Field("image_size", int, None, Rule("", low=8, high=1024)), image_size),
    )
    spaces = (info.observation_space, info.action_space)
    folder = None if out is None else os.fspath(out)
    callbacks = Callbacks(on_metrics, on_evaluation)
    return Run.of(
        start_offline(plan, spaces, Console(quiet=quiet), callbacks, updates=count, held_out=held_out, out=folder)
    )


@command
def online(
    agent: AgentLike, observation_space: Any, action_space: Any, *, preset: str | None = None, **settings: Any
) -> Learner:
    """Makes an agent that you drive one step at a time, from a loop of your own.

    `agent` is a name or a subclass, as for `train`. `settings` are its fields, `seed`, and `steps`, the length of its
    schedules. `demos`, `demo_keys`, `demo_rewards`, `init_from`, `init_critic`, `init_optimiser`, `action_mask`,
    `device`, `threads`, `precision`, `compiled`, `torch_compile` and `real_time` work as for `train`.
    """
    return Learner._start(agent, observation_space, action_space, settings | ({"preset": preset} if preset else {}))


@command
def load(run: PathLike, *, best: bool = False, seed: int | None = None) -> Policy:
    """Loads a run folder's latest or best policy, or a policy file. `seed` is for sampled actions."""
    return Policy(_load_module(run, best), seed, (RunFolder(run).path.absolute(), best))


@command
def make_env(run: PathLike, **env_args: Any) -> Any:
    """Makes the environment of a run or of an id, with its family's adapter.

    A run's has its `wrappers` too, and `env_args` add to those that it trained with.
    """
    folder = RunFolder(run)
    # An id's namespace, as in ALE/Pong-v5, is no folder.
    is_in_a_folder = folder.path.exists() or (len(folder.path.parts) > 1 and folder.path.parent.is_dir())
    if isinstance(run, str) and not folder.config.is_file() and (":" in run or not is_in_a_folder):
        return find_env(run, env_args).make()
    return source_of_run(folder, None, env_args).make()


@command
@closing_on_signals()
def evaluate(
    run: PathLike | Callable[..., Any],
    *,
    episodes: int = 10,
    seed: int = 0,
    best: bool = False,
    max_episode_steps: int | None = None,
    env: EnvLike | None = None,
    env_args: dict[str, Any] | None = None,
    video: PathLike | None = None,
    sample: bool | None = None,
    wrappers: Sequence[Wrapper] | None = None,
    hardware: bool = False,
    control_period: float | None = None,
    observation_keys: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Plays episodes, and writes a video of them if `video` names an .mp4 or .gif file.

    `run` is a run folder, a policy file, a loaded policy, or any function from an observation to an action. A function
    with a parameter called `action_mask` is given the mask. `env` is needed unless the policy is of a run.
    By default they are played on the run's `eval_env`, if it has one. `wrappers` stand in for the run's.
    Actions are greedy unless `sample` is true; by default that is as in the run's own evaluations.
    With `hardware`, or on a run's own hardware, there is only one connection. `control_period` is the run's by default.
    `observation_keys` say which part of the observation each of the policy's is, where their names differ.
    The result has `mean_return`, `returns`, `lengths`, `success_rate` and `final_success_rate`.
    """
    episodes, seed, cap = _episode_options(episodes, seed, max_episode_steps)
    policy: Any
    if isinstance(run, str | os.PathLike):
        policy = _load_module(run, best)
        folder: RunFolder | None = None if RunFolder(run).path.is_file() else RunFolder(run)
    elif not callable(run):
        raise InputError(f"evaluate takes a run folder, a loaded policy or a function, not a {type(run).__name__}.")
    elif best or (sample and not isinstance(run, Policy)):
        raise InputError("best is for a run folder, and sample for that or a loaded policy. Leave it out.")
    elif isinstance(run, Policy):
        policy = run._module
        path, best = run._origin or (None, False)
        folder = RunFolder(path) if path and RunFolder(path).config.is_file() else None
    else:
        policy = run
        folder = None
    return evaluate_policy(
        policy,
        folder,
        episodes=episodes,
        seed=seed,
        is_best=best,
        max_steps=cap,
        env=env,
        env_args=env_args or {},
        video=None if video is None else Path(video).expanduser(),
        sample=None if sample is None else coerce(fields_of(RunConfig)["sample"], sample),
        wrappers=wrappers,
        hardware=hardware,
        control_period=coerce(fields_of(RunConfig)["control_period"], control_period),
        observation_keys=coerce(fields_of(RunConfig)["observation_keys"], observation_keys or {}),
    )


@command
@closing_on_signals()
def dream(
    run: PathLike,
    *,
    out: PathLike,
    steps: int = 200,
    horizon: int | None = None,
    seed: int = 0,
    best: bool = False,
    env: EnvLike | None = None,
    quiet: bool = False,
) -> Path:
    """Writes a video of up to `steps` steps of a STORM episode, beside its model's prediction from the actions.

    The model is shown the truth every `horizon` steps: by default, the length of the rollouts that it trained on.
    """
    options = {
        "seed": coerce(fields_of(RunConfig)["seed"], seed),
        "steps": coerce(Field("steps", int, 200, Rule("", low=1, high=MAX_DREAM_STEPS)), steps),
        "horizon": coerce(Field("horizon", int, None, Rule("", low=1)), horizon),
    }
    policy = _load_module(run, best)
    path = Path(out).expanduser()
    with fixed_arithmetic(pick_threads(policy.observation_layout)):
        write_dream_video(policy, source_of_run(RunFolder(run), env, {}), path, Console(quiet=quiet), **options)
    return path


@command
def export(run: PathLike, *, out: PathLike, best: bool = False, quiet: bool = False) -> Path:
    """Writes a run's greedy policy as an ONNX model, after checking it against the original."""
    policy = _load_module(run, best)
    folder = RunFolder(run)
    for name in folder.read_outline().run.wrappers if folder.config.is_file() else ():
        if name.startswith("gymnasium.") and name.endswith(":NormalizeObservation"):  # in an older release's run
            refuse_statistics({"NormalizeObservation": "observations"})
    if folder.config.is_file() and (period := folder.read_outline().run.control_period):
        policy.describe_machine(control_period=period)  # an older policy file does not say
    path = Path(out).expanduser()
    with fixed_arithmetic(1):
        seen = (
            seen_observations(folder, policy.observation_layout, CHECKED_STEPS * max(CHECKED_BATCHES))
            if folder.config.is_file()
            else None
        )
        Console(quiet=quiet).say(export_policy(policy, path, _origin(run, best), seen))
    return path


@command
def sweep(
    file: PathLike | Mapping[str, Any],
    *,
    engine: str = "local",
    jobs: int | None = None,
    out: PathLike | None = None,
    quiet: bool = False,
) -> SweepResult:
    """Runs what is left of a sweep's runs, `jobs` at a time. `file` is a sweep file, or a dict of what one holds.

    `out` stands in for the file's. The result has `path`, `finished`, `failed` (why, by folder), and for a search its
    `best` settings and its Optuna `study`.
    """
    folder = None if out is None else Path(out)
    if isinstance(file, Mapping):
        described = Sweep.of(file, "the sweep", folder)
    elif isinstance(file, str | os.PathLike):
        described = Sweep.read(Path(file).expanduser(), folder)
    else:
        raise InputError(f"sweep takes the path of a sweep file or a dict, not a {type(file).__name__}.")
    return run_sweep(described, engine.lower(), coerce(_JOBS, jobs), Console(quiet=quiet))


@command
def reproduce(
    paper: str,
    *,
    envs: str | Sequence[str] = (),
    seeds: int | None = None,
    config: PathLike | None = None,
    engine: str = "local",
    jobs: int | None = None,
    out: PathLike | None = None,
    quiet: bool = False,
    **settings: Any,
) -> SweepResult:
    """Runs a paper's protocol as a sweep, and writes a report beside the published scores into its folder.

    `reverie reproduce --help` lists the papers. `envs` picks some of the tasks, and `seeds` says how many runs each
    gets. `settings`, and those in the `config` file, change the sweep, as in `slurm={"partition": "gpu"}`.
    """
    return reproduce_paper(
        Paper.named(paper),
        envs=[envs] if isinstance(envs, str) else envs,
        seeds=coerce(Field("seeds", int, None, Rule("", low=1, high=1000)), seeds),
        changes=(read_config_file(Path(config).expanduser()) if config else {}) | settings,
        out=None if out is None else Path(out),
        engine=engine.lower(),
        jobs=coerce(_JOBS, jobs),
        console=Console(quiet=quiet),
    )


@command
@closing_on_signals()
def record(
    source: PathLike | Callable[[Any], Any],
    *,
    out: PathLike,
    env: EnvLike | None = None,
    env_args: dict[str, Any] | None = None,
    episodes: int = 10,
    seed: int = 0,
    successes_only: bool = False,
    append: bool = False,
    best: bool = False,
    max_episode_steps: int | None = None,
    wrappers: Sequence[Wrapper] | None = None,
    action_mask: bool = False,
    hardware: bool = False,
    control_period: float | None = None,
    observation_keys: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> Path:
    """Writes episodes as a Minari dataset, for `train(demos=...)`, and returns its folder.

    `source` is a run folder, or a scripted policy: a function from an observation to an action,
    `file.py:function`, or "expert" for an environment that has `expert_action()`.
    With `action_mask`, the masks are recorded, and given to a function that has a parameter of that name.
    With `append`, the episodes are added to any dataset at `out`, and have other seeds than those in it.
    `hardware`, `control_period` and `observation_keys` are as for `evaluate`.
    """
    episodes, seed, cap = _episode_options(episodes, seed, max_episode_steps)
    name = "" if callable(source) else os.fspath(source)
    asked = RunConfig(**with_code_named({"wrappers": wrappers, "action_mask": action_mask}))
    policy: Any
    module, settings = None, asked
    if name and (Path(name).exists() or (name != EXPERT and ":" not in name)):
        module = _load_module(name, best)
        if action_mask and module.observation_layout.mask is None:
            raise InputError(f"{name} was trained without masks, so it cannot keep to them. Leave out --action-mask.")
        policy = module
        if env is not None and Path(name).is_file():
            made = wrapped(find_env(env, env_args), asked)
        else:
            made = source_of_run(RunFolder(name), env, env_args or {}, wrappers)
            settings = dataclasses.replace(RunFolder(name).read_outline().run, eval_env="")
        made = dataclasses.replace(made, action_mask=module.observation_layout.mask is not None)
    elif env is None:
        raise InputError("A scripted policy needs an environment to act in. Name one with --env.")
    else:
        policy = source if callable(source) else None if name == EXPERT else find_function(name)
        made = wrapped(find_env(env, env_args), asked)
    given = RunConfig(control_period=control_period, observation_keys=dict(observation_keys or {}))
    made, period = fitted_to_machine(made, module, settings, hardware, given.control_period, given.observation_keys)
    folder = Path(out).expanduser()
    say = Console(quiet=quiet).say
    with fixed_arithmetic(1):
        record_episodes(
            policy,
            made,
            folder,
            episodes=episodes,
            seed=seed,
            successes_only=successes_only,
            append=append,
            max_steps=cap,
            period=period,
            say=say,
        )
    return folder


def _episode_options(episodes: Any, seed: Any, max_episode_steps: Any) -> tuple[int, int, int | None]:
    return (
        coerce(Field("episodes", int, 10, Rule("", low=1, high=1_000_000)), episodes),
        coerce(fields_of(RunConfig)["seed"], seed),
        coerce(Field("max_episode_steps", int, None, Rule("", low=1)), max_episode_steps),
    )


def _origin(run: PathLike, best: bool) -> dict[str, Any]:
    """Where the policy that `_load_module` gives comes from. A file that lies apart from its run has no run id."""
    folder = RunFolder(run)
    file = folder.path if folder.path.is_file() else folder.best_policy if best else folder.policy
    holder = RunFolder(file.parent)
    return origin_of_policy(file) | {
        "run_id": holder.identity() if file in (holder.policy, holder.best_policy) else None
    }


def _load_module(run: PathLike, best: bool) -> PolicyModule:
    """The policy in a policy file, or a run folder's latest or best one."""
    folder = RunFolder(run)
    if folder.path.is_file():
        return load_policy(folder.path)
    path = folder.best_policy if best else folder.policy
    if path.is_file():
        return load_policy_of_run(folder.path, path)
    folder.require_run()
    if best:
        raise InputError(f"{folder.path} has no best policy, as it was never evaluated. Use its latest one.")
    if folder.has_checkpoints() or not folder.has_results():
        raise InputError(f"{folder.path} has no latest policy. To write one, run: {folder.resume_command()}")
    if folder.best_policy.is_file():
        raise InputError(f"{folder.path} keeps only its best policy. Use that one: --best, or best=True in Python.")
    raise InputError(
        f"{folder.path} has neither a policy nor a checkpoint. Restore them from a copy, or train again: "
        f"reverie train --config {shlex.quote(str(folder.config))}"
    )
