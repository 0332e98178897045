"""One library's side of a row of single updates. It answers each line from `speed.py` with one of JSON."""

import contextlib
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.shared import ROOT
from benchmarks.speed.speed_rows import ROWS, UpdateRow
from benchmarks.speed.speed_runners import peak_memory
from benchmarks.speed.speed_update_peers import PEERS

GPU_WARM_UP = 5  # calls in which a graph is recorded and first checked


def our_update(library: str, row: UpdateRow, stack: contextlib.ExitStack) -> tuple[Callable[[], None], float]:
    """It includes drawing the batch from replay, while the peers are handed a ready one."""
    from benchmarks.speed.updates import ready_update
    from reverie.distributed.process import fixed_arithmetic

    settings, agent = {"preset": row.preset, "compiled": library == "reverie"}, row.agent
    if library != "reverie" or row.device == "cpu":
        settings["precision"] = "float32"
    if library == "plain":
        agent = f"{ROOT}/tests/agents/cqn_by_levels.py:ByLevels"
    _, update, gathering = ready_update(agent, row.env, settings, row.device)
    stack.enter_context(fixed_arithmetic(1))
    return update, gathering


def seconds(update: Callable[[], object], repeats: int, device: str) -> float:
    started = time.perf_counter()
    for _ in range(repeats):
        update()
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / repeats


def limit(update: Callable[[], object], device: str) -> float:
    from torch.utils.flop_counter import FlopCounterMode

    from benchmarks.speed.speed_limit import peak_flops

    with FlopCounterMode(display=False) as counter:
        update()
    return peak_flops(device) / counter.get_total_flops()


def profile(update: Callable[[], object], row: UpdateRow) -> str:
    with torch.profiler.profile() as profiler:
        elapsed = 1e6 * row.repeats * seconds(update, row.repeats, row.device)
    events = [event for event in profiler.key_averages() if event.device_type.name.lower() == row.device]
    times = {e.key: e.self_device_time_total if row.device == "cuda" else e.self_cpu_time_total for e in events}
    calls = sum(event.count for event in events) // row.repeats
    if row.device == "cpu" and sum(times.values()) < elapsed / 10:
        return "it runs on the tape, which PyTorch's profiler does not see"
    largest = sorted(times, key=times.__getitem__, reverse=True)[:12]
    shares = ", ".join(f"{name[:80]} {times[name] / elapsed:.0%}" for name in largest)
    return f"{calls:,} operations take {sum(times.values()) / elapsed:.0%} of the time: {shares}"


def say(**facts: Any) -> None:
    print(json.dumps(facts), flush=True)


def serve(library: str, row: UpdateRow, checkout: Path, stack: contextlib.ExitStack) -> None:
    torch.set_num_threads(1)
    update, gathering = (PEERS[library](row, checkout), 0) if library in PEERS else our_update(library, row, stack)
    if library == "limit":
        return say(speed=limit(update, row.device))
    seconds(update, 1, row.device)
    first_step_at = time.time() - gathering
    if row.device == "cuda":
        seconds(update, GPU_WARM_UP, row.device)
    say(first_step_at=first_step_at)
    for request in sys.stdin:
        if request.strip() == "profile":
            say(profile=profile(update, row))
        else:
            say(speed=1 / seconds(update, row.repeats, row.device), **peak_memory(row.device))


if __name__ == "__main__":
    with contextlib.ExitStack() as settings:
        serve(sys.argv[1], ROWS[sys.argv[2]], Path(sys.argv[3]), settings)
