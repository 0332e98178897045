"""The time of one STORM step at the paper's size (row 8), on one pinned core, taking turns with its authors' code.

    python benchmarks/storm_step.py --storm PATH    # PATH: a checkout of github.com/weipu-zhang/STORM

A step is a world update, imagination and an agent update, in float32. The checkout names CUDA throughout,
so it is loaded with that word replaced, and without mixed precision. It is handed ready batches.
It needs einops: pip install einops
"""

import argparse
import importlib
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
from updates import compare, print_header, print_profile, warmed_agent

from reverie.run.process import thread_limit

ENV, ACTIONS = "ALE/Boxing-v5", 18


def their_step(checkout: Path, scratch: Path) -> Callable[[], None]:
    copy = Path(shutil.copytree(checkout, scratch / "storm"))
    for file in copy.rglob("*.py"):
        text = file.read_text().replace('"cuda"', '"cpu"').replace("'cuda'", "'cpu'").replace(".cuda()", "")
        file.write_text(text.replace("use_amp = True", "use_amp = False"))
    sys.path.insert(0, str(copy))
    sys.modules.update(dict.fromkeys(["tensorboardX", "yacs", "yacs.config"], mock.Mock()))  # for its logs and configs
    with warnings.catch_warnings(action="ignore"):
        world = importlib.import_module("sub_models.world_models").WorldModel(3, ACTIONS, 64, 512, 2, 8)
        agent = importlib.import_module("agents").ActorCriticAgent(32 * 32 + 512, 2, 512, ACTIONS, 0.985, 0.95, 3e-4)
    windows = (torch.rand(16, 64, 3, 64, 64), torch.randint(ACTIONS, (16, 64)).float(), *torch.zeros(2, 16, 64))
    contexts = (torch.rand(1024, 8, 3, 64, 64), torch.randint(ACTIONS, (1024, 8)).float())

    def step() -> None:
        world.update(*windows)
        with torch.no_grad():
            latent, action, reward, termination = world.eval().imagine_data(
                agent.eval(), *contexts, 1024, 16, False, None
            )
        agent.update(latent, action, None, None, reward, termination)

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--storm", type=Path, help="without it, the baseline is reverie's own reference path")
    parser.add_argument("--profile", action="store_true", help="also list where reverie's step spends its time")
    options = parser.parse_args()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print_header()
    with thread_limit(1), tempfile.TemporaryDirectory() as scratch:
        settings = {"preset": "atari-100k", "precision": "float32"}
        ours = warmed_agent("storm", ENV, settings)._learn
        if options.storm:
            baseline = their_step(options.storm, Path(scratch))
        else:
            baseline = warmed_agent("storm", ENV, settings | {"compiled": False})._learn
        compare("8: STORM, preset `atari-100k`", ours, baseline, 1, 2)
        if options.profile:
            print_profile(ours, 1)


if __name__ == "__main__":
    main()
