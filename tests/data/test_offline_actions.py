"""What an offline run makes of a dataset's actions: their order, their masks and whole numbers."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import reverie
from reverie.agents.components.command_limits import limits_in_units
from reverie.data.read import IN_MEMORY
from reverie.data.survey import survey
from reverie.tools.export.graph import DeployedPolicy, tensor_name

TINY = {"compiled": False, "hidden_sizes": [8], "updates": 1}
QUIET = TINY | {"quiet": True}
WALK = np.random.default_rng(0).uniform(-1, 1, (21, 2))


class Gripper(gym.Env):
    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Dict(
        [("wrist", spaces.Box(-1, 1, (1,))), ("grip", spaces.Discrete(3)), ("base", spaces.Box(-1, 1, (1,)))]
    )

    def action_masks(self):
        return np.array([False, False, True])

    def expert_action(self):
        return {"wrist": np.float32(WALK[self.t, :1]), "grip": 2, "base": np.float32(WALK[self.t, 1:])}

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert action["grip"] == 2
        self.t += 1
        return np.zeros(1, np.float32), 1.0, False, self.t == 10, {}


def change_by_key(run):
    module = reverie.load(run).module
    keys = [path[0] for path, _ in module.action_layout.declared_parts]
    return dict(zip(keys, limits_in_units(module.commands, module.action_layout)["max_change"], strict=True))


@pytest.fixture
def recorded():
    pytest.importorskip("minari")
    return reverie.record("expert", env=Gripper, episodes=2, out="demos", action_mask=True, quiet=True)


def test_max_change_follows_the_order_of_a_recording_or_of_a_dict(recorded, capsys):
    in_memory = [{"observations": np.zeros((21, 1)), "actions": {"wrist": WALK[1:, :1], "base": WALK[1:, 1:]}}]
    for demos in (recorded, in_memory):
        run = reverie.offline("ppo", demos, max_change=[0.1, 0.3], **TINY)
        assert change_by_key(run) == pytest.approx({"wrist": 0.1, "base": 0.3})
        assert "within {wrist: 0.1, base: 0.3}" in capsys.readouterr().out


def test_where_the_order_is_lost_it_must_be_named():
    with pytest.importorskip("h5py").File("set.h5", "w") as file:
        file.update({"observations": np.zeros((21, 1)), "actions/wrist": WALK[:, :1], "actions/base": WALK[:, 1:]})
    with pytest.raises(reverie.InputError, match=r"--demo-key action\.base=actions\.base"):
        reverie.offline("ppo", "set.h5", max_change=[0.1, 0.3], **QUIET)
    keys = {"action.wrist": "actions.wrist", "action.base": "actions.base"}
    run = reverie.offline("ppo", "set.h5", max_change=[0.1, 0.3], demo_keys=keys, **QUIET)
    assert change_by_key(run) == pytest.approx({"wrist": 0.1, "base": 0.3})


@pytest.mark.parametrize("given", [{}, {"action_mask": True}])
def test_recorded_masks_are_kept_to(recorded, given, capsys):
    run = reverie.resume(reverie.offline("ppo", recorded, **given, **QUIET), updates=2, quiet=True)
    assert "action_mask" not in capsys.readouterr().err
    assert reverie.load(run)([0], greedy=False, action_mask=[1, 0, 0])["grip"] == 0
    assert reverie.evaluate(run, env=Gripper, episodes=2, sample=True).mean_return == 10


def test_they_can_be_left_out(recorded):
    assert (
        reverie.load(reverie.offline("ppo", recorded, action_mask=False, **QUIET)).module.observation_layout.mask
        is None
    )


def test_servo_ticks_are_continuous_and_return_slowly_from_outside_the_data():
    ticks = 2000 + np.int32(10 * WALK).cumsum(0, dtype=np.int32)
    run = reverie.offline(
        "ppo", [{"observations": ticks, "actions": ticks[1:]}], relative_to="observation", max_change=5, **QUIET
    )
    policy = reverie.load(run)
    assert str(policy.module.action_layout) == "action: Box[2] int32"
    assert policy([3000, 1000]).tolist() == [2995, 1005]


@pytest.mark.parametrize(
    ("actions", "kind"), [([[0], [63]], spaces.MultiDiscrete), ([[0], [64]], spaces.Box), ([0, 99], spaces.Discrete)]
)
def test_few_whole_numbers_or_a_lone_one_are_choices(actions, kind):
    episode = {"observations": np.zeros((3, 1)), "actions": np.array(actions)}
    assert type(survey([IN_MEMORY], {}, [episode], None).action_space) is kind


@pytest.mark.parametrize(
    ("name", "column"), [("truncateds", [0, 1, 0, 1]), ("terminateds", [0, 1, 0, 1]), ("episode", [4, 4, 7, 7])]
)
def test_other_names_for_an_episodes_end(name, column):
    steps = {"observations": WALK[:4], "actions": WALK[:4], name: np.array(column)}
    assert survey([IN_MEMORY], {}, [steps], None).episodes == 2


@pytest.mark.parametrize(
    ("column", "key"),
    [("observations.joints", "joints"), ("obs/joints", "joints"), ("observation.joints", "observation.joints")],
)
def test_a_columns_root_is_no_part_of_its_key_or_of_its_inputs_name(column, key):
    np.savez("set.npz", **{column: WALK, "actions": WALK[1:]})
    policy = reverie.load(reverie.offline("ppo", "set.npz", **QUIET))
    assert policy({key: WALK[0]}).shape == (2,)
    assert DeployedPolicy(policy.module).input_names[0] == "observation.joints"


def test_a_stored_policys_key_may_still_have_the_root():
    assert tensor_name("observation", ("observations.joints",)) == "observation.joints"
