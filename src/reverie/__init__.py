"""Deep reinforcement learning that is right, fast, and never loses a run."""

import importlib
from typing import TYPE_CHECKING, Any

from reverie.core.errors import InputError, ReverieError, RunError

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
        resume,
        sweep,
        train,
    )
    from reverie.tools.reports.report import report

__version__ = "0.1.0"
__all__ = [
    "Curriculum",
    "InputError",
    "Learner",
    "Policy",
    "ReverieError",
    "Run",
    "RunError",
    "dream",
    "evaluate",
    "export",
    "load",
    "make_env",
    "offline",
    "online",
    "record",
    "report",
    "resume",
    "sweep",
    "train",
]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help`, reports and environment workers start without torch.
    if name in __all__:
        return getattr(
            importlib.import_module("reverie.tools.reports.report" if name == "report" else "reverie.api"), name
        )
    raise AttributeError(f"module 'reverie' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
