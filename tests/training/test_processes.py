"""Real processes, real signals."""

import functools
import itertools
import os
import pty
import random
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from forks import Fork, forked
from helpers import (
    COMMAND,
    SMALL,
    assert_same_run,
    cli,
    flags,
    have_ended,
    process,
    suited,
    table,
    toy,
    train,
    wait_for_rows,
    wait_until,
    weights,
)

import reverie


def die_at_call(number):
    """Counts syncs to disk and renames: between them, these cover each stage of every write."""
    calls = itertools.count(1)

    def fatal(function):
        def call(*args, **kwargs):
            if next(calls) == number:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)

        return call

    os.fsync, os.replace = fatal(os.fsync), fatal(os.replace)


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["ppo", "rainbow"])  # the fault drill has every agent
def test_a_run_killed_again_and_again_ends_like_an_unbroken_one(agent):
    settings = SMALL[agent] | {"steps": 4000, "log_every": 60, "checkpoint_every": 170, "eval_every": 1500}
    words = ["train", agent, suited(agent)[0], "--num-envs", 2, *flags(settings), "--out", "killed"]
    chance = random.Random(0)
    for rows in (8, 25):
        with Fork(*words) as child:
            wait_for_rows(child, "killed", rows)
            time.sleep(chance.uniform(0, 0.02))
            child.kill()
        assert child.returncode == -signal.SIGKILL
        words = ["resume", "killed"]
    reverie.resume("killed", quiet=True)
    assert_same_run(train(suited(agent)[0], "whole", agent, compiled=True, **settings), "killed")
    assert weights("whole", "best.safetensors") == weights("killed", "best.safetensors")


@pytest.mark.slow
def test_a_kill_at_each_stage_of_each_write_loses_nothing():
    settings = SMALL["ppo"] | {"steps": 80, "num_envs": 2, "checkpoint_every": 50, "eval_every": 50}
    whole = train(toy("Toy"), "whole", compiled=False, **settings)
    for number in itertools.count(1):
        words = ["train", "--config", "whole/config.toml", "--quiet", "--out", f"killed-{number}"]
        done = forked(*words, prepare=functools.partial(die_at_call, number))
        if done.returncode != -signal.SIGKILL:
            break
    assert done.returncode == 0, done.stderr
    killed = list(Path().glob("killed-*"))
    assert len(killed) > 40
    assert any(list(run.glob("checkpoints/*.partial")) for run in killed)
    for run in killed:
        if (run / "config.toml").exists():
            reverie.resume(run, quiet=True)
        else:
            reverie.train(config="whole/config.toml", out=run, quiet=True)
        assert_same_run(whole, run)
        assert weights(whole, "best.safetensors") == weights(run, "best.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_checkpoints_first_and_a_running_run_has_one_writer(number, capsys):
    settings = SMALL["ppo"] | {"num_envs": 2, "eval_every": 0, "steps": "1e9", "workers": 1, "lr_schedule": "constant"}
    with Fork("train", "ppo", toy("Toy"), *flags(settings), "--out", "run") as child:
        wait_for_rows(child, "run", 3)
        status, _, error = cli(capsys, "resume", "run")
        assert (status, "in use" in error) == (2, True)
        for member in [*psutil.Process(child.pid).children(), child]:
            member.send_signal(number)
        printed, error = child.communicate(timeout=60)
    assert (child.returncode, error) == (128 + number, "")
    step = int(max(Path("run/checkpoints").glob("step-*")).stem[5:])
    assert f"Stopped, with a checkpoint at step {step}" in printed
    assert step >= int(table("run")[-1]["step"])
    total = step + 100
    whole = train(toy("Toy"), "whole", steps=total, lr_schedule="constant", compiled=True)
    assert_same_run(reverie.resume("run", steps=total, quiet=True), whole)


def test_workers_end_when_their_parent_is_killed():
    with Fork("train", "ppo", toy("Toy"), "--workers", 2, "--steps", "1e9", "--out", "run") as child:
        wait_for_rows(child, "run", 1)
        workers = psutil.Process(child.pid).children()
        child.kill()
    killed = time.monotonic()
    assert len(workers) == 2
    wait_until(lambda: have_ended([worker.pid for worker in workers]))
    assert time.monotonic() - killed < 30
    assert child.communicate()[1] == ""  # the workers share it


@pytest.mark.slow
def test_a_full_disk_stops_the_run_cleanly_and_it_resumes_exactly():
    whole = train(toy("Toy"), "whole", steps=3000, checkpoint_every=200)
    shutil.copy("whole/config.toml", "run.toml")
    room = 28_000  # for the checkpoint of step 0, but not for a later one, which holds the noise and Adam's moments
    limit_file_size = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (room, room))
    result = forked("train", "--config", "run.toml", "--out", "full", prepare=limit_file_size)
    assert result.returncode == 1
    assert "Could not write" in result.stderr
    assert "is intact" in result.stderr
    assert "Traceback" not in result.stderr
    assert_same_run(whole, reverie.resume("full", quiet=True))


@pytest.mark.slow
def test_a_terminal_gets_a_live_bar():
    ours, theirs = pty.openpty()
    words = [*COMMAND, "train", "ppo", "CartPole-v1", "--steps", "4k", "--eval-every", "0"]
    child = subprocess.Popen(words, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "100"})
    os.close(theirs)
    screen = b""
    try:
        while chunk := os.read(ours, 4096):
            screen += chunk
    except OSError:
        pass  # Linux's way of saying that the other end has closed
    os.close(ours)
    assert child.wait() == 0
    assert all(part in screen.decode() for part in ("━", "100%", "steps/s", "left", "return"))


@pytest.mark.parametrize("words", [["--help"], ["train", "ppo", "--help"], ["presets"]])
def test_help_does_not_import_torch(words):
    result = process(*words, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "reverie.cli.main" in imported
    assert not imported & {"torch", "numba", "gymnasium"}
