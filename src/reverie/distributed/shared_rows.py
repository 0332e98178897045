"""Memory that the ranks of one machine share. Gradients cross it several times sooner than a loopback socket."""

import contextlib
import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_FOLDER = "/dev/shm"
_LEAST_ELEMENTS = 4096  # a smaller message costs no more than the signal that the rows are written
_MOST_RANKS = 8  # each reads every row, where a ring would pass each part on only twice


class SharedRows:
    """Has a row for each rank, for each size of message. Every rank must make the same calls."""

    def __init__(self, rank: int, size: int, gather: Callable[[Any], list[Any]]) -> None:
        self.rank = rank
        self.size = size
        self.gather = gather
        self.turns: dict[int, list[Tensor]] = {}

    def next_for(self, tensors: list[Tensor]) -> Tensor | None:
        """[ranks, elements] to join these tensors in, or None where the network has to do.

        Two blocks take turns, so a rank may write its next row while another still reads the last.
        """
        elements = sum(tensor.numel() for tensor in tensors)
        are_plain = all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in tensors)
        if not are_plain or elements < _LEAST_ELEMENTS or self.size > _MOST_RANKS:
            return None
        if elements not in self.turns:
            self.turns[elements] = self._allocate(elements)
        blocks = self.turns[elements]
        blocks.reverse()
        return blocks[0] if blocks else None

    def _allocate(self, elements: int) -> list[Tensor]:
        """Nothing, unless torchrun put all ranks on one machine, and that has the room."""
        count = 2 * self.size * elements
        with contextlib.ExitStack() as stack:
            name = ""
            if self.rank == 0 and os.environ.get("LOCAL_WORLD_SIZE") == str(self.size):
                with contextlib.suppress(OSError, AttributeError):
                    file = stack.enter_context(tempfile.NamedTemporaryFile(dir=_FOLDER, prefix="reverie-"))
                    os.posix_fallocate(file.fileno(), 0, 4 * count)  # or a full folder would crash the first write
                    name = file.name
            name = self.gather(name)[0]
            is_there = bool(name) and os.access(name, os.W_OK)
            memory = torch.from_file(name, shared=True, size=count, dtype=torch.float32) if is_there else None
            if not all(self.gather(is_there)) or memory is None:
                return []
        return list(memory.view(2, self.size, elements))
