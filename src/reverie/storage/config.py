"""The settings of a run that do not depend on the agent."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

from reverie.agents.registry import AgentKind
from reverie.config.conditions import ACTS, FACTS, each_of, facts_of, first_unmet, names_in
from reverie.config.fields import Config, Field, fields_of, setting
from reverie.core.errors import InputError, suggest
from reverie.data.read import FORMATS

MAX_ENVS = 65_536
DEFAULT_STEP_CAP = 10_000
CHECKPOINT_SECONDS = 60
_RESERVED = ("agent", "env", "preset", "out", "config", "quiet", "debug", "plugin", "help", "format_version", *FACTS)
_IS_A_RUN = "not is_online"

_of_env = functools.partial(setting, needs="has_env")
_of_demos = functools.partial(setting, needs="demos")
_resumable = functools.partial(setting, on_resume=True)
_resumable_of_env = functools.partial(setting, needs="has_env", on_resume=True)
_resumable_of_run = functools.partial(setting, needs=_IS_A_RUN, on_resume=True)


@dataclass(frozen=True, kw_only=True)
class RunConfig(Config):
    """The settings that every run has, whatever its agent."""

    steps: int = _resumable(
        100_000, "Environment steps, over all environments: 100000, 1e5 or 100k.", low=0, needs=ACTS
    )
    seed: int = setting(0, "Determines the whole run.", low=0, high=2**63 - 1)
    num_envs: int = _of_env(
        8, "Environments stepped together. An object or a batch has its own number.", low=1, high=MAX_ENVS
    )
    workers: int = _resumable_of_env(
        0, "Processes that share the environments; 0 keeps them in this one.", low=0, high=256
    )
    env_args: dict[str, Any] = _of_env({}, "An argument for the environment's constructor; may be repeated.")
    wrappers: tuple[str, ...] = setting(
        (),
        "Wraps the environment everywhere, as module:Name or file.py:Name; may be repeated.",
        flag="wrapper",
        needs=_IS_A_RUN,
    )
    train_wrappers: tuple[str, ...] = _of_env((), "Likewise, in training only.", flag="train-wrapper")
    action_mask: bool = setting(False, "Keep to the actions that the environment's mask allows.")
    demos: tuple[str, ...] = setting((), f"Demonstrations to start from: {FORMATS}; may be repeated.", flag="demos")
    demo_keys: dict[str, Any] = _of_demos(
        {}, "OURS=THEIRS, as in wrist=observation.images.top. Commas join columns; may be repeated."
    )
    demo_rewards: Literal["stored", "final"] = _of_demos(
        "stored", "final takes each demonstration for a success, which pays 1 at its end and nothing before."
    )
    clip_demo_actions: bool = _of_demos(
        False, "Clip demonstrated actions that pass their bounds, as some simulators do."
    )
    init_from: str = setting("", "A run folder or policy file of the same agent, to start from.")
    observation_keys: dict[str, Any] = setting(
        {},
        "ITS=OURS: the part of the observation that a part of that policy's is. Commas join parts; may be repeated.",
        needs=("init_from or is_offline", "init_from or eval_env"),
    )
    init_critic: bool | None = setting(
        None, "Also take that run's critic. By default all but ppo do.", needs="init_from"
    )
    init_optimiser: bool = setting(
        False, "Also take that run's optimiser, from its latest checkpoint.", needs="init_from"
    )
    relative_to: str = setting(
        "", "Actions are targets for this part of the observation, or none. By default the demonstrations show which."
    )
    max_change: tuple[float, ...] = setting(
        (),
        "How far a command may lie from that part, or else from the one before. One number, or one for each action.",
        above=0,
    )
    life_loss_ends_episode: bool = _of_env(False, "In training, treat a lost life (Atari) as a termination.")
    life_loss_keeps_memory: bool = setting(
        False,
        "The frame stack or context goes on past a lost life, as it does in evaluation. Not for ppo.",
        needs="life_loss_ends_episode",
    )

    device: Literal["auto", "cpu", "cuda"] = _resumable("auto", "auto uses a GPU, if there is one, for camera images.")
    threads: int | None = _resumable(None, "CPU threads. By default 1, or up to 8 for camera images.", low=1, high=1024)
    precision: Literal["auto", "float32", "bfloat16"] = setting(
        "auto",
        "Of convolutions, and of all STORM's products. auto is bfloat16 where the hardware has it and it pays.",
        needs="precision=float32 or has_images or uses_bfloat16",
    )
    compiled: bool = _resumable(
        True,
        "Run on the tape, or on a GPU as CUDA graphs, and compile a CompiledEnv; off is plain PyTorch and Python.",
    )
    torch_compile: bool = _resumable(
        False,
        "Give CQN's and STORM's losses to torch.compile, wherever the tape does not run them.",
        needs=("uses_torch_compile", "compiled"),
    )

    checkpoint_every: int | None = _resumable_of_run(
        None,
        f"Steps, or offline epochs, between checkpoints; 0 is only at the ends. By default, {CHECKPOINT_SECONDS} s.",
        low=0,
    )
    restore_env: Literal["replay", "reset"] = _resumable_of_env(
        "replay", "On resume, replay each open episode, or start a new one."
    )
    log_every: int | None = _of_env(None, "Steps between rows of metrics. By default the agent picks.", low=1)
    log_info: tuple[str, ...] = _of_env(
        (), "Log the mean of this key of the steps' info, as info_KEY; may be repeated.", flag="log-info"
    )
    eval_env: str = _resumable_of_run(
        "",
        "Another environment to evaluate on.",
        implies={"eval_every": lambda beneath: beneath["eval_every"] or None},  # a run that had none to evaluate on
    )
    eval_env_args: dict[str, Any] = _resumable(
        {},
        "An argument for the evaluation's environment; may be repeated.",
        needs=(_IS_A_RUN, f"eval_env or {ACTS}", "eval_env or not hardware"),
    )
    eval_every: int | None = _resumable(
        None,
        "Steps, or offline epochs, between evaluations; 0 is never. By default a tenth of the run, at least 10k steps.",
        low=0,
        zero_is_off=True,
        needs=(_IS_A_RUN, f"eval_env or {ACTS}"),
        when={"is_offline": None},  # a preset's counts steps
    )
    eval_episodes: int = _resumable(5, "Episodes in each evaluation.", low=1, high=100_000, needs="not eval_every=0")
    eval_max_steps: int | None = _resumable_of_run(
        None, f"Cap on an evaluation episode. By default the time limit, or else {DEFAULT_STEP_CAP}.", low=1
    )
    sample: bool = _resumable_of_run(False, "Evaluate with actions sampled from the policy, not with its greedy ones.")

    stop_at_return: float | None = _resumable(
        None,
        "Finish once an evaluation's mean reaches this; with eval_every 0, a logged training return.",
        low=-1e38,
        high=1e38,
        needs=(_IS_A_RUN, f"eval_env or {ACTS}", "has_env or not eval_every=0"),
    )
    time_limit: float | None = _resumable_of_run(
        None,
        "Checkpoint and exit after this long, as in 600, 90m or 2h. Each resume gets as long.",
        above=0,
        is_duration=True,
    )
    step_timeout: float | None = _resumable_of_env(
        None, "A step or a reset that takes longer, as in 30 or 2m, is a fault.", above=0, is_duration=True
    )
    hardware: bool = _resumable(
        False, "A real machine: command limits, one connection, no replayed command, no move after a stop.", needs=ACTS
    )
    real_time: bool = _resumable(False, "Learn beside the control loop, not inside it.", needs=ACTS)
    control_period: float | None = _resumable_of_env(
        None, "Seconds between commands, as in 0.05. By default the policy's, if it has one.", above=0, high=3600
    )
    max_faults: int = _resumable_of_env(0, "Survive so many faults, each by cutting the episode short.", low=0)
    rank_timeout: float = _resumable_of_env(
        1800.0, "Under torchrun, how long a rank waits for a silent one.", low=1, high=1e6, is_duration=True
    )
    wandb: str = _resumable_of_run("", "Also log to this Weights & Biases project.")

    def to_dict(self) -> dict[str, Any]:
        """`demos` is a list only where there are several."""
        return super().to_dict() | ({} if len(self.demos) > 1 else {"demos": "".join(self.demos)})

    @property
    def controls_one_machine(self) -> bool:
        """Whether its steps are those of a control loop."""
        return bool(self.hardware or self.real_time or self.control_period)

    @property
    def evaluates_elsewhere(self) -> bool:
        """Whether evaluation's environment differs from training's, so that their returns cannot be compared."""
        return bool(self.eval_env or self.eval_env_args or self.train_wrappers)


RUN_FIELDS = fields_of(RunConfig)
RESUME_FIELDS = tuple(name for name, field in RUN_FIELDS.items() if field.rule.on_resume)
OFFLINE_RESUME_FIELDS = (
    "updates",
    *(name for name in RESUME_FIELDS if not first_unmet(RUN_FIELDS[name], RUN_FIELDS, facts_of("offline"))),
)
# What a resume may be given again, as the code that the run names may have moved or have no name.
STAND_IN_FIELDS = ("wrappers", "train_wrappers")


def all_fields(kind: AgentKind) -> dict[str, Field]:
    """A run's settings, then its agent's. Refuses a config class whose names clash, or lead nowhere."""
    own = fields_of(kind.config_class)
    fields = RUN_FIELDS | own
    for name, field in own.items():
        where = f"{kind.config_class.__name__} has a field {name}"
        if name in RUN_FIELDS or name in _RESERVED:
            raise InputError(f"{where}, but that name is taken by every run. Rename it.")
        rule = field.rule
        keys = [rule.needs, *(rule.when or ()), *(rule.default_when or ())]
        asked = {other for key in keys for condition in each_of(key) for other in names_in(condition)} - FACTS.keys()
        for other in sorted({*asked, rule.replaced_by, rule.excludes, *(rule.implies or ())} - {"", *fields}):
            raise InputError(f"{where} that depends on '{other}', which is no setting.{suggest(other, fields)}")
    return fields
