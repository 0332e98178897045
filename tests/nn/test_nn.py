import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import plain
from torch import nn

from reverie.core.actions import ActionLayout
from reverie.nn.augmentation import centre_crop, random_crop
from reverie.nn.distributions import ActionHead, draw_noise, tanh_log_slope
from reverie.nn.normalizers import ObservationNormalizer, RunningMoments


def head_for(space, **options):
    layout = ActionLayout(plain(space))
    torch.manual_seed(0)
    return layout, ActionHead(
        3, layout, **({"squash": False, "state_dependent_std": False, "log_std_init": -0.3} | options)
    )


@torch.no_grad()
def test_mixed_distribution_matches_torchs_own_and_samples_at_its_probabilities():
    layout, head = head_for(spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([2, 4])]))
    features = torch.tensor([[1.0, -2, 0.5]]).expand(40_000, 3)
    distribution = head(features)
    rows = distribution.sample(torch.from_numpy(draw_noise(np.random.default_rng(0), layout, 40_000)))
    first, second, mean = head.linear(features).split([2, 4, 2], dim=1)
    choices = [torch.distributions.Categorical(logits=logits) for logits in (first, second)]
    normal = torch.distributions.Normal(mean, np.exp(-0.3))
    log_prob = choices[0].log_prob(rows[:, 0]) + choices[1].log_prob(rows[:, 1]) + normal.log_prob(rows[:, 2:]).sum(1)
    torch.testing.assert_close(distribution.log_prob(rows), log_prob)
    torch.testing.assert_close(distribution.entropy(), sum(c.entropy() for c in choices) + normal.entropy().sum(1))
    torch.testing.assert_close(rows[:, 1].long().bincount() / 40_000, choices[1].probs[0], atol=0.01, rtol=0)
    torch.testing.assert_close(rows[:, 2:].std(0), normal.stddev[0], atol=0.01, rtol=0)


@torch.no_grad()
@pytest.mark.parametrize("state_dependent_std", [False, True])
def test_squashed_density_integrates_to_one_and_stays_finite(state_dependent_std):
    _, head = head_for(spaces.Box(-1, 1, (1,)), squash=True, state_dependent_std=state_dependent_std)
    nn.init.zeros_(head.linear.bias)
    raw = torch.linspace(-20, 20, 20_001)[:, None]
    distribution = head(torch.zeros(len(raw), 3))
    log_density = distribution.log_prob(raw) - tanh_log_slope(raw)[:, 0]
    assert distribution.log_std[0].item() == pytest.approx(-0.3, abs=1e-5)
    assert log_density.isfinite().all()
    assert torch.trapezoid(log_density.exp(), distribution.squash(raw)[:, 0]).item() == pytest.approx(1, abs=1e-3)


def test_running_moments_equal_those_of_all_rows_even_far_from_zero():
    rows = 1e9 + torch.randn(100, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    moments = RunningMoments(3)
    for part in rows.split([1, 60, 39]):
        moments.update(part)
    torch.testing.assert_close(moments.mean, rows.mean(0))
    torch.testing.assert_close(moments.variance, rows.var(0, correction=0), rtol=1e-5, atol=0)


def test_observations_are_standardised_and_clipped():
    normalizer = ObservationNormalizer(2, enabled=True)
    normalizer.update(torch.tensor([[1.0, 5], [5, 5]]))
    assert normalizer(torch.tensor([[7.0, 5], [-100, 6]])).tolist() == [[2, 0], [-10, 10]]


def test_crops_take_the_stated_window():
    images = torch.arange(2 * 3 * 6 * 8).reshape(2, 3, 6, 8)
    cropped = random_crop(images, 4, torch.tensor([[0.0, 0.999], [0.5, 0.2]]))
    assert torch.equal(cropped, torch.stack([images[0, :, 0:4, 4:8], images[1, :, 1:5, 1:5]]))
    assert torch.equal(centre_crop(images, 4), images[:, :, 1:5, 2:6])


def test_a_feature_that_hardly_moves_is_divided_by_the_least_spread():
    normalizer = ObservationNormalizer(2, enabled=True, least_spread=0.02)
    normalizer.update(torch.tensor([[-1e-4, -3.0], [1e-4, 3.0]]))
    assert normalizer(torch.tensor([0.01, 6.0])).tolist() == pytest.approx([0.5, 2])


def test_a_feature_that_is_mostly_zero_keeps_its_own_size_however_rare_it_is():
    steps = torch.arange(1000)
    rows = torch.stack([steps + 1.0, 50.0 * (steps < 10), 0.01 * (steps < 100), torch.zeros(1000)], 1)
    plain, sparing = (ObservationNormalizer(4, enabled=True, keep_sparse_small=each) for each in (False, True))
    for normalizer in (plain, sparing):
        for part in rows.split(300):
            normalizer.update(part)
    assert plain(rows).amax(0).tolist() == pytest.approx([1.73, 9.95, 3, 0], abs=0.01)
    assert sparing(rows).amax(0).tolist() == pytest.approx([1.73, 0.995, 0.949, 0], abs=0.01)
