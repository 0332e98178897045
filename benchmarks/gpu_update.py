"""One update on a GPU (row 9): eager float32, against CUDA graphs with bfloat16."""

import argparse
from collections.abc import Callable

import torch
from updates import compare, new_agent, print_header, step, warmed_agent

WORK = {
    "ppo": ("ALE/Pong-v5", "atari"),
    "rainbow": ("ALE/Qbert-v5", "atari-100k"),
    "cqn": ("dm_control/walker-walk-v0", "control"),
    "storm": ("ALE/Boxing-v5", "atari-100k"),
}


def update_of(name: str, device: str, *, tuned: bool) -> Callable[[], object]:
    """Each ends by reading its losses, so the GPU has finished when it returns."""
    env, preset = WORK[name]
    settings = {"preset": preset, "precision": "auto" if tuned else "float32"}
    if name == "ppo":
        agent, pool = new_agent(name, env, settings, device)
        step(agent, pool, agent.config.n_steps)
    else:
        agent = warmed_agent(name, env, settings, device)
    if not tuned and device == "cuda":
        getattr(agent, "compute", agent).graphed.records = False
    return (lambda: agent.compute.train_epoch(agent._plan_epoch())) if name == "ppo" else agent._learn


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not torch.cuda.is_available():
        print("Row 9 is not measured: PyTorch finds no GPU.")
        return
    print_header()
    for name, (_, preset) in WORK.items():
        compare(
            f"9: {name}, preset `{preset}`",
            update_of(name, "cuda", tuned=True),
            update_of(name, "cuda", tuned=False),
            10,
            3,
            on_cpu=False,
        )


if __name__ == "__main__":
    main()
