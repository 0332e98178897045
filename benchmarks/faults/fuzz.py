"""Mangles each kind of file that reverie reads. Every case must load, or be refused with a clear error.

Each runs in a process of its own, with a cap on its time and its memory.
"""

import argparse
import collections
import contextlib
import io
import os
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import psutil

import reverie
from reverie.tools.sweeps.file import Sweep

SECONDS, EXTRA_BYTES = 60, 1_000_000_000
WORDS = [
    b"-1",
    b"0",
    b"1e999",
    b"nan",
    b"99999999999999999999",
    b"true",
    b'"x"',
    b"[]",
    b"[[1]]",
    b"{}",
    b"null",
    b"1979-05-27",
]
TINY = {"learning_starts": 20, "buffer_size": 100, "hidden_sizes": [4], "eval_every": 0, "quiet": True}


def mangle(data: bytes, chance: random.Random) -> bytes:
    place, kind = chance.randrange(len(data)), chance.randrange(5)
    if kind == 0:
        return data[:place]
    if kind == 1:
        return data[:place] + data[chance.randrange(len(data)) :]
    if kind < 4 and (values := list(re.finditer(rb"(?<== )[^\n]+|(?<=: )[^,\n{\[]+", data))):
        value = chance.choice(values)
        return data[: value.start()] + chance.choice(WORDS) + data[value.end() :]
    changed = bytearray(data)
    for _ in range(chance.choice([1, 8, 64])):
        changed[chance.randrange(len(data))] = chance.randrange(256)
    return bytes(changed)


def outcome(read: Callable[[], object]) -> str:
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return {0: "loaded", 2: "refused", 1: "UNCLEAR", -signal.SIGXCPU: "TOO SLOW"}.get(status, f"CRASHED ({status})")
    cap = psutil.Process().memory_info().vms + EXTRA_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS + 1))
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            read()
        os._exit(0)
    except reverie.InputError:
        os._exit(2)
    except BaseException as error:
        print(repr(error)[:300], file=sys.stderr, flush=True)
        os._exit(1)


def fuzz(cases: int) -> dict[str, collections.Counter[str]]:
    """Works in the current folder."""
    run = reverie.train("rainbow", "CartPole-v1", out="clean/run", steps=60, log_every=20, **TINY)
    reverie.record(run, episodes=2, out="clean/demos", quiet=True)
    Path("clean/sweep.toml").write_text(
        'agent = "ppo"\nenv = "CartPole-v1"\ngamma = 0.9\n'
        "[grid]\nseed = [1, 2]\n[variants]\na = {}\nb = { n_steps = 8 }\n"
    )
    readers: dict[str, tuple[str, Callable[[], object]]] = {
        "config": (
            "run/config.toml",
            lambda: reverie.train(config="case/run/config.toml", steps=4, out="case/new", quiet=True),
        ),
        "sweep": ("sweep.toml", lambda: Sweep.read(Path("case/sweep.toml")).plans()),
        "checkpoint": ("run/checkpoints/*", lambda: reverie.resume("case/run", steps=64, quiet=True)),
        "run folder": (
            "run/[rme]*.*",
            lambda: (reverie.resume("case/run", steps=64, quiet=True), reverie.report("case/run", quiet=True)),
        ),
        "policy": ("run/policy.safetensors", lambda: reverie.load("case/run")),
        "demonstrations": (
            "demos/data/*",
            lambda: reverie.train("rainbow", "CartPole-v1", demos="case/demos", steps=4, out="case/new", **TINY),
        ),
    }
    tally: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for name, (pattern, read) in readers.items():
        for case in range(cases):
            chance, folder = random.Random(case), Path(shutil.copytree("clean", "case"))
            victim = chance.choice(sorted(folder.glob(pattern)))
            victim.write_bytes(mangle(victim.read_bytes(), chance))
            tally[name][result := outcome(read)] += 1
            if not result.islower():
                print(f"{name}, case {case}, {victim.name}: {result}", file=sys.stderr)
            shutil.rmtree(folder)
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=300, help="for each kind of file")
    cases = parser.parse_args().cases
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        tally = fuzz(cases)
    for name, counts in tally.items():
        print(f"{name}: " + ", ".join(f"{count} {result}" for result, count in counts.most_common()))
    sys.exit(not all(result.islower() for counts in tally.values() for result in counts))


if __name__ == "__main__":
    main()
