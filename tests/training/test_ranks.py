"""Several real processes, on loopback."""

import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import rank_checks
from forks import Fork
from helpers import COMMAND, SMALL, assert_same_run, cli, flags, table, train, wait_for_rows
from toy_envs import Toy

import reverie
from reverie.core.state import capture_module

pytestmark = pytest.mark.slow


def loopback():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    names = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "MASTER_ADDR": "127.0.0.1"}
    return os.environ | names | {"MASTER_PORT": port}


def places():
    """The environment variables of two ranks."""
    shared = loopback() | {"WORLD_SIZE": "2"}
    return [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]


def ranks(*words):
    """What torchrun starts, without torchrun there to stop the survivors."""
    return [subprocess.Popen(list(map(str, words)), env=env, stderr=subprocess.PIPE, text=True) for env in places()]


def outcomes(children):
    return [(child.communicate(timeout=400)[1], child.returncode) for child in children]


def test_ranks_hold_the_same_weights_and_update_like_one_process_on_the_joined_batch(monkeypatch):
    cases = list(SMALL)
    if importlib.util.find_spec("minari"):
        reverie.record(lambda _: 1, env=Toy, episodes=5, out="demos", quiet=True)
        cases.append("imitation")
    for error, status in outcomes(ranks(sys.executable, rank_checks.__file__)):
        assert status == 0, error
    for name in cases:
        first, second = (np.load(f"{name}-{rank}.npz") for rank in "01")
        assert all(np.array_equal(first[key], second[key]) for key in first), name
        assert len({seed for rank in "01" for seed in json.loads(Path(f"{name}-{rank}.json").read_text())}) == 4
        assert json.loads(Path(name, "run.json").read_text())["world_size"] == 2
        assert table(name)[-1]["step"] == "400"
    for name in ("grids", "batch"):
        first, second = (np.load(f"{name}-{rank}.npz") for rank in "01")
        assert all(np.array_equal(first[key], second[key]) for key in first), name
    first, second = (json.loads(Path(f"batch-{rank}.json").read_text()) for rank in "01")
    assert first == second != []
    monkeypatch.setattr(rank_checks.Noise, "for_actions", rank_checks.without_action_noise)
    alone = train(Toy, "alone", num_envs=4, **rank_checks.JOINED)
    expected = capture_module(reverie.load(alone)._module)
    for compiled in (True, False):
        for key, array in np.load(f"joined-{compiled}-1.npz").items():
            np.testing.assert_allclose(array, expected[key], atol=2e-6, rtol=1e-5, err_msg=key)
        columns = ("step", "episodes", "episode_return")
        assert [[row[name] for name in columns] for row in table(f"joined-{compiled}")] == [
            [row[name] for name in columns] for row in table(alone)
        ]


def test_a_dead_rank_ends_the_job_and_the_run_resumes_exactly(capsys):
    settings = SMALL["ppo"] | {"steps": 3200, "num_envs": 2, "checkpoint_every": 250, "eval_every": 1000, "n_epochs": 1}
    settings["hidden_sizes"] = (64, 64)  # enough for torchrun's ranks, below, to average in shared memory
    words = ["train", "ppo", "CartPole-v1", "--quiet", *flags(settings), "--out"]
    assert [status for _, status in outcomes([Fork(*words, "whole", env=env) for env in places()])] == [0, 0]

    survivor, victim = children = ranks(*COMMAND, *words, "killed")
    wait_for_rows(survivor, "killed", 15)
    victim.kill()
    (error, status), _ = outcomes(children)
    assert status == 1
    assert "lost touch with another rank" in error
    assert "Traceback" not in error
    # As if the kill had come between the two ranks' writes.
    sorted(Path("killed/checkpoints/rank-1").glob("step-*.json"))[-1].unlink()
    before = shutil.copytree("killed", "before")
    assert "torchrun --nproc-per-node 2" in cli(capsys, "resume", "killed")[2]
    assert table("killed") == table(before)

    names = loopback()
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "1", "--nproc-per-node", "2"]
    launch += ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1", "--master-port", names["MASTER_PORT"]]
    done = subprocess.run(
        [*launch, "-m", "reverie", "resume", "killed"], env=names, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Resuming from step") == 1
    assert_same_run("whole", "killed")


def test_ranks_on_one_machine_average_in_shared_memory_and_leave_no_file():
    program = """
import torch
from reverie.distributed.ranks import _shared_rows
from reverie.distributed.joining import join_ranks

ranks = join_ranks(60)
for turn in range(50):
    parts = [torch.full((5000,), 2.0 * ranks.rank + turn), torch.arange(6.0).view(2, 3).T * ranks.rank]
    ranks.average(*parts)
    assert (parts[0] == 1 + turn).all() and torch.equal(parts[1], torch.arange(6.0).view(2, 3).T / 2)
assert len(_shared_rows(ranks).turns[5006]) == 2
"""
    if sys.platform != "linux":
        pytest.skip("needs /dev/shm")
    before = set(Path("/dev/shm").glob("reverie-*"))
    children = [
        subprocess.Popen([sys.executable, "-c", program], env=env | {"LOCAL_WORLD_SIZE": "2"}, stderr=subprocess.PIPE)
        for env in places()
    ]
    for error, status in outcomes(children):
        assert status == 0, error
    assert set(Path("/dev/shm").glob("reverie-*")) <= before
