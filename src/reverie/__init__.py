"""Deep reinforcement learning that is right, fast, and never loses a run."""

import importlib
from typing import TYPE_CHECKING, Any

from reverie.core.errors import Halt, InputError, ReverieError, RunError

if TYPE_CHECKING:
    from reverie.api import (
        Curriculum,
        Learner,
        Policy,
        Run,
        dream,
        evaluate,
        export,
        load,
        make_env,
        offline,
        online,
        record,
        reproduce,
        resume,
        sweep,
        train,
    )
    from reverie.compiler.decorator import compile
    from reverie.envs.compiled.base import CompiledEnv
    from reverie.tools.reports.report import report
    from reverie.tools.reports.results import results

__version__ = "0.1.0"
__all__ = [
    "CompiledEnv",
    "Curriculum",
    "Halt",
    "InputError",
    "Learner",
    "Policy",
    "ReverieError",
    "Run",
    "RunError",
    "compile",
    "dream",
    "evaluate",
    "export",
    "load",
    "make_env",
    "offline",
    "online",
    "record",
    "report",
    "reproduce",
    "results",
    "resume",
    "sweep",
    "train",
]
_HOMES = {
    "CompiledEnv": "reverie.envs.compiled.base",
    "compile": "reverie.compiler.decorator",
    "report": "reverie.tools.reports.report",
    "results": "reverie.tools.reports.results",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help`, reports and environment workers start without torch.
    if name in __all__:
        return getattr(importlib.import_module(_HOMES.get(name, "reverie.api")), name)
    raise AttributeError(f"module 'reverie' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
