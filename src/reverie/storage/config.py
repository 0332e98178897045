"""The settings of a run that do not depend on the agent."""

from dataclasses import dataclass
from typing import Any, Literal

from reverie.agents.registry import AgentKind
from reverie.config.fields import Config, Field, fields_of, setting
from reverie.core.errors import InputError
from reverie.data.read import FORMATS

MAX_ENVS = 65_536
DEFAULT_STEP_CAP = 10_000
CHECKPOINT_SECONDS = 60
_RESERVED = ("agent", "env", "preset", "out", "config", "quiet", "debug", "plugin", "help")

# What may change when a run is resumed: none of these alters the state that was saved.
RESUME_FIELDS = (
    "steps",
    "device",
    "threads",
    "workers",
    "compiled",
    "torch_compile",
    "checkpoint_every",
    "eval_every",
    "eval_env",
    "eval_env_args",
    "sample",
    "restore_env",
    "step_timeout",
    "hardware",
    "real_time",
    "control_period",
    "max_faults",
    "stop_at_return",
    "time_limit",
    "rank_timeout",
    "wandb",
)
# What a resume may be given again, as the code that the run names may have moved or have no name.
STAND_IN_FIELDS = ("wrappers", "train_wrappers")
# Those that an offline run has, and those of them that may change when it is resumed.
_OF_EVALUATION = ("eval_every", "eval_env", "eval_env_args", "sample", "stop_at_return")
_OF_MACHINERY = ("device", "threads", "compiled", "torch_compile", "checkpoint_every", "time_limit", "wandb")
OFFLINE_RESUME_FIELDS = ("updates", *_OF_MACHINERY, *_OF_EVALUATION)
HEAD_START_FIELDS = (
    "demos",
    "demo_keys",
    "demo_rewards",
    "clip_demo_actions",
    "init_from",
    "observation_keys",
    "init_critic",
    "init_optimiser",
    "relative_to",
    "max_change",
)
OFFLINE_FIELDS = (
    "seed",
    *HEAD_START_FIELDS,
    "precision",
    *_OF_MACHINERY,
    *_OF_EVALUATION,
    "eval_episodes",
    "eval_max_steps",
    "wrappers",
)


@dataclass(frozen=True, kw_only=True)
class RunConfig(Config):
    """The settings that every run has, whatever its agent."""

    steps: int = setting(100_000, "Environment steps, over all environments: 100000, 1e5 or 100k.", low=0)
    seed: int = setting(0, "Determines the whole run.", low=0, high=2**63 - 1)
    num_envs: int = setting(
        8, "Environments stepped together. An object or a batch has its own number.", low=1, high=MAX_ENVS
    )
    workers: int = setting(0, "Processes that share the environments; 0 keeps them in this one.", low=0, high=256)
    env_args: dict[str, Any] = setting({}, "An argument for the environment's constructor; may be repeated.")
    wrappers: tuple[str, ...] = setting(
        (), "Wraps the environment everywhere, as module:Name or file.py:Name; may be repeated.", flag="wrapper"
    )
    train_wrappers: tuple[str, ...] = setting((), "Likewise, in training only.", flag="train-wrapper")
    action_mask: bool = setting(False, "Keep to the actions that the environment's mask allows.")
    demos: tuple[str, ...] = setting((), f"Demonstrations to start from: {FORMATS}; may be repeated.", flag="demos")
    demo_keys: dict[str, Any] = setting(
        {}, "OURS=THEIRS, as in wrist=observation.images.top. Commas join columns; may be repeated."
    )
    demo_rewards: Literal["stored", "final"] = setting(
        "stored", "final takes each demonstration for a success, which pays 1 at its end and nothing before."
    )
    clip_demo_actions: bool = setting(False, "Clip demonstrated actions that pass their bounds, as some simulators do.")
    init_from: str = setting("", "A run folder or policy file of the same agent, to start from.")
    observation_keys: dict[str, Any] = setting(
        {}, "ITS=OURS: the part of the observation that a part of that policy's is. Commas join parts; may be repeated."
    )
    init_critic: bool | None = setting(None, "Also take that run's critic. By default all but ppo do.")
    init_optimiser: bool = setting(False, "Also take that run's optimiser, from its latest checkpoint.")
    relative_to: str = setting(
        "", "Actions are targets for this part of the observation, or none. By default the demonstrations show which."
    )
    max_change: tuple[float, ...] = setting(
        (),
        "How far a command may lie from that part, or else from the one before. One number, or one for each action.",
        above=0,
    )
    life_loss_ends_episode: bool = setting(False, "In training, treat a lost life (Atari) as a termination.")
    life_loss_keeps_memory: bool = setting(
        False, "The frame stack or context goes on past a lost life, as it does in evaluation. Not for ppo."
    )

    device: Literal["auto", "cpu", "cuda"] = setting("auto", "auto uses a GPU, if there is one, for camera images.")
    threads: int | None = setting(None, "CPU threads. By default 1, or up to 8 for camera images.", low=1, high=1024)
    precision: Literal["auto", "float32", "bfloat16"] = setting(
        "auto", "Of convolutions, and of all STORM's products. auto is bfloat16 where the hardware has it and it pays."
    )
    compiled: bool = setting(True, "Run on the tape, or on a GPU as CUDA graphs; off is eager PyTorch.")
    torch_compile: bool = setting(
        False, "Give CQN's and STORM's losses to torch.compile, wherever the tape does not run them."
    )

    checkpoint_every: int | None = setting(
        None,
        f"Steps, or offline epochs, between checkpoints; 0 is only at the ends. By default, {CHECKPOINT_SECONDS} s.",
        low=0,
    )
    restore_env: Literal["replay", "reset"] = setting(
        "replay", "On resume, replay each open episode, or start a new one."
    )
    log_every: int | None = setting(None, "Steps between rows of metrics. By default the agent picks.", low=1)
    log_info: tuple[str, ...] = setting(
        (), "Log the mean of this key of the steps' info, as info_KEY; may be repeated.", flag="log-info"
    )
    eval_env: str = setting("", "Another environment to evaluate on.")
    eval_env_args: dict[str, Any] = setting({}, "An argument for the evaluation's environment; may be repeated.")
    eval_every: int | None = setting(
        None, "Steps between evaluations; 0 is never. By default a tenth of the run, at least 10k.", low=0
    )
    eval_episodes: int = setting(5, "Episodes in each evaluation.", low=1, high=100_000)
    eval_max_steps: int | None = setting(
        None, f"Cap on an evaluation episode. By default the time limit, or else {DEFAULT_STEP_CAP}.", low=1
    )
    sample: bool = setting(False, "Evaluate with actions sampled from the policy, not with its greedy ones.")

    stop_at_return: float | None = setting(
        None,
        "Finish once an evaluation's mean reaches this; with eval_every 0, a logged training return.",
        low=-1e38,
        high=1e38,
    )
    time_limit: float | None = setting(
        None,
        "Checkpoint and exit after this long, as in 600, 90m or 2h. Each resume gets as long.",
        above=0,
        is_duration=True,
    )
    step_timeout: float | None = setting(
        None, "A step or a reset that takes longer, as in 30 or 2m, is a fault.", above=0, is_duration=True
    )
    hardware: bool = setting(False, "A real machine: one connection, no replayed command, and no move after a stop.")
    real_time: bool = setting(False, "Learn beside the control loop, not inside it.")
    control_period: float | None = setting(
        None, "Seconds between commands, as in 0.05. By default the environment sets the pace.", above=0, high=3600
    )
    max_faults: int = setting(0, "Survive so many faults, each by cutting the episode short.", low=0)
    rank_timeout: float = setting(
        1800.0, "Under torchrun, how long a rank waits for a silent one.", low=1, high=1e6, is_duration=True
    )
    wandb: str = setting("", "Also log to this Weights & Biases project.")

    def to_dict(self) -> dict[str, Any]:
        """See `Config`. `demos` is a list only where there are several."""
        return super().to_dict() | ({} if len(self.demos) > 1 else {"demos": "".join(self.demos)})

    @property
    def controls_one_machine(self) -> bool:
        """Whether its steps are those of a control loop."""
        return bool(self.hardware or self.real_time or self.control_period)

    @property
    def evaluates_elsewhere(self) -> bool:
        """Whether evaluation's environment differs from training's, so that their returns cannot be compared."""
        return bool(self.eval_env or self.eval_env_args or self.train_wrappers)


def agent_fields(kind: AgentKind) -> dict[str, Field]:
    """An agent's own settings. A subclass may not add one that has the name of a run's setting."""
    fields = fields_of(kind.config_class)
    added = fields.keys() - fields_of(kind.base.config_class).keys()
    if taken := sorted(added & {*fields_of(RunConfig), *_RESERVED}):
        raise InputError(
            f"{kind.config_class.__name__} has a field {taken[0]}, but that name is taken by every run. Rename it."
        )
    return fields
