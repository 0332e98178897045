"""A flat mask follows the order of a Dict action's own keys, wherever it goes in or comes out."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import SMALL, plain
from real_habits import vector

import reverie
from reverie.core.actions import ActionLayout
from reverie.core.masks import MaskLayout
from reverie.core.observations import ObservationLayout
from reverie.core.spaces import space_from_json, space_to_json
from reverie.data.fit import Fitter, Wishes
from reverie.data.read import IN_MEMORY, read_demonstrations

CHOICES = {"vehicle": 3, "depot": 2, "lane": 4}  # a cycle away from sorted, so a reordering is not its own inverse


class Dispatch(gym.Env):
    """Allows one option of each choice, and raises on any other."""

    action_space = spaces.Dict([(key, spaces.Discrete(count)) for key, count in CHOICES.items()])

    def __init__(self, form="info"):
        self.form, self.observation_space = form, spaces.Box(0, 1, (1,))
        flags = {"observation": spaces.MultiBinary(9)}
        flags["nested"] = spaces.Dict({key: spaces.MultiBinary(count) for key, count in CHOICES.items()})
        if form in flags:
            self.observation_space = spaces.Dict(clock=self.observation_space, action_mask=flags[form])

    def draw(self):
        self.legal = {key: int(self.np_random.integers(count)) for key, count in CHOICES.items()}
        nested = {key: np.int8(np.arange(count) == self.legal[key]) for key, count in CHOICES.items()}
        self.mask, clock = np.concatenate(list(nested.values())), np.float32([self.t / 4])
        if self.form == "info":
            return clock, {"action_mask": self.mask}
        return {"clock": clock, "action_mask": nested if self.form == "nested" else self.mask}, {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.draw()

    def step(self, action):
        assert action == self.legal
        self.t += 1
        observation, info = self.draw()
        return observation, 1.0, self.t == 4, False, info


def scripted(_, action_mask):
    return {key: part.argmax() for key, part in zip(CHOICES, np.split(action_mask, [3, 5]), strict=True)}


def masked_run(env, agent="ppo", **settings):
    return reverie.train(
        agent, env, **SMALL[agent], steps=64, eval_every=0, compiled=False, quiet=True, action_mask=True, **settings
    )


def test_every_form_of_a_mask_gives_the_same_flags():
    inner = spaces.Dict([("z", spaces.Discrete(3)), ("speed", spaces.Box(0, 1)), ("a", spaces.MultiBinary(1))])
    stored = space_to_json(plain(spaces.Tuple([spaces.Discrete(2), inner])))
    layout = MaskLayout(ActionLayout(space_from_json(stored)))
    flat = [1, 0, 0, 0, 1, 0, 1]
    for form in (
        flat,
        ([1, 0], flat[2:]),
        ([1, 0], ([0, 0, 1], None, [0, 1])),
        ([1, 0], {"a": [0, 1], "z": [0, 0, 1]}),
    ):
        assert layout.read(form).tolist() == [1, 0, 0, 1, 0, 0, 1]
    assert layout.flat(layout.read(flat)).tolist() == flat
    del stored["parts"][1][1]["order"]  # as older policies have it, which were trained on sorted masks
    assert MaskLayout(ActionLayout(space_from_json(stored))).read(flat[::-1]).tolist() == flat[::-1]


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "form"), [("ppo", "info"), ("rainbow", "observation"), ("storm", "nested")])
def test_no_action_is_illegal_in_training_or_from_a_loaded_policy(agent, form):
    run = masked_run(Dispatch, agent, env_args={"form": form}, num_envs=1)
    assert reverie.evaluate(run, episodes=2).returns == [4, 4]
    env, policy = Dispatch(form), reverie.load(run.path / "policy.safetensors")
    for seed in range(5):
        seen, info = env.reset(seed=seed)
        assert policy(seen, **info) == env.legal


@pytest.mark.slow
@pytest.mark.parametrize("form", ["info", "observation", "nested"])
def test_nor_from_an_exported_one(form):
    run, env = masked_run(Dispatch, env_args={"form": form}, num_envs=1), Dispatch(form)
    model = pytest.importorskip("onnxruntime").InferenceSession(reverie.export(run, out="model.onnx", quiet=True))
    types = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(int8)": np.int8, "tensor(bool)": bool}
    for seed in range(5):
        env.reset(seed=seed)
        given = {"action_mask": env.mask, "observation.action_mask": env.mask}
        given |= {f"observation.action_mask.{key}": np.eye(CHOICES[key])[env.legal[key]] for key in CHOICES}
        inputs = {
            each.name: np.asarray([given.get(each.name, np.zeros(each.shape[1:]))], types[each.type])
            for each in model.get_inputs()
        }
        assert np.ravel(model.run([f"action.{key}" for key in CHOICES], inputs)).tolist() == list(env.legal.values())


@pytest.mark.parametrize("form", ["info", "nested"])
def test_a_batch_keeps_to_them(form):
    assert masked_run(lambda: vector("SAME_STEP", Dispatch, form=form)).episode_return == 4


def test_a_learner_keeps_to_them_after_it_is_loaded():
    env = Dispatch()
    learner = reverie.online("ppo", env.observation_space, env.action_space, action_mask=True, compiled=False)
    seen, info = env.reset(seed=0)
    assert reverie.Learner.load(learner.save("learner")).act(seen, **info) == env.legal


@pytest.mark.parametrize("form", ["info", "observation", "nested"])
def test_a_function_is_given_them_in_that_order_and_its_recording_is_read_back(form):
    pytest.importorskip("minari")
    env = {"env": Dispatch, "env_args": {"form": form}}
    assert reverie.evaluate(scripted, episodes=1, **env).returns == [4]
    reverie.record(scripted, **env, episodes=2, action_mask=True, out="demos", quiet=True)
    assert masked_run(**env, demos="demos", bc_epochs=1, num_envs=1).finished


@pytest.mark.parametrize("is_nested", [False, True])
def test_other_programs_demonstrations_have_them_as_the_environment_gave_them(is_nested):
    nested = {"vehicle": [0, 0, 1], "depot": [1, 0], "lane": [0, 1, 0, 0]}
    infos = [{"action_mask": nested if is_nested else np.concatenate(list(nested.values()))}] * 2
    episode = {"observations": [0, 1], "actions": [{"vehicle": 2, "depot": 0, "lane": 1}], "rewards": [1]}
    actions = ActionLayout(plain(Dispatch.action_space))
    fitter = Fitter(ObservationLayout(plain(spaces.Box(0, 1)), actions), actions, Wishes())
    (read,) = read_demonstrations([IN_MEMORY], fitter, [episode | {"infos": infos}])
    assert read.observations["action_mask"][0].tolist() == [1, 0, 0, 1, 0, 0, 0, 0, 1]
