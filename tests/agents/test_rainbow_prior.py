"""A softmax prior that the caller gives."""

import numpy as np
import pytest
import torch
from explorations import chosen_by, strategy
from helpers import cli

import reverie


def exploration(kind):
    return strategy(kind, softmax_prior=[6, 3, 1], softmax_beta_start=2, mirl_prior_rate=0)


@pytest.mark.parametrize(
    ("q_values", "ratios"),
    [([0, 0, 0], [1 / 3 / 0.6, 1 / 3 / 0.3, 1 / 3 / 0.1]), ([-np.inf, 0, 0], [np.nan, 0.5 / 0.75, 0.5 / 0.25])],
)
def test_softmax_pays_for_leaving_the_prior(q_values, ratios):
    chosen, penalties = chosen_by(exploration("softmax"), np.tile(q_values, (200, 1)), 0)
    np.testing.assert_allclose(penalties, np.log(ratios)[chosen] / 2)


def test_mirl_starts_from_the_prior():
    np.testing.assert_allclose(exploration("mirl").probabilities(torch.zeros(1, 3), 2), [[0.6, 0.3, 0.1]])


def test_a_prior_is_a_flag_that_is_stored_and_checked(capsys):
    words = ["train", "rainbow", "CartPole-v1", "--steps", 4, "--exploration", "softmax", "--softmax-prior"]
    assert cli(capsys, *words, 0.25, 0.75, "--out", "run")[0] == 0
    assert reverie.load("run")._module.config.softmax_prior == (0.25, 0.75)
    assert "each of the 2 actions" in cli(capsys, *words, 1, 1, 1)[2]
    assert "greater than 0" in cli(capsys, *words, 1, 0)[2]
    assert "needs exploration" in cli(capsys, *words[:3], "--softmax-prior", 1, 1)[2]
