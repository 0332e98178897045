"""Kills, hangs and hangs up on runs, fills their disk and damages their checkpoints. Each must end unbroken.

    python3 run.py benchmark fault_drill [--agents NAME...] [--kills N] [--small-disk DIR] [--compiled-env]

DIR is on a file system of a few megabytes that holds nothing else, such as a tmpfs: the drill fills it to the
last byte. Without it, a limit on the size of files stands in for the full disk.
"""

import argparse
import contextlib
import io
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))

import psutil
from helpers import SMALL, assert_same_run, drop_checkpoints_after, have_ended, rows_in, suited, toy, train, wait_until

import reverie
from reverie.envs import watchdog
from reverie.storage.checkpoints import CheckpointStore

STEPS = {"ppo": 12_000, "rainbow": 6000, "cqn": 2000, "sac": 2000, "storm": 2000, "flow": 2000}
LARGEST_SMALL_DISK = 200_000_000
DAMAGES = 10
HANG_STEPS = 400
ROOT = Path(__file__).resolve().parents[2]
COMPILED = {"CartPole-v1": "compiled_cartpole.py:CartPole", "Pendulum-v1": "compiled_pendulum.py:Pendulum"}


def forked(work: Callable[[], object]) -> int:
    """A fork starts in a moment, so the kills land in the run and not in Python's imports."""
    if pid := os.fork():
        return pid
    try:
        work()
        os._exit(0)
    except reverie.RunError as error:
        os._exit(1 if "Could not write" in str(error) or "step timeout" in str(error) else 3)
    except SystemExit as error:
        os._exit(int(error.code or 0))
    except BaseException as error:
        print(repr(error), file=sys.stderr)
        os._exit(3)


def go_on(whole: Path, out: Path, **hooks: object) -> None:
    if (out / "config.toml").exists():
        reverie.resume(out, quiet=True, **hooks)
    else:
        reverie.train(config=whole / "config.toml", out=out, quiet=True, **hooks)


def kill_at_random(whole: Path, kills: int, chance: random.Random) -> None:
    out = whole.with_name("killed")
    while kills:
        pid = forked(lambda: go_on(whole, out))
        time.sleep(chance.uniform(0, 3))  # tracing takes the first second or so
        os.kill(pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, -signal.SIGKILL)
        kills -= bool(status)
        if not (status and kills):
            go_on(whole, out)
            assert_same_run(whole, out)
            shutil.rmtree(out)


def fill_the_disk(whole: Path, disk: Path | None, at_step: int) -> None:
    with tempfile.TemporaryDirectory(dir=disk) as folder:
        out, filler = Path(folder, "run"), Path(folder, "filler")

        def fill(row: dict[str, float]) -> None:
            if row["step"] >= at_step and disk:
                with contextlib.suppress(OSError), filler.open("ab", buffering=0) as file:
                    while file.write(bytes(4096)):
                        pass
            elif row["step"] >= at_step:
                resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

        assert os.waitstatus_to_exitcode(os.waitpid(forked(lambda: go_on(whole, out, on_metrics=fill)), 0)[1]) == 1
        filler.unlink(missing_ok=True)
        go_on(whole, out)
        assert_same_run(whole, out)


def damage_a_checkpoint(whole: Path, chance: random.Random) -> None:
    out = Path(shutil.copytree(whole, whole.with_name("damaged")))
    *_, newest, _ = CheckpointStore(out / "checkpoints").manifests()
    drop_checkpoints_after(out, int(newest.stem[5:]))
    victim = chance.choice(
        [newest, *(path for path in sorted(newest.parent.glob("*.safetensors")) if path.stem in newest.read_text())]
    )
    data = bytearray(victim.read_bytes())
    place = chance.randrange(len(data))
    data[place] ^= 1 << chance.randrange(8)
    victim.write_bytes(chance.choice([data, data[:place]]))
    with contextlib.redirect_stderr(io.StringIO()):  # the warning that it falls back
        go_on(whole, out)
    assert_same_run(whole, out)
    shutil.rmtree(out)


def status_of(pid: int) -> int:
    wait_until(lambda: have_ended([pid]))
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def hang_up(whole: Path, chance: random.Random) -> None:
    out = whole.with_name("hung-up")
    rows = chance.randrange(1, 10)
    pid = forked(lambda: go_on(whole, out))
    wait_until(lambda: rows_in(out) >= rows)
    os.kill(pid, signal.SIGHUP)
    assert status_of(pid) == 128 + signal.SIGHUP
    assert CheckpointStore(out / "checkpoints").newest() > 0
    go_on(whole, out)
    assert_same_run(whole, out)


def hang(agent: str, call: str, how: str, workers: int, ending: signal.Signals | None, chance: random.Random) -> None:
    """Ends a hung run by a signal, or with no `ending` by the step timeout. No process of it may be left."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        after = chance.randrange(50, 150) if call == "step" else chance.randrange(3, 8)
        env_args = {"call": call, "how": how, "after": after}
        whole = train(toy("Hangs"), "whole", agent, steps=HANG_STEPS, checkpoint_every=0, env_args=env_args).path
        out = Path("hung")

        def work() -> None:
            sys.stderr = io.StringIO()  # the warning that shows where it hangs
            go_on(whole, out, workers=workers, step_timeout=None if ending else 1)

        Path("hang").touch()
        pid = forked(work)
        wait_until(Path("hanging").exists)
        family = [child.pid for child in psutil.Process(pid).children(recursive=True)]
        if ending:
            os.kill(pid, ending)
        assert status_of(pid) == {None: 1, signal.SIGKILL: -signal.SIGKILL}.get(ending, 128 + (ending or 0))
        wait_until(lambda: have_ended(family))
        if ending != signal.SIGKILL:
            assert CheckpointStore(out / "checkpoints").newest() == 2 * after * (1 if call == "step" else 20)
        Path("hang").unlink()
        go_on(whole, out, workers=0, step_timeout=None)
        assert_same_run(whole, out)


def hang_compiled(agent: str, call: str, ending: signal.Signals | None, chance: random.Random) -> None:
    """The same for an endless loop in a compiled environment. Its warning shows when it has begun."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        after = chance.randrange(50, 150) if call == "step" else 10 * chance.randrange(5, 15)
        env_args = {"call": call, "after": after, "is_continuous": bool(suited(agent)[1])}
        env = f"{ROOT / 'tests' / 'compiled_envs.py'}:Hangs"
        whole = train(env, "whole", agent, steps=HANG_STEPS, checkpoint_every=0, compiled=True, env_args=env_args).path
        out, warnings = Path("hung"), Path("warnings")

        def work() -> None:
            sys.stderr, watchdog.WARNING_SECONDS = warnings.open("w", buffering=1), 0.5
            go_on(whole, out, step_timeout=None if ending else 1)

        Path("hang").touch()
        warnings.touch()
        pid = forked(work)
        wait_until(lambda: "has been in" in warnings.read_text())
        if ending:
            os.kill(pid, ending)
        assert status_of(pid) == {None: 1, signal.SIGKILL: -signal.SIGKILL}.get(ending, 128 + (ending or 0))
        if ending != signal.SIGKILL:
            assert CheckpointStore(out / "checkpoints").newest() in (2 * after - 2, 2 * after)
        Path("hang").unlink()
        go_on(whole, out, step_timeout=None)
        assert_same_run(whole, out)


COMPILED_HANGS = [("step", signal.SIGTERM), ("step", None), ("reset", signal.SIGHUP), ("step", signal.SIGKILL)]
HANGS = [
    ("step", "sleep", 0, signal.SIGTERM),
    ("step", "native", 0, signal.SIGHUP),
    ("reset", "sleep", 0, None),
    ("reset", "sleep", 2, signal.SIGTERM),
    ("step", "locked", 2, None),
    ("step", "sleep", 2, signal.SIGKILL),
    ("step", "locked", 1, signal.SIGKILL),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--agents", nargs="+", choices=SMALL, default=list(SMALL))
    parser.add_argument("--small-disk", type=Path)
    parser.add_argument("--compiled-env", action="store_true", help="drill on compiled environments")
    options, chance = parser.parse_args(), random.Random(0)
    if options.small_disk and shutil.disk_usage(options.small_disk).total > LARGEST_SMALL_DISK:
        parser.error(f"{options.small_disk} is on a file system of more than {LARGEST_SMALL_DISK:,} bytes")
    for agent in options.agents:
        with tempfile.TemporaryDirectory() as folder:
            steps = STEPS[agent]
            periods = {
                "checkpoint_every": steps // 40,
                "log_every": steps // 25,
                "eval_every": steps // 4,
                "eval_max_steps": 20,
            }
            env = str(ROOT / "examples" / COMPILED[suited(agent)[0]]) if options.compiled_env else suited(agent)[0]
            whole = train(env, Path(folder, "whole"), agent, steps=steps, compiled=True, **periods).path
            kill_at_random(whole, options.kills, chance)
            fill_the_disk(whole, options.small_disk, chance.randrange(steps // 2))
            for _ in range(DAMAGES):
                damage_a_checkpoint(whole, chance)
            hang_up(whole, chance)
            hangs: Any = COMPILED_HANGS if options.compiled_env else HANGS
            for case in hangs:
                (hang_compiled if options.compiled_env else hang)(agent, *case, chance)
            killed = sum(case[-1] == signal.SIGKILL for case in hangs)
            print(
                f"{agent}: {options.kills} kills, a full disk, {DAMAGES} damaged checkpoints, a SIGHUP and "
                f"{len(hangs)} hangs, of which {killed} with a killed parent; nothing was lost",
                flush=True,
            )


if __name__ == "__main__":
    main()
