"""A two-joint arm that takes position targets, with scripted demonstrations that never ask for more than `STRIDE`."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

STRIDE = 0.03
MOVES = []  # each command, with the pose and the command before it


class PositionArm(gym.Env):
    """It is paid for reaching its goal. With `hides_pose`, it shows only the way that is left."""

    action_space = spaces.Box(-2, 2, (2,))

    def __init__(self, hides_pose=False, length=30, helped_steps=(), is_hardware=True):
        keys = ("to_goal",) if hides_pose else ("goal", "joints")
        self.observation_space = spaces.Dict({key: spaces.Box(-2, 2, (2,)) for key in keys})
        self.metadata = {"hardware": is_hardware}
        self.length, self.helped_steps, self.steps = length, helped_steps, 0

    def seen(self):
        parts = {"goal": self.goal, "joints": self.joints, "to_goal": self.goal - self.joints}
        return {key: np.float32(parts[key]) for key in self.observation_space}

    def expert_action(self):
        return np.float32(self.joints + (self.goal - self.joints).clip(-STRIDE, STRIDE))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.joints = 0.5 + self.np_random.uniform(-0.1, 0.1, 2)
        self.goal = self.joints + self.np_random.uniform(-0.4, 0.4, 2)
        self.t, self.before = 0, np.full(2, np.nan)
        return self.seen(), {}

    def step(self, action):
        MOVES.append((action.copy(), self.joints.copy(), self.before))
        self.t, self.steps, info = self.t + 1, self.steps + 1, {}
        if self.steps in self.helped_steps:
            action = info["intervene_action"] = np.float32(self.joints + 3 * STRIDE)
        self.before = action.copy()
        self.joints = self.joints + 0.8 * (action - self.joints)
        has_arrived = bool(np.abs(self.goal - self.joints).max() < 0.03)
        return self.seen(), float(has_arrived), has_arrived, self.t == self.length, info | {"success": has_arrived}


def scripted(episodes=20, **options):
    env, found = PositionArm(**options), []
    for seed in range(episodes):
        seen, actions, rewards, is_over = [env.reset(seed=seed)[0]], [], [], False
        while not is_over:
            actions.append(env.expert_action())
            observation, reward, terminated, truncated, _ = env.step(actions[-1])
            seen.append(observation)
            rewards.append(reward)
            is_over = terminated or truncated
        observations = {key: np.stack([each[key] for each in seen]) for key in seen[0]}
        ends = np.arange(len(rewards)) == len(rewards) - 1
        found.append(
            {"observations": observations, "actions": np.stack(actions), "rewards": rewards, "terminations": ends}
        )
    MOVES.clear()
    return found


def take_moves():
    """The commands, poses and commands before, since the last call."""
    columns = [np.stack(column) for column in zip(*MOVES, strict=True)]
    MOVES.clear()
    return columns
