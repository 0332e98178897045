"""The processes that train one agent together. Every rank must make the same calls, in the same order."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed
from torch import Tensor

from reverie.core.errors import RunError
from reverie.core.operations import operation
from reverie.distributed.shared_rows import SharedRows

Value = TypeVar("Value")


@dataclass(frozen=True)
class Ranks:
    """With a size of 1, every call is free."""

    rank: int = 0
    size: int = 1

    def average(self, *tensors: Tensor) -> None:
        """In place. Every rank ends with the same bits."""
        if self.size > 1 and tensors:
            _average(tensors, self)

    def gather(self, value: Value) -> list[Value]:
        """Each rank's value, in the ranks' order."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            with _talking(self):
                torch.distributed.all_gather_object(values, value)
        return values

    def stack(self, tensor: Tensor) -> list[Tensor]:
        """`gather` for tensors of one shape, which is much quicker."""
        if self.size == 1:
            return [tensor]
        tensors = [torch.zeros_like(tensor) for _ in range(self.size)]
        _gather_into(tensors, tensor, self)
        return tensors


ALONE = Ranks()


@contextlib.contextmanager
def _talking(ranks: Ranks) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RunError(
            f"Rank {ranks.rank} lost touch with another rank, which has died or has been silent for longer "
            "than rank_timeout. If it left a message, that is the cause."
        ) from error


@functools.cache
def _shared_rows(ranks: Ranks) -> SharedRows:
    return SharedRows(ranks.rank, ranks.size, ranks.gather)


@operation(writes=(0,), is_collective=True)
def _average(tensors: Sequence[Tensor], ranks: Ranks) -> None:
    flat = [tensor.detach().reshape(-1) for tensor in tensors]
    rows = _shared_rows(ranks).next_for(flat)
    joined = torch.cat(flat, out=None if rows is None else rows[ranks.rank])  # one message is much quicker than many
    with _talking(ranks):
        # With shared rows, the message only says that they are written, and notices a rank that has died.
        torch.distributed.all_reduce(joined if rows is None else torch.zeros(1))
    total = joined if rows is None else functools.reduce(torch.add, rows)
    for tensor, part in zip(tensors, total.split(list(map(len, flat))), strict=True):
        torch.div(part.view(tensor.shape), ranks.size, out=tensor)


@operation(writes=(0,), is_collective=True)
def _gather_into(tensors: Sequence[Tensor], own: Tensor, ranks: Ranks) -> None:
    with _talking(ranks):
        torch.distributed.all_gather(list(tensors), own)
