"""Would torch.compile pay back on the CPU? Times updates with and without it, and a cold compilation."""

import argparse
import os
import tempfile
import time
from typing import Any

import torch
from updates import warmed_agent

from reverie.run.process import fixed_arithmetic


def seconds(agent: Any, repeats: int) -> float:
    started = time.process_time()
    for _ in range(repeats):
        agent._learn()
    return (time.process_time() - started) / repeats


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| Update | Eager, ms | Compiled, ms | Compiling, s | Updates to pay back |\n|---|---|---|---|---|")
    with fixed_arithmetic(1), tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        storm = warmed_agent("storm", "CartPole-v1", {})
        cqn = warmed_agent("cqn", "dm_control/cartpole-swingup-v0", {"preset": "image", "env_args": {"cameras": [0]}})
        for label, agent, module, method in (
            ("STORM's world model, preset `classic`", storm, storm.policy.world, "losses"),
            ("CQN's encoder, preset `image`", cqn, cqn.policy.encoder.encoders["image0"], "features"),
        ):
            eager, started = seconds(agent, 20), time.perf_counter()
            setattr(module, method, torch.compile(getattr(module, method), dynamic=False))
            seconds(agent, 2)
            compiling, compiled = time.perf_counter() - started, seconds(agent, 20)
            payback = f"{compiling / (eager - compiled):,.0f}" if compiled < eager else "never"
            print(f"| {label} | {1000 * eager:.0f} | {1000 * compiled:.0f} | {compiling:.0f} | {payback} |", flush=True)


if __name__ == "__main__":
    main()
