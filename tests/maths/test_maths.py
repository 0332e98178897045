import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reverie.maths.returns import explained_variance, gae
from reverie.maths.schedules import schedule_factor


def test_gae_bootstraps_at_a_time_limit_but_not_at_termination():
    advantage = gae(
        reward=np.array([[1.0], [2.0], [4.0], [3.0]]),
        value=np.array([[1.0], [2.0], [1.0], [5.0]]),
        next_value=np.array([[2.0], [10.0], [100.0], [6.0]]),
        terminated=np.array([[0], [0], [1], [0]], bool),
        truncated=np.array([[0], [1], [0], [0]], bool),
        gamma=0.5,
        gae_lambda=0.5,
    )
    assert advantage[:, 0].tolist() == [
        2.25,  # (1 + 0.5*2 - 1) + 0.25*5
        5.0,  # time limit: 2 + 0.5*10 - 2
        3.0,  # terminal: 4 - 1
        1.0,  # the rollout ends: 3 + 0.5*6 - 5
    ]


@given(seed=st.integers(0, 1000), gamma=st.floats(0, 1), gae_lambda=st.sampled_from([0, 0.3, 0.95, 1]))
def test_gae_equals_the_explicit_double_sum(seed, gamma, gae_lambda):
    generator = np.random.default_rng(seed)
    reward, value, next_value = generator.normal(size=(3, 9, 2))
    terminated, truncated = generator.random((2, 9, 2)) < 0.15
    expected = np.zeros((9, 2))
    for start, env in np.ndindex(9, 2):
        for t in range(start, 9):
            td_error = reward[t, env] + (0 if terminated[t, env] else gamma * next_value[t, env]) - value[t, env]
            expected[start, env] += (gamma * gae_lambda) ** (t - start) * td_error
            if terminated[t, env] or truncated[t, env]:
                break
    found = gae(reward, value, next_value, terminated, truncated, gamma=gamma, gae_lambda=gae_lambda)
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_explained_variance():
    target = np.array([0.0, 2.0, 4.0])
    assert explained_variance(target + 7, target) == 1
    assert explained_variance(target / 2, target) == pytest.approx(0.75)  # half is left: 1 - 0.5²
    assert explained_variance(target, np.ones(3)) == 0


def test_schedules():
    points = [0, 0.19, 0.2, 0.5, 0.99]
    assert [schedule_factor("constant", point) for point in points] == [1] * 5
    assert [schedule_factor("linear", point) for point in points] == pytest.approx([1, 0.81, 0.8, 0.5, 0.01])
    assert [schedule_factor("step", point) for point in points] == [1, 1, 0.5, 0.25, 0.0625]
