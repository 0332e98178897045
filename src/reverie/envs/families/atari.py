"""Atari with the preprocessing of Mnih et al. (2015). Agents stack frames and clip rewards themselves."""

from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from reverie.core.errors import InputError
from reverie.envs.families.plain import make_plain

LIFE_LOST = "life_lost"
_NATIVE_ARGS = {"game", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode"}


def quieten() -> None:
    """Turns off the emulator's banner and warnings."""
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


class _ReportLifeLoss(gym.Wrapper):
    lives = 0

    def reset(self, **kwargs: Any) -> Any:
        observation, info = self.env.reset(**kwargs)
        self.lives = info["lives"]
        return observation, info

    def step(self, action: Any) -> Any:
        *result, info = self.env.step(action)
        info[LIFE_LOST] = info["lives"] < self.lives
        self.lives = info["lives"]
        return *result, info


class _BareEmulator(gym.Wrapper):
    """For `AtariPreprocessing`, which reads the screens that it needs itself: the same games, with less work.

    A seeded reset loads the cartridge again, which takes as long as 200 steps. Without sticky actions the
    emulator's seed decides nothing, so the state after the first load is restored instead.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.game = cast(Any, env.unwrapped)
        ale = self.game.ale
        minimal = ale.getMinimalActionSet()
        self.buttons = minimal if len(minimal) == self.game.action_space.n else ale.getLegalActionSet()
        self.loaded = None if ale.getFloat("repeat_action_probability") else ale.cloneState(include_rng=True)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is None or self.loaded is None:
            return self.env.reset(seed=seed, options=options)
        self.game.seed_game(seed)
        self.game.ale.restoreState(self.loaded)
        return self.env.reset(options=options)

    def step(self, action: Any) -> Any:
        ale = self.game.ale
        reward = ale.act(self.buttons[action])
        frames = {"episode_frame_number": ale.getEpisodeFrameNumber(), "frame_number": ale.getFrameNumber()}
        return None, reward, ale.game_over(with_truncation=False), ale.game_truncated(), {"lives": ale.lives()} | frames


class NativeAtari(gym.Env):
    """One game in ale-py's C++ vector environment. It steps on a thread of its own from `begin_step` to `step`.

    Only the first reset takes its seed, as each seed costs a load of the cartridge. So an episode cannot be replayed.
    """

    def __init__(
        self, args: dict[str, Any], frame_skip: int, noop_max: int, screen_size: int, grayscale_obs: bool
    ) -> None:
        from ale_py.vector_env import AtariVectorEnv

        if unknown := sorted(args.keys() - _NATIVE_ARGS):
            raise InputError(f"ale-py's native environment does not take {unknown[0]}. Leave out that, or native.")
        self.games = AtariVectorEnv(
            num_envs=1,
            num_threads=1,
            img_height=screen_size,
            img_width=screen_size,
            grayscale=grayscale_obs,
            stack_num=1,
            frameskip=frame_skip,
            maxpool=frame_skip > 1,
            noop_max=noop_max,
            reward_clipping=False,
            use_fire_reset=False,
            **args,
        )
        self.observation_space = gym.spaces.Box(0, 255, (screen_size, screen_size, 3)[: 3 - grayscale_obs], np.uint8)
        self.action_space = self.games.single_action_space
        self.is_seeded = False
        self.is_stepping = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Starts a game. Only the first call uses its seed."""
        frames, info = self.games.reset(seed=None if self.is_seeded or seed is None else seed % 2**31)
        self.is_seeded = True
        return frames[0, 0], {"lives": info["lives"].item()}

    def begin_step(self, action: Any) -> None:
        """Starts a step on the game's own thread."""
        self.games.send(np.array([action]))
        self.is_stepping = True

    def step(self, action: Any) -> Any:
        """Waits for the step that `begin_step` started, or takes a whole step."""
        if not self.is_stepping:
            self.begin_step(action)
        self.is_stepping = False
        frames, rewards, terminated, truncated, info = self.games.recv()
        return frames[0, 0], float(rewards[0]), terminated.item(), truncated.item(), {"lives": info["lives"].item()}


def make_atari(spec: EnvSpec, args: dict[str, Any]) -> gym.Env:
    """Makes an Atari game that is preprocessed and reports lost lives."""
    args = {"obs_type": "grayscale", **args}
    is_native = args.pop("native", False) and not args.get("render_mode")  # it cannot render
    if args["obs_type"] == "ram":
        if is_native:
            raise InputError("ale-py's native environment has no obs_type ram. Leave out one of the two.")
        return _ReportLifeLoss(make_plain(spec, args))
    has_noop_max = "noop_max" in args
    preprocessing = {
        "frame_skip": args.pop("frameskip", 4),
        "noop_max": args.pop("noop_max", 30),
        "screen_size": args.pop("screen_size", 84),
        "grayscale_obs": args["obs_type"] == "grayscale",
    }
    if is_native:
        kept = {
            name: value
            for name, value in (spec.kwargs | args).items()
            if name not in ("obs_type", "frameskip", "disable_env_checker")
        }
        return _ReportLifeLoss(NativeAtari(kept, **preprocessing))
    env = make_plain(spec, {**args, "frameskip": 1})
    if not has_noop_max and cast(Any, env.unwrapped).get_action_meanings()[0] != "NOOP":
        preprocessing["noop_max"] = 0  # a few board games have no such action
    is_usual = isinstance(env.action_space, gym.spaces.Discrete) and not (env.spec and env.spec.max_episode_steps)
    return _ReportLifeLoss(gym.wrappers.AtariPreprocessing(_BareEmulator(env) if is_usual else env, **preprocessing))
