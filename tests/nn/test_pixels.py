import shutil

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import SMALL, assert_same_run, drop_checkpoints_after, layout_of, train
from toy_envs import Match

import reverie
from reverie.nn.pixels import PixelRanges, PixelScale


class Faint(Match):
    """The cue is a 2 among 1s, in bytes."""

    def __init__(self, **options):
        super().__init__(image=(7, 7, 3), **options)

    def show(self, cue):
        return 1 + super().show(cue) // 255


@pytest.mark.parametrize(
    ("high", "batches", "values", "expected"),
    [
        (255, [[1, 1]], [0, 51], [0, 0.2]),  # nothing to stretch yet
        (255, [[1, 2], [3, 3]], [1, 2], [0, 0.5]),
        (255, [[1, 2], [0, 200], [7, 8]], [0, 51], [0, 0.2]),  # no longer faint
        (np.inf, [[5, 5.1]], [5, 5.1], [0, 1]),
    ],
)
def test_a_picture_is_stretched_for_as_long_as_it_is_faint(high, batches, values, expected):
    (image,) = layout_of(spaces.Box(0, high, (3, 8, 8), np.float32)).images
    ranges, scale = PixelRanges([image]), PixelScale(image)
    for batch in batches:
        ranges.fit({image.key: np.float32(batch)}, [scale], lambda tensor: [tensor])
    assert scale(torch.tensor(values)).tolist() == pytest.approx(expected, abs=1e-4)


def test_rainbow_learns_from_a_faint_grid():
    run = reverie.train("rainbow", Faint, steps=1200, learning_starts=200, learning_rate=2e-3, quiet=True)
    assert reverie.evaluate(run, episodes=20).mean_return == 1


@pytest.mark.slow
@pytest.mark.parametrize("agent", SMALL)
def test_every_agent_stretches_it_saves_that_and_resumes_exactly(agent):
    run = train(Faint, "whole", agent, steps=128, checkpoint_every=100)
    scales = [layer for layer in reverie.load(run)._module.modules() if isinstance(layer, PixelScale)]
    assert {(scale(torch.tensor(2)) - scale(torch.tensor(1))).item() for scale in scales} == {1}
    drop_checkpoints_after(shutil.copytree(run, "broken"), 100)
    assert_same_run(run, reverie.resume("broken", quiet=True))
