"""The peers' own updates, at a row's sizes, on ready batches, with the GPU settings of their training scripts."""

import importlib
import itertools
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch

from benchmarks.speed.speed_rows import UpdateRow

WALKER_ACTIONS, BOXING_ACTIONS = 6, 18


def cqn_update(row: UpdateRow, checkout: Path) -> Callable[[], object]:
    sys.path.insert(0, str(checkout))
    sys.modules.setdefault("hydra", mock.Mock())  # imported there, but not used by the agent
    from cqn_dmc import CQNAgent

    torch.backends.cudnn.benchmark = True
    sizes = {"feature_dim": 64, "hidden_dim": 512, "levels": 3, "bins": 5, "atoms": 51, "v_min": 0, "v_max": 200}
    schedule = {"critic_target_tau": 0.02, "num_expl_steps": 0, "update_every_steps": 1, "stddev_schedule": 0.1}
    agent = CQNAgent((9, 84, 84), (WALKER_ACTIONS,), row.device, 1e-4, use_logger=False, **sizes, **schedule)
    frames, next_frames = torch.randint(256, (2, 256, 9, 84, 84), dtype=torch.uint8)
    batch = (frames, torch.rand(256, WALKER_ACTIONS), torch.rand(256, 1), torch.full((256, 1), 0.97), next_frames)
    batches = itertools.repeat([part.pin_memory() if row.device == "cuda" else part for part in batch])
    return lambda: agent.update(batches, 0)


def storm_update(row: UpdateRow, checkout: Path) -> Callable[[], object]:
    """The checkout names CUDA throughout. For the CPU, a copy has that word replaced, and no mixed precision."""
    if row.device == "cpu":
        checkout = Path(shutil.copytree(checkout, "storm")).resolve()
        for file in checkout.rglob("*.py"):
            text = file.read_text().replace('"cuda"', '"cpu"').replace("'cuda'", "'cpu'").replace(".cuda()", "")
            file.write_text(text.replace("use_amp = True", "use_amp = False"))
    else:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.deterministic = True
    sys.path.insert(0, str(checkout))
    sys.modules.update(dict.fromkeys(["tensorboardX", "yacs", "yacs.config"], mock.Mock()))  # for its logs and configs
    world = (
        importlib.import_module("sub_models.world_models").WorldModel(3, BOXING_ACTIONS, 64, 512, 2, 8).to(row.device)
    )
    agent = (
        importlib.import_module("agents")
        .ActorCriticAgent(32 * 32 + 512, 2, 512, BOXING_ACTIONS, 0.985, 0.95, 3e-4)
        .to(row.device)
    )
    with torch.device(row.device):
        windows = (
            torch.rand(16, 64, 3, 64, 64),
            torch.randint(BOXING_ACTIONS, (16, 64)).float(),
            *torch.zeros(2, 16, 64),
        )
        contexts = (torch.rand(1024, 8, 3, 64, 64), torch.randint(BOXING_ACTIONS, (1024, 8)).float())

    def step() -> None:
        world.update(*windows)
        with torch.no_grad():
            latent, action, reward, termination = world.eval().imagine_data(
                agent.eval(), *contexts, 1024, 16, False, None
            )
        agent.update(latent, action, None, None, reward, termination)

    return step


def stable_baselines_update(row: UpdateRow, _: Path) -> Callable[[], object]:
    """PPO's epochs over one rollout, at the sizes of reverie's preset `atari`."""
    import ale_py
    import gymnasium
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    gymnasium.register_envs(ale_py)
    env = VecFrameStack(make_atari_env(row.env, 8, seed=1, env_kwargs={"frameskip": 1}), 4)
    sizes = {"n_steps": 128, "batch_size": 256, "n_epochs": 4}
    model = PPO("CnnPolicy", env, clip_range=0.1, clip_range_vf=0.1, ent_coef=0.01, device=row.device, **sizes)
    return model.learn(8 * 128).train


PEERS = {"cqn": cqn_update, "storm": storm_update, "sb3": stable_baselines_update}
