"""Does IQL beat cloning on mixed data? Both learn from all that SAC met in its first 25,000 steps on Hopper."""

import argparse
import statistics
import tempfile
from pathlib import Path

import gymnasium as gym

import reverie

ENV = "Hopper-v5"
STEPS = 25_000
UPDATES = 20_000
EPISODES = 20


def record_a_replay(out: Path, seed: int) -> None:
    """SAC's schedules are those of a run twice as long, so it is half trained."""
    env = gym.make(ENV)
    learner = reverie.online("sac", env.observation_space, env.action_space, steps=2 * STEPS, seed=seed)
    learner.record(out)
    while learner.steps < STEPS:
        observation, is_over = env.reset(seed=learner.episode_seed())[0], False
        while not is_over:
            observation, reward, terminated, truncated, _ = env.step(learner.act(observation))
            learner.observe(float(reward), observation, terminated, truncated)
            is_over = terminated or truncated


def returns(seed: int) -> dict[str, float]:
    """Every seed has a replay of its own."""
    found = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        record_a_replay(folder / "replay", seed)
        for label, agent in {"cloning": "ppo", "IQL": "sac"}.items():
            run = reverie.offline(agent, folder / "replay", updates=UPDATES, seed=seed, out=folder / agent, quiet=True)
            found[label] = reverie.evaluate(run, env=ENV, episodes=EPISODES).mean_return
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    found = [returns(seed) for seed in parser.parse_args().seeds]
    for label in found[0]:
        values = [each[label] for each in found]
        print(f"{label}: {statistics.fmean(values):.0f} ({', '.join(f'{value:.0f}' for value in values)})")


if __name__ == "__main__":
    main()
