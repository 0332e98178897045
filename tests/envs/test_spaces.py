"""Every fixed-size space works, for observations and for actions."""

import json
import tempfile

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from helpers import SMALL, layout_of, plain, read_demos, train
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_envs import Sampled

import reverie
from reverie.core.actions import ActionLayout
from reverie.core.observations import ObservationLayout
from reverie.core.spaces import space_from_json, space_to_json

SHAPES = st.sampled_from([(), (1,), (3,), (2, 3), (2, 1, 2)])
FLOAT_BOUNDS = [(-1, 1), (0.1, 0.7), (-300, 2), (3, 3), (-np.inf, np.inf), (0.3, np.inf), (-np.inf, -7.1)]


@st.composite
def boxes(draw):
    shape = draw(SHAPES)
    dtype = draw(st.sampled_from([np.float16, np.float32, np.float64, np.int8, np.uint8, np.int32, np.int64, np.bool_]))
    if np.dtype(dtype).kind == "f":
        options = FLOAT_BOUNDS
    elif dtype is np.bool_:
        options = [(0, 1)]
    else:
        options = [(0, 1), (3, 9), (5, 5), (1, 120), (np.iinfo(dtype).min // 2, np.iinfo(dtype).max // 2)]
    size = int(np.prod(shape))
    low, high = np.array(draw(st.lists(st.sampled_from(options), min_size=size, max_size=size)), dtype).T
    if dtype is np.bool_:
        return spaces.Box(0, 1, shape, dtype)
    return spaces.Box(low.reshape(shape), high.reshape(shape), shape, dtype)


CHOICES = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3)),
    st.builds(lambda start: spaces.MultiDiscrete([[2, 3], [4, 1]], start=np.full((2, 2), start)), st.integers(-2, 2)),
    st.builds(spaces.MultiBinary, st.sampled_from([1, 3, [2, 2]])),
)
LEAVES = boxes() | CHOICES
IMAGES = st.builds(
    lambda shape, kind: spaces.Box(kind[0], kind[1], shape, kind[2]),
    st.sampled_from([(5, 5, 1), (3, 9, 17), (20, 16, 4), (16, 16), (37, 50, 3), (2, 8, 8, 3), (6, 140, 2)]),
    st.sampled_from([(0, 255, np.uint8), (0, 1, np.bool_), (-1, 1, np.float64), (-np.inf, np.inf, np.float32)]),
)
COMPILED = st.booleans()  # tracing takes most of so short a run's time


def nested(leaves):
    def groups(parts):
        keys = st.sampled_from(["a", "a.b", "a/b", "b", "vector", "", "ü"])
        dicts = st.dictionaries(keys, parts, min_size=1, max_size=3)
        return dicts.map(spaces.Dict) | st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple)

    return st.recursive(leaves, groups, max_leaves=4)


def encode(space, observation):
    layout = ObservationLayout(plain(space))
    out = layout.zeros()
    layout.write(observation, out)
    return out


@settings(max_examples=200)
@given(nested(LEAVES), st.sampled_from([0, 0.3, 1, 1e4, 3e38]))
def test_actions_always_lie_in_their_space(space, scale):
    layout = ActionLayout(space_from_json(json.loads(json.dumps(space_to_json(plain(space))))))
    for row in layout.random(np.random.default_rng(0), 5):
        row[len(layout.choices) :] = np.sign(row[len(layout.choices) :]) * scale
        assert space.contains(layout.decode(row))


@pytest.mark.slow
@settings(max_examples=12)
@given(nested(LEAVES | IMAGES), nested(LEAVES), st.sampled_from(["gaussian", "tanh"]), COMPILED)
def test_ppo_trains_and_acts_in_any_spaces(observation_space, action_space, distribution, compiled):
    is_continuous = ActionLayout(plain(action_space)).continuous_size
    options = {"steps": 32, "distribution": distribution if is_continuous else ..., "compiled": compiled}
    with tempfile.TemporaryDirectory() as out:
        run = train(lambda: Sampled(observation_space, action_space), out, **options)
        policy = reverie.load(run)
    for greedy in (True, False):
        assert action_space.contains(policy(observation_space.sample(), greedy=greedy))


@pytest.mark.slow
@settings(max_examples=10)
@given(nested(LEAVES | IMAGES), st.lists(CHOICES, min_size=1, max_size=2).map(spaces.Tuple), st.booleans(), COMPILED)
def test_rainbow_trains_and_acts_in_any_spaces(observation_space, action_space, rnd, compiled):
    options = {"steps": 50, "rnd": rnd, "frame_stack": 2, "compiled": compiled}
    with tempfile.TemporaryDirectory() as out:
        run = train(lambda: Sampled(observation_space, action_space), out, "rainbow", **options)
        assert action_space.contains(reverie.load(run)(observation_space.sample()))


@pytest.mark.slow
@settings(max_examples=7)
@given(nested(LEAVES | IMAGES), nested(boxes().filter(lambda box: box.dtype.kind == "f")), COMPILED)
def test_cqn_trains_and_acts_in_any_spaces(observation_space, action_space, compiled):
    options = {"steps": 56, "frame_stack": 2, "compiled": compiled}
    with tempfile.TemporaryDirectory() as out:
        run = train(lambda: Sampled(observation_space, action_space), out, "cqn", **options)
        assert action_space.contains(reverie.load(run)(observation_space.sample()))


@settings(max_examples=40)
@given(nested(LEAVES | IMAGES), nested(LEAVES))
def test_recorded_episodes_read_back_as_the_agent_would_have_seen_them(observation_space, action_space):
    pytest.importorskip("minari")
    seen, layouts = [], (layout_of(observation_space), ActionLayout(plain(action_space)))
    rows = layouts[1].random(np.random.default_rng(0), 3)

    def scripted(observation):
        seen.append(encode(observation_space, observation))
        return layouts[1].decode(rows[len(seen) - 1])

    with tempfile.TemporaryDirectory() as out:
        reverie.record(scripted, env=lambda: Sampled(observation_space, action_space), episodes=1, out=out, quiet=True)
        (episode,) = read_demos(out, observation_space, action_space)
    for key, frames in episode.observations.items():
        assert np.array_equal(frames[:3], [step[key] for step in seen])
    for read, given_row in zip(episode.actions, rows, strict=True):
        assert data_equivalence(layouts[1].decode(read), layouts[1].decode(given_row))


@pytest.mark.parametrize("agent", SMALL)
@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Dict(a=spaces.Tuple([spaces.Graph(spaces.Discrete(2), None)])), r"observation\['a'\]\[0\] is a Graph"),
        (spaces.Text(5), "observation is a Text"),
        (spaces.Dict(a=spaces.Text(5)), "holds no numbers"),
        (spaces.Discrete(10**12), "the limit is 1,000,000"),
    ],
)
def test_an_unsupported_space_is_refused_by_key_and_type(agent, space, message):
    with pytest.raises(reverie.InputError, match=message):
        train(lambda: Sampled(space, spaces.Discrete(2)), "run", agent)


def test_the_encoder_of_each_key_is_printed(capsys):
    space = spaces.Dict(
        wrist=spaces.Box(0, 255, (240, 320, 3), np.uint8),
        map=spaces.Box(0, 1, (4, 9, 9), np.bool_),
        mode=spaces.Discrete(3),
        order=spaces.Text(9),
    )
    train(lambda: Sampled(space, spaces.Discrete(2)), "run", steps=32, quiet=False)
    printed = capsys.readouterr().out
    assert "['wrist']: Box[240, 320, 3] uint8 -> channels last, averaged over 2x3 pixels, nature CNN" in printed
    assert "['map']: Box[4, 9, 9] bool -> channels first, grid CNN" in printed
    assert "['mode']: Discrete(3) -> one-hot, MLP" in printed
    assert "['order'] is text, and is left out" in printed
