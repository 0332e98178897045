"""Learns a MiniGrid maze step by step, then draws its values, its policy and some hidden units' place fields.

    python examples/maze.py [maze.png] [--seed S] [--steps N]

The seed picks the maze, which then stays the same. The learner is told only its cell and its heading.
"""

import argparse

import gymnasium as gym
import numpy as np
from matplotlib.figure import Figure
from minigrid.core.constants import DIR_TO_VEC

import reverie

ACTIONS = gym.spaces.Discrete(3)  # left, right, forward; a maze needs none of MiniGrid's others
FORWARD = 2
SIDE = 9


def make_maze() -> gym.Env:
    env = gym.make("MiniGrid-SimpleCrossingS9N2-v0", max_steps=2000)  # long enough for a random walk to arrive
    maze, space = env.unwrapped, gym.spaces.MultiDiscrete([SIDE * SIDE, 4])
    return gym.wrappers.TransformObservation(env, lambda _: observation_at(maze.agent_pos, maze.agent_dir), space)


def observation_at(cell: tuple[int, int], direction: int) -> np.ndarray:
    return np.array([cell[0] * SIDE + cell[1], direction])


def play(learner: reverie.Learner, env: gym.Env, seed: int) -> float:
    observation, _ = env.reset(seed=seed)
    while True:
        observation, reward, terminated, truncated, _ = env.step(learner.act(observation))
        learner.observe(reward, observation, terminated, truncated)
        if terminated or truncated:
            return float(reward)


def draw(learner: reverie.Learner, env: gym.Env, seed: int, out: str) -> None:
    env.reset(seed=seed)
    grid = env.unwrapped.grid
    cells = [(x, y) for x in range(grid.width) for y in range(grid.height) if grid.get(x, y) is None]
    seen = learner.inspect(np.stack([observation_at(cell, direction) for cell in cells for direction in range(4)]))
    x, y = np.transpose(cells)

    def as_map(per_cell: np.ndarray) -> np.ndarray:
        picture = np.full((grid.height, grid.width), np.nan)
        picture[y, x] = per_cell
        return picture

    figure = Figure(figsize=(10, 4.6), layout="constrained")
    axes = figure.subplot_mosaic("vvvabc;vvvdef;vvvghi")
    figure.colorbar(axes["v"].imshow(as_map(seen.value.reshape(-1, 4).max(1))), label="value", shrink=0.8)
    # In each cell, the direction in which it is most willing to walk on.
    heading = np.array(DIR_TO_VEC)[seen.probabilities[:, FORWARD].reshape(-1, 4).argmax(1)]
    axes["v"].quiver(x, y, *heading.T, angles="xy", pivot="middle", color="white", edgecolor="black", linewidth=0.5)
    axes["v"].plot(SIDE - 2, SIDE - 2, "*", color="green", markersize=18)  # the goal
    axes["v"].set_title("Value and policy")
    fields = seen.hidden.reshape(len(cells), 4, -1).mean(1)
    for name, unit in zip("abcdefghi", np.argsort(-fields.std(0)), strict=False):
        axes[name].imshow(as_map(fields[:, unit]), cmap="magma")
        axes[name].set_title(f"unit {unit}", fontsize=9)
    for panel in axes.values():
        panel.set(xticks=[], yticks=[], facecolor="0.8")
    figure.savefig(out, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", nargs="?", default="maze.png")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--steps", type=int, default=60_000)
    options, env = parser.parse_args(), make_maze()
    learner = reverie.online(
        "ppo", env.observation_space, ACTIONS, preset="stepwise", steps=options.steps, seed=options.seed
    )
    returns = []
    while learner.steps < options.steps:
        returns.append(play(learner, env, options.seed))
    learner.freeze()
    print(f"Last 20 episodes: {np.mean(returns[-20:]):.3f}. Greedy: {play(learner, env, options.seed):.3f}")
    draw(learner, env, options.seed, options.out)


if __name__ == "__main__":
    main()
