"""The functions that `import reverie` offers."""

import contextlib
import dataclasses
import math
import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from reverie.agents.policy import PolicyModule
from reverie.agents.registry import AgentLike
from reverie.core.config import Field, Rule, coerce, fields_of
from reverie.core.console import Console
from reverie.core.errors import InputError
from reverie.core.seeds import derive_seed
from reverie.core.signals import closing_on_signals
from reverie.core.user_code import find_function
from reverie.envs.opening import open_envs
from reverie.envs.source import OFFLINE, EnvLike, Wrapper, find_env
from reverie.runners.cautions import about_greedy_returns, about_other_observations, about_statistics
from reverie.runners.curriculum import Curriculum
from reverie.runners.evaluation import Evaluation, can_sample, play_episodes, require_fit
from reverie.runners.hooks import Callback, Callbacks
from reverie.runners.launch import Run, resume_run, start_run
from reverie.runners.offline import resume_offline, start_offline
from reverie.runners.policy import Policy
from reverie.runners.process import fixed_arithmetic, pick_threads
from reverie.runners.recording import EXPERT, record_episodes
from reverie.runners.stepwise import Learner
from reverie.runs.config import RunConfig
from reverie.runs.folder import RunFolder
from reverie.runs.offline_plan import plan_offline
from reverie.runs.plan import load_policy_of_run
from reverie.runs.policy_file import load_policy, origin_of_policy
from reverie.runs.sources import with_code_named, wrapped
from reverie.runs.stored_source import source_of_run
from reverie.tools.export.onnx_file import export_policy
from reverie.tools.reports.table_file import read_table
from reverie.tools.sweeps.driver import SweepResult, run_sweep
from reverie.tools.sweeps.file import Sweep
from reverie.tools.video.episodes import MAX_DREAM_STEPS, write_dream_video, write_episodes_video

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
    "resume",
    "sweep",
    "train",
]

PathLike = str | os.PathLike[str]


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
    return start_run(
        agent,
        env,
        None if config is None else Path(config),
        settings | named,
        Console(quiet=quiet),
        Callbacks(on_metrics, on_evaluation),
    )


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
    folder = RunFolder(run)
    if folder.read_outline().env_name == OFFLINE:
        given = {"env": env, "on_metrics": on_metrics, "on_evaluation": on_evaluation}
        changes |= {name: value for name, value in given.items() if value is not None}
        return resume_offline(folder, changes, Console(quiet=quiet))
    return resume_run(folder, env, changes, Console(quiet=quiet), Callbacks(on_metrics, on_evaluation))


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
    **settings: Any,
) -> Run:
    """Learns from `demos` alone, with no environment: ppo clones, sac uses IQL, and cqn its own losses.

    The policy takes the data's own keys, and answers in its units. `held_out` is the share of the steps that only
    measures the loss. Pictures are resized to `image_size` a side; by default only those beyond 128 are, to 84.
    `settings` are the other flags of `reverie offline AGENT --help`.
    """
    held_out = coerce(Field("held_out", float, 0.1, Rule("", low=0, high=0.9)), held_out)
    plan, info = plan_offline(
        agent,
        settings | {"demos": demos} | ({"preset": preset} if preset else {}),
        updates=coerce(Field("updates", int, None, Rule("", low=1)), updates),
        held_out=held_out,
        image_size=coerce(Field("image_size", int, None, Rule("", low=8, high=1024)), image_size),
    )
    spaces = (info.observation_space, info.action_space)
    return start_offline(plan, spaces, held_out, None if out is None else os.fspath(out), Console(quiet=quiet))


def online(
    agent: AgentLike, observation_space: Any, action_space: Any, *, preset: str | None = None, **settings: Any
) -> Learner:
    """Makes an agent that you drive one step at a time, from a loop of your own.

    `agent` is a name or a subclass, as for `train`. `settings` are its fields, `seed`, and `steps`, the length of its
    schedules. `demos`, `demo_keys`, `demo_rewards`, `init_from`, `init_critic`, `init_optimiser`, `action_mask`,
    `device`, `threads`, `precision`, `compiled`, `torch_compile` and `real_time` work as for `train`.
    """
    return Learner._start(agent, observation_space, action_space, settings | ({"preset": preset} if preset else {}))


def load(run: PathLike, *, best: bool = False, seed: int | None = None) -> Policy:
    """Loads a run folder's latest or best policy, or a policy file. `seed` is for sampled actions."""
    return Policy(_load_module(run, best), seed)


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


@closing_on_signals()
def evaluate(
    run: PathLike,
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
) -> Evaluation:
    """Plays episodes, and writes a video of them if `video` names an .mp4 or .gif file.

    By default they are played on the run's `eval_env`, if it has one. `wrappers` stand in for the run's.
    Actions are greedy unless `sample` is true; by default that is as in the run's own evaluations.
    With `hardware`, or on a run's own hardware, there is only one connection.
    The result has `mean_return`, `returns`, `lengths`, `success_rate` and `final_success_rate`.
    """
    episodes, seed, cap = _episode_options(episodes, seed, max_episode_steps)
    folder = RunFolder(run)
    settings = folder.read_outline().run
    policy = _load_module(run, best)
    source = source_of_run(folder, env, env_args or {}, wrappers, to_evaluate=True)
    source = dataclasses.replace(source, is_hardware=source.is_hardware or hardware)
    sample = settings.sample if sample is None else coerce(fields_of(RunConfig)["sample"], sample)
    if best or settings.stop_at_return is not None:
        seed = derive_seed(seed, "held out")  # the run's own episodes picked this policy, and would flatter it
    options: dict[str, Any] = {
        "episodes": episodes,
        "seed": seed,
        "max_steps": cap or settings.eval_max_steps,
        "sample": sample,
    }
    console = Console()
    with fixed_arithmetic(min(settings.threads or 1, pick_threads(policy.observation_layout))):
        if video is not None:
            result = write_episodes_video(policy, source, Path(video).expanduser(), console, **options)
        else:
            count = min(episodes, settings.num_envs)
            with open_envs(
                source, count, workers=settings.workers, seed=seed, step_timeout=settings.step_timeout
            ) as pool:
                require_fit(policy, pool)
                differences = about_other_observations(policy.observation_layout, pool.observation_layout)
                for warning in about_statistics(pool.info) + differences:
                    console.warn(warning)
                result = play_episodes(policy, pool, **options)
    is_elsewhere = env is not None or env_args or wrappers is not None or settings.evaluates_elsewhere
    hint = about_greedy_returns(result.mean_return, _training_return(folder))
    if hint and not (is_elsewhere or cap or sample) and can_sample(policy):
        console.warn(hint)
    return result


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


def export(run: PathLike, *, out: PathLike, best: bool = False, quiet: bool = False) -> Path:
    """Writes a run's greedy policy as an ONNX model, after checking it against the original."""
    policy = _load_module(run, best)
    path = Path(out).expanduser()
    with fixed_arithmetic(1):
        Console(quiet=quiet).say(export_policy(policy, path, _origin(run, best)))
    return path


def sweep(
    file: PathLike, *, engine: str = "local", jobs: int | None = None, out: PathLike | None = None, quiet: bool = False
) -> SweepResult:
    """Runs what is left of a sweep file's runs, `jobs` at a time. `out` stands in for the file's.

    The result has `path`, `finished`, `failed` (why, by folder) and a search's `best` settings.
    """
    slots = coerce(Field("jobs", int, None, Rule("", low=1, high=10_000)), jobs)
    described = Sweep.read(Path(file).expanduser(), None if out is None else Path(out))
    return run_sweep(described, engine.lower(), slots, Console(quiet=quiet))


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
    quiet: bool = False,
) -> Path:
    """Writes episodes as a Minari dataset, for `train(demos=...)`, and returns its folder.

    `source` is a run folder, or a scripted policy: a function from an observation to an action,
    `file.py:function`, or "expert" for an environment that has `expert_action()`.
    With `action_mask`, the masks are recorded, and given to a function that has a parameter of that name.
    With `append`, the episodes are added to any dataset at `out`, and have other seeds than those in it.
    """
    episodes, seed, cap = _episode_options(episodes, seed, max_episode_steps)
    name = "" if callable(source) else os.fspath(source)
    asked = RunConfig(**with_code_named({"wrappers": wrappers, "action_mask": action_mask}))
    policy: Callable[[Any], Any] | None
    if name and (Path(name).exists() or (name != EXPERT and ":" not in name)):
        module = _load_module(name, best)
        if action_mask and module.observation_layout.mask is None:
            raise InputError(f"{name} was trained without masks, so it cannot keep to them. Leave out --action-mask.")
        policy = Policy(module)
        origin = "a trained policy"
        if env is not None and Path(name).is_file():
            made = wrapped(find_env(env, env_args), asked)
        else:
            made = source_of_run(RunFolder(name), env, env_args or {}, wrappers)
        made = dataclasses.replace(made, action_mask=module.observation_layout.mask is not None)
    elif env is None:
        raise InputError("A scripted policy needs an environment to act in. Name one with --env.")
    else:
        policy = source if callable(source) else None if name == EXPERT else find_function(name)
        origin = "a scripted policy"
        made = wrapped(find_env(env, env_args), asked)
    folder = Path(out).expanduser()
    say = Console(quiet=quiet).say
    with fixed_arithmetic(1):
        record_episodes(
            policy,
            origin,
            made,
            folder,
            episodes=episodes,
            seed=seed,
            successes_only=successes_only,
            append=append,
            max_steps=cap,
            say=say,
        )
    return folder


def _episode_options(episodes: Any, seed: Any, max_episode_steps: Any) -> tuple[int, int, int | None]:
    return (
        coerce(Field("episodes", int, 10, Rule("", low=1, high=1_000_000)), episodes),
        coerce(fields_of(RunConfig)["seed"], seed),
        coerce(Field("max_episode_steps", int, None, Rule("", low=1)), max_episode_steps),
    )


def _training_return(folder: RunFolder) -> float | None:
    """The latest return in the run's table of metrics, if that can be read."""
    with contextlib.suppress(InputError, LookupError):
        latest = float(read_table(folder.metrics)["episode_return"][-1])
        return latest if math.isfinite(latest) else None
    return None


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
