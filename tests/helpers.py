import contextlib
import copy
import csv
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
import torch
from toy_envs import Sampled

import reverie
from reverie.agents import building
from reverie.agents.setup import Setup
from reverie.cli.main import main
from reverie.core.actions import ActionLayout
from reverie.core.observations import ObservationLayout
from reverie.data.fit import Fitter, Wishes
from reverie.data.read import read_demonstrations, split_sources
from reverie.envs.pool import EnvPool
from reverie.envs.source import find_env
from reverie.envs.spaces import describe_env
from reverie.storage.logs import TIMING_COLUMNS

TOYS = Path(__file__).with_name("toy_envs.py")
COMMAND = [sys.executable, "-m", "reverie"]
TAXI = "Taxi-v4" if "Taxi-v4" in gym.registry else "Taxi-v3"  # in the oldest Gymnasium that is supported
needs_gpu = pytest.mark.gpu
CONTINUOUS = ("cqn", "sac", "flow")  # the agents that take no other actions
SMALL = {
    "ppo": {"n_steps": 16, "batch_size": 24, "n_epochs": 2, "hidden_sizes": (16,)},
    "rainbow": {
        "learning_starts": 40,
        "batch_size": 8,
        "buffer_size": 150,
        "hidden_sizes": (16,),
        "target_update_interval": 25,
    },
    "cqn": {
        "learning_starts": 40,
        "batch_size": 8,
        "buffer_size": 150,
        "hidden_sizes": (16,),
        "feature_size": 8,
        "n_atoms": 11,
        "train_freq": 8,
    },
    "sac": {
        "learning_starts": 40,
        "batch_size": 8,
        "buffer_size": 150,
        "hidden_sizes": (16,),
        "actor_sizes": (8,),
        "n_atoms": 11,
        "train_freq": 4,
    },
    "storm": {
        "learning_starts": 40,
        "buffer_size": 150,
        "train_freq": 20,
        "batch_size": 3,
        "sequence_length": 5,
        "imagination_batch_size": 4,
        "imagination_context": 2,
        "acting_context": 3,
        "horizon": 3,
        "width": 8,
        "hidden_sizes": (8,),
        "codec_sizes": (8,),
        "predicts": "latents",
        "latent_variables": 3,
        "latent_classes": 4,
    },
    "flow": {
        "learning_starts": 40,
        "batch_size": 8,
        "buffer_size": 150,
        "hidden_sizes": (8,),
        "width": 8,
        "depth": 1,
        "flow_steps": 2,
        "chunk": 6,
        "play": 3,
        "n_steps": 3,
        "candidates": 3,
        "critic_warmup": 2,
    },
}
OBSERVED = {"predicts": "observations", **dict.fromkeys(("codec_sizes", "latent_variables", "latent_classes"), ...)}
SMALL_DREAMS = {"cnn_channels": 2, "image_size": 16, "codec_sizes": ...}  # for a STORM that sees only pictures


def read_demos(demos, observation_space, action_space, warn=pytest.fail, **wishes):
    fitter = Fitter(layout_of(observation_space), ActionLayout(plain(action_space)), Wishes(**wishes))
    sources, in_memory = split_sources(demos if isinstance(demos, list) else [demos])
    episodes = read_demonstrations(list(map(str, sources)), fitter, in_memory)
    for warning in fitter.warnings():
        warn(warning)
    return episodes


def layout_of(space):
    return ObservationLayout(plain(space))


def plain(space):
    """A Gymnasium space as one of `core`."""
    return describe_env(Sampled(space, space)).action_space


def toy(name):
    return f"{TOYS}:{name}"


def suited(agent):
    """A real environment for that agent, and the arguments that give a toy the right kind of action."""
    return ("Pendulum-v1", {"continuous": True}) if agent in CONTINUOUS else ("CartPole-v1", {})


def train(env, out, agent="ppo", **settings):
    """A run of a moment. It is eager unless it is asked to be `compiled`, as tracing would take longer than it does."""
    usual = {"steps": 256, "num_envs": 2, "eval_every": 0, "threads": 1, "quiet": True, "compiled": False}
    if isinstance(env, type) or str(env).startswith((str(TOYS), "toy_envs:")):
        settings["env_args"] = suited(agent)[1] | settings.get("env_args", {})
    return reverie.train(agent, env, out=out, **given(usual | SMALL[agent] | settings))


def given(settings):
    """Without those that are `...`, which is how a test leaves out a usual one."""
    return {name: value for name, value in settings.items() if value is not ...}


def flags(settings):
    words = []
    for name, value in settings.items():
        words += [f"--{name}", *map(str, value if isinstance(value, tuple) else [value])]
    return words


def table(run, name="metrics.csv"):
    with (Path(run) / name).open() as file:
        return [{key: cell for key, cell in row.items() if key not in TIMING_COLUMNS} for row in csv.DictReader(file)]


def weights(run, name="policy.safetensors"):
    return (Path(run) / name).read_bytes()


def assert_same_run(first, second):
    assert weights(first) == weights(second)
    assert table(first) == table(second)
    assert table(first, "evaluations.csv") == table(second, "evaluations.csv")


def drop_checkpoints_after(run, step):
    """Leaves a run as a kill soon after that checkpoint would, with later rows still in its logs."""
    later = [path for path in (Path(run) / "checkpoints").glob("step-*.json") if int(path.stem[5:]) > step]
    assert later
    for path in later:
        path.unlink()


def cli(capsys, *words):
    """The exit status, stdout and stderr of a command, run in this process."""
    capsys.readouterr()
    status = main([str(word) for word in words])
    return status, *capsys.readouterr()


def process(*words, **options):
    return subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, timeout=300, **options)


def make_agent(agent_class, config, env, *, num_envs=3, compiled=True, total_steps=10_000, device="cpu", **facts):
    pool = EnvPool(find_env(env), num_envs)
    for index in range(num_envs):
        pool.reset(index)
    setup = Setup(
        observations=pool.observation_layout,
        actions=pool.action_layout,
        num_envs=num_envs,
        total_steps=total_steps,
        seed=0,
        device=torch.device(device),
        allow_compiled=compiled,
        **facts,
    )
    return building.make_agent(agent_class, config, setup), pool


def collect(agent, pool, steps, *, learn=False):
    with agent.setup.surroundings.entered():
        for _ in range(steps):
            agent.observe(pool.step(agent.act(pool.observations)))
            pool.reset_finished()
            if learn:
                agent.update()


def kept_optimisers(agent):
    return agent._networks.optimisers


def moments_of(kept, key="exp_avg"):
    """Adam's, by the names of the parameters that have any."""
    state = kept.optimisers[0].state
    return {name: state[each][key] for name, each in kept.known.items() if each in state}


def flat_weights(module):
    return torch.cat([parameter.detach().cpu().flatten() for parameter in module.parameters()])


@torch.no_grad()
def shake(module, size):
    """Away from where it was trained to, so that no zeroed layer hides a fault."""
    generator = torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        parameter += size * torch.randn(parameter.shape, generator=generator)


def assert_same_next_update(first, second, update=lambda agent: agent.make_update(agent.learn)):
    """From the first one's state. Fresh moments then hold the gradients."""
    results, state = [], copy.deepcopy(first.get_state())
    for agent in (second, first):
        agent.set_state(copy.deepcopy(state))
        for kept in kept_optimisers(agent).values():
            kept.optimisers[0].state.clear()
        agent.take_metrics()
        torch.manual_seed(0)
        update(agent)
        moments = [each for kept in kept_optimisers(agent).values() for each in moments_of(kept).values()]
        gradients = torch.cat([each.cpu().flatten() for each in moments])
        results.append((agent.take_metrics(), gradients))
    (expected_metrics, expected), (metrics, found) = results
    assert expected.any()
    assert metrics == pytest.approx(expected_metrics, rel=1e-3, abs=1e-5)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4 * float(expected.abs().max()))


def rows_in(run):
    path = Path(run) / "metrics.csv"
    return path.read_text().count("\n") - 1 if path.exists() else 0


def wait_for_rows(child, run, rows):
    deadline = time.monotonic() + 240
    while rows_in(run) < rows:
        assert child.poll() is None, child.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def have_ended(pids):
    """A process whose parent has gone may linger as a zombie where nothing collects those."""
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return False
    return True
