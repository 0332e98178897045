"""Passes a run's logged rows on to the user's callbacks and to Weights & Biases."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from reverie.core.errors import InputError, describe, import_extra
from reverie.envs.source import OFFLINE
from reverie.storage.folder import RunFolder
from reverie.storage.logs import Row
from reverie.storage.plan import Plan
from reverie.training.curriculum import Curriculum

Callback = Callable[..., object]  # takes a row, and perhaps a `Curriculum`
Listener = Callable[[str, Row], None]  # takes a prefix for the names, and the row


@dataclass(frozen=True)
class Callbacks:
    """The user's functions that are given each row of metrics and of evaluations."""

    on_metrics: Callback | None = None
    on_evaluation: Callback | None = None

    def __post_init__(self) -> None:
        for name, callback in vars(self).items():
            if not (callback is None or callable(callback)):
                raise InputError(f"{name} must be a function that takes a dict, got {type(callback).__name__}.")


def asks_to_stop(callback: Callback | None, row: Row, curriculum: Curriculum) -> bool:
    """Calls the callback, if there is one, with a copy of the row. Only an answer of True asks to stop."""
    if callback is None:
        return False
    answer = callback(dict(row), curriculum) if _needs_two(callback) else callback(dict(row))
    return isinstance(answer, bool | np.bool_) and bool(answer)


def _needs_two(callback: Callback) -> bool:
    """A second parameter with a default is the callback's own business, as in `lambda row, seen=seen`."""
    try:
        inspect.signature(callback).bind(None)
    except TypeError:
        return True
    except ValueError:  # a built-in has no signature
        pass
    return False


def import_wandb() -> Any:
    """Imports wandb, or says which extra to install."""
    return import_extra("wandb", "wandb", "--wandb")


@contextlib.contextmanager
def wandb_listener(plan: Plan, folder: RunFolder, warn: Callable[[str], None]) -> Iterator[Listener]:
    """Gives a function that sends rows to Weights & Biases.

    The run's own logs are the record, so trouble with the service is only a warning.
    """
    service = None
    axis = "epoch" if plan.env_name == OFFLINE else "step"

    def log(prefix: str, row: Row) -> None:
        nonlocal service
        if service is not None and axis in row:
            try:
                named = {prefix + name: value for name, value in row.items() if value is not None and name != axis}
                service.log(named | {axis: row[axis]})
            except Exception as error:
                service = None
                warn(f"Weights & Biases failed ({describe(error)}). The run goes on without it.")

    wandb = import_wandb()
    opened = None
    try:
        # Beside a run that the caller has open, this one must neither be handed that run nor finish it.
        beside = {"reinit": "create_new"} if wandb.run else {}
        settings = wandb.Settings(console="off", silent=True, **beside)
        naming = {"project": plan.run.wandb, "id": folder.identity(), "name": folder.path.resolve().name}
        opened = wandb.init(**naming, config=plan.to_dict(), dir=folder.path, resume="allow", settings=settings)
        service = opened
        # Its own step counter cannot go back, as a resumed run does.
        opened.define_metric("*", step_metric=axis)
    except Exception as error:
        warn(f"Weights & Biases did not start ({describe(error)}). The run goes on without it.")
    try:
        yield log
    finally:
        if opened is not None:
            with contextlib.suppress(Exception):
                opened.finish()
