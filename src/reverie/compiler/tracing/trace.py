"""A trace: the operations that one call of a function made, on views of numbered buffers."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from reverie.core.operations import Operation

_CPU = torch.device("cpu")


class Untraceable(BaseException):
    """The function does something that no replay could repeat. `cause` completes "It ...", and `remedy` "To stay
    fast, ...". It is no `Exception`, so that a `try` in the function does not swallow it.
    """

    def __init__(self, cause: str = "", remedy: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy


class PerhapsOnce(Untraceable):
    """It may only have been setting something up, so the next call gets another try."""


class CannotWait(Untraceable):
    """A scheduler's step was put off until after the replay, but the order would have mattered."""


class TooLarge(Untraceable):
    """Its time goes into arithmetic, where PyTorch is as quick."""


class OnAnotherDevice(Untraceable):
    """It was rehearsed for the CPU, and `cause` is the device that it uses."""


@dataclass(eq=False, slots=True)
class Buffer:
    """A block of memory. Weights and inputs bring their own storage; the others get a place in the arena."""

    nbytes: int
    storage: torch.UntypedStorage | None = None
    start: int = 0  # within the storage
    device: torch.device = _CPU


class View(NamedTuple):
    """A tensor without its values. The offset and strides count elements."""

    buffer: Buffer
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def new(cls, shape: Sequence[int], dtype: torch.dtype) -> "View":
        """A dense view of a buffer of its own."""
        return cls(Buffer(math.prod(shape) * dtype.itemsize), 0, tuple(shape), dense_strides(shape), dtype)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        """Whether its elements follow each other in memory, last axis first."""
        wanted = dense_strides(self.shape)
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, wanted, strict=True))

    def strided(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> "View":
        """Another view of the same buffer, `shift` elements on."""
        return View(self.buffer, self.offset + shift, tuple(shape), tuple(strides), self.dtype)

    def expand(self, shape: Sequence[int]) -> "View":
        """Broadcast to `shape`."""
        if self.shape == shape:
            return self
        own = [stride * (size != 1) for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.strided(shape, [0] * (len(shape) - len(own)) + own)

    def permute(self, *axes: int) -> "View":
        """With these axes, in this order. Along one that is left out, it takes the first element."""
        return self.strided([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def in_memory_order(self) -> "View":
        """With its axes ordered by their strides."""
        return self.permute(*sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis]))

    def axis_last(self, axis: int) -> "View":
        """With that axis moved to the end. A single number counts as a row of one."""
        if not self.shape:
            return self.unsqueeze(0)
        axis %= len(self.shape)
        return self.permute(*(other for other in range(len(self.shape)) if other != axis), axis)

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> "View":
        """`length` elements along an axis."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis] = length
        strides[axis] *= step
        return self.strided(shape, strides, start * self.strides[axis])

    def unsqueeze(self, axis: int, size: int = 1) -> "View":
        """With a new axis, along which it repeats."""
        axis %= len(self.shape) + 1
        shape, strides = self.shape, self.strides
        return self.strided((*shape[:axis], size, *shape[axis:]), (*strides[:axis], 0, *strides[axis:]))

    def reshape(self, *shape: int) -> "View":
        """Of a dense view."""
        assert self.is_dense
        return self.strided(shape, dense_strides(shape))

    def tensor(self, storage: torch.UntypedStorage | None = None) -> Tensor:
        """The memory that it stands for, in its buffer's storage or in this one."""
        storage = self.buffer.storage if storage is None else storage
        assert storage is not None
        offset = self.buffer.start // self.dtype.itemsize + self.offset
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, offset, self.shape, self.strides)


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Those of a contiguous tensor."""
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size
    return tuple(reversed(strides))


@dataclass(slots=True)
class Node:
    """One operation. Its arguments and results are nested tuples, with a `View` for each tensor."""

    operation: Any  # one of ATen's overloads, or an `Operation`
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]
    results: Any
    writes: tuple[View, ...]  # its new results, and the arguments that it changes
    must_run: bool = False  # even if nothing reads what it writes
    expected: list[np.ndarray] = field(default_factory=list)  # what PyTorch left in each of `writes`

    @property
    def name(self) -> str:
        """As in `add.Tensor`."""
        return self.operation.name if isinstance(self.operation, Operation) else self.operation.__name__

    @property
    def function(self) -> Callable[..., Any]:
        """What computes it in PyTorch."""
        return self.operation.definition if isinstance(self.operation, Operation) else self.operation

    def new_results(self, results: Any) -> list[tuple[View, Tensor]]:
        """Of what `function` gave, the tensors that are not among its arguments, each with its view."""
        given = {view.buffer for view in views_in((self.arguments, self.keywords))}
        return [(view, result) for view, result in _paired(self.results, results) if view.buffer not in given]


def _paired(views: Any, results: Any) -> Iterator[tuple[View, Any]]:
    if type(views) is View:
        yield views, results
    elif type(views) is tuple:
        for pair in zip(views, results, strict=True):
            yield from _paired(*pair)


@dataclass
class Trace:
    """`outputs` are the tensors that the function gave or kept."""

    nodes: list[Node]
    outputs: list[View]
    generators: list[torch.Generator]  # that it draws from
    constants: dict[Buffer, bytes]  # the tensors that it made from Python numbers


def mapped(change: Callable[[View], Any], nested: Any) -> Any:
    """Nested tuples, with `change` applied to each view."""
    if type(nested) is View:
        return change(nested)
    return tuple([mapped(change, item) for item in nested]) if type(nested) is tuple else nested


def views_in(nested: Any) -> Iterator[View]:
    """Each view in nested tuples."""
    if type(nested) is View:
        yield nested
    elif type(nested) is tuple:
        for item in nested:
            yield from views_in(item)


def work_of(trace: Trace) -> list[tuple[str, str]]:
    """Each operation's name, with all else about it as text. It is equal wherever a trace does the same work."""
    numbers: dict[Buffer, int] = {}

    def described(nested: Any) -> Any:
        if type(nested) is View:
            number = numbers.setdefault(nested.buffer, len(numbers))
            return number, nested[1:], trace.constants.get(nested.buffer)
        if type(nested) is tuple:
            return [described(item) for item in nested]
        return type(nested) if isinstance(nested, torch.Generator) else nested

    steps = [(node.name, repr(described((node.arguments, node.keywords, node.results)))) for node in trace.nodes]
    return [*steps, ("the results", repr(described(tuple(trace.outputs))))]
