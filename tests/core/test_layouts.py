"""Observations and actions in the one form that agents see."""

import numpy as np
import pytest
from gymnasium import spaces
from helpers import plain
from hypothesis import given
from hypothesis import strategies as st

from reverie.core.actions import ActionLayout
from reverie.core.observations import BadObservation, ObservationLayout


def encode(space, observation):
    layout = ObservationLayout(plain(space))
    out = layout.zeros()
    layout.write(observation, out)
    return out


def test_minus_one_and_one_are_the_ends_of_a_range():
    space = spaces.Box(np.array([10, 0, -np.inf, -3e38]), np.array([18, np.inf, np.inf, 3e38]), dtype=np.float64)
    decode = ActionLayout(plain(space)).decode
    assert decode(np.full(4, -1, np.float32)).tolist() == [10, 0, -1, -1]
    assert decode(np.full(4, 1, np.float32)).tolist() == [18, 2, 1, 1]


def test_vector_parts_are_packed_in_key_order_with_discrete_ones_one_hot():
    parts = [("z", spaces.Box(0, 9, (2, 1))), ("k", spaces.Discrete(3, start=-1)), ("m", spaces.MultiDiscrete([2, 2]))]
    observation = {"z": [[7], [8]], "k": 1, "m": np.array([1, 0])}
    for order in (parts, parts[::-1]):
        assert encode(spaces.Dict(order), observation)["vector"].tolist() == [0, 0, 1, 0, 1, 1, 0, 7, 8]


def test_an_image_reads_the_same_in_either_channel_order():
    image = np.random.default_rng(0).integers(256, size=(3, 12, 20), dtype=np.uint8)
    for given_as in (image, image.transpose(1, 2, 0)):
        assert np.array_equal(encode(spaces.Box(0, 255, given_as.shape, np.uint8), given_as)["image0"], image)


@given(st.lists(st.floats(), min_size=3, max_size=3))
def test_the_short_cut_for_small_boxes_agrees_with_the_general_writer(values):
    layout, results = ObservationLayout(plain(spaces.Box(-1, 1, (3,)))), []
    for write in (layout.write, layout.write_any):
        out = layout.zeros()
        try:
            write(np.array(values), out)
            results.append(out["vector"].tolist())
        except BadObservation as error:
            results.append(str(error))
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("observation", "message"),
    [({"k": 3}, r"observation\['k'\] is 3, outside"), ({"k": 0.5}, "outside"), ({}, r"observation\['k'\] is missing")],
)
def test_a_bad_part_is_named(observation, message):
    with pytest.raises(BadObservation, match=message):
        encode(spaces.Dict(k=spaces.Discrete(3)), observation)
