"""The processes that train one agent together. Every rank must make the same calls, in the same order."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed
from torch import Tensor

from reverie.core.errors import RunError

Value = TypeVar("Value")


@dataclass(frozen=True)
class Ranks:
    """With a size of 1, every call is free."""

    rank: int = 0
    size: int = 1

    def average(self, tensor: Tensor) -> None:
        """In place. Every rank ends with the same bits."""
        if self.size > 1:
            with self._talking():
                torch.distributed.all_reduce(tensor)
            tensor /= self.size

    def gather(self, value: Value) -> list[Value]:
        """Each rank's value, in the ranks' order."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            with self._talking():
                torch.distributed.all_gather_object(values, value)
        return values

    def stack(self, tensor: Tensor) -> list[Tensor]:
        """`gather` for tensors of one shape, which is much quicker."""
        tensors = [tensor]
        if self.size > 1:
            tensors = [torch.empty_like(tensor) for _ in range(self.size)]
            with self._talking():
                torch.distributed.all_gather(tensors, tensor)
        return tensors

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RunError(
                f"Rank {self.rank} lost touch with another rank, which has died or has been silent for longer "
                "than rank_timeout. If it left a message, that is the cause."
            ) from error


ALONE = Ranks()
