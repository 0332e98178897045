"""A copy of a replay memory's frames on a GPU, so that each frame crosses the bus once and not once a batch."""

import numpy as np
import torch
from torch import Tensor

from reverie.core.observations import Observations

SHARE_OF_FREE_MEMORY = 0.4
_ROWS_AT_ONCE = 1024


def fits(device: torch.device, nbytes: int) -> bool:
    """Whether the GPU has room for a copy of that size."""
    return device.type == "cuda" and nbytes < SHARE_OF_FREE_MEMORY * torch.cuda.mem_get_info(device)[0]


class DeviceFrames:
    """The host's frames stay the record, which checkpoints are written from. Changed rows follow before a read."""

    def __init__(self, frames: Observations, device: torch.device) -> None:
        self.frames, self.device = frames, device
        self.copies = {key: torch.zeros_like(torch.from_numpy(array), device=device) for key, array in frames.items()}
        self.changed: set[int] = set()

    def take(self, rows: np.ndarray) -> dict[str, Tensor]:
        """Those rows' frames, on the device."""
        changed = np.fromiter(self.changed, np.int64)
        self.changed.clear()
        for start in range(0, len(changed), _ROWS_AT_ONCE):
            some = changed[start : start + _ROWS_AT_ONCE]
            for key, copy in self.copies.items():
                copy[torch.from_numpy(some).to(self.device)] = torch.from_numpy(self.frames[key][some]).to(self.device)
        places = torch.from_numpy(rows).to(self.device)
        return {key: copy[places] for key, copy in self.copies.items()}
