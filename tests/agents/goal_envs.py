"""A point on a line, which is to reach a goal. They differ in how an episode ends."""

import numpy as np
from gymnasium import spaces
from toy_envs import Toy

PLACE = spaces.Box(-1, 1, (1,))


class Puck(Toy):
    """Reaching the goal pays 1 and ends the episode, but there is no `compute_terminated` to say so."""

    observation_space = spaces.Dict(achieved_goal=PLACE, desired_goal=PLACE)
    reach = 0.12

    def observe(self):
        if not self.t:
            self.at, self.goal = self.np_random.uniform(-0.9, 0.9, (2, 1))
        return {"achieved_goal": np.float32(self.at), "desired_goal": np.float32(self.goal)}

    def compute_reward(self, achieved, desired, info):
        return 1.0 * (np.abs(achieved - desired)[..., 0] < self.reach)

    def outcome(self, action):
        self.at = np.clip(self.at + 0.4 * action - 0.2, -1, 1)
        reward = float(self.compute_reward(self.at, self.goal, {}))
        return reward, reward > 0, self.t >= 12

    def set_reach(self, reach):
        self.reach = reach


class Sprinter(Puck):
    """Only a fall ends the episode, and `compute_terminated` reads that from the info."""

    cliff = 0.7

    def compute_terminated(self, achieved, desired, info):
        return info.get("fell", False)

    def step(self, action):
        observation, reward, _, truncated, _ = super().step(action)
        fell = bool(self.at[0] > self.cliff)
        return observation, reward, fell, truncated, {"fell": fell}


class Rover(Puck):
    """`compute_terminated` draws the next goal, as Gymnasium-Robotics' AntMaze v3 does. It writes that in place."""

    def compute_terminated(self, achieved, desired, info):
        if self.compute_reward(achieved, desired, info):
            self.goal[:] = self.np_random.uniform(-0.9, 0.9)
        return False

    def outcome(self, action):
        reward, _, truncated = super().outcome(action)
        return reward, self.compute_terminated(self.at, self.goal, {}), truncated
