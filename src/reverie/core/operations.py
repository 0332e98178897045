"""Operations: steps of an update that a back end treats as a whole, rather than as the PyTorch calls inside them."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operation:
    """`definition` says what it computes. The tape may have a kernel for it, which is checked against that."""

    name: str
    definition: Callable[..., Any]
    writes: tuple[int, ...]  # the positions of the arguments that it changes in place
    is_collective: bool  # it talks to other ranks, so a rehearsal leaves it out


class _Listener(threading.local):
    hear: Callable[[Operation, tuple[Any, ...]], Any] | None = None


LISTENER = _Listener()  # a rehearsal on this thread sets `hear`


def operation(*, writes: tuple[int, ...] = (), is_collective: bool = False) -> Callable[[Function], Function]:
    """Marks a function of positional tensors, lists of tensors and constants. Autograd must not look inside it."""

    def mark(definition: Function) -> Function:
        whole = Operation(definition.__name__, definition, writes, is_collective)

        @functools.wraps(definition)
        def call(*arguments: Any) -> Any:
            return definition(*arguments) if LISTENER.hear is None else LISTENER.hear(whole, arguments)

        return cast(Function, call)

    return mark
