"""Joins the other ranks when torchrun started this process."""

import atexit
import contextlib
import datetime
import os
from collections.abc import Iterator

import torch
import torch.distributed

from reverie.core.errors import InputError, ReverieError, RunError, describe
from reverie.distributed.ranks import ALONE, Ranks


def join_ranks(timeout: float) -> Ranks:
    """Connects to the other ranks, if there are any, and returns this process's place among them."""
    if not torch.distributed.is_available():
        return ALONE
    if not torch.distributed.is_initialized():
        if os.environ.get("WORLD_SIZE", "1") == "1" or "RANK" not in os.environ:
            return ALONE
        try:
            gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
            if gpus:
                torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % gpus)
            # NCCL refuses ranks that share a GPU.
            has_gpu_each = gpus >= int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
            backend = "cpu:gloo,cuda:nccl" if has_gpu_each and torch.distributed.is_nccl_available() else "gloo"
            torch.distributed.init_process_group(backend, timeout=datetime.timedelta(seconds=timeout))
        except (RuntimeError, ValueError) as error:
            raise RunError(
                f"Could not reach the other ranks ({describe(error)}). Start them with torchrun, or unset WORLD_SIZE."
            ) from error
        atexit.register(_leave)
    return Ranks(torch.distributed.get_rank(), torch.distributed.get_world_size())


def _leave() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@contextlib.contextmanager
def all_or_none(ranks: Ranks) -> Iterator[None]:
    """Raises on every rank an `InputError` that any one of them meets within the block."""
    try:
        yield
    except InputError as error:
        with contextlib.suppress(ReverieError):
            ranks.gather(str(error))
        raise
    for rank, message in enumerate(ranks.gather("")):
        if message:
            raise InputError(f"Rank {rank}: {message}")
