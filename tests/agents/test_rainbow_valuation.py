"""A subclass's `q_values` is the only one: in learning, in acting, and wherever its policy goes."""

import numpy as np
import pytest
import torch
from helpers import collect
from subclasses import built, run

import reverie
from reverie.compiler.inputs import as_tensors
from reverie.extend import Rainbow

SEEN = {"vector": np.random.default_rng(0).uniform(-1, 1, (60, 2)).astype(np.float32)}


class MeanOfAtoms(Rainbow):
    def q_values(self, outputs):
        return outputs.mean(-1)


@torch.no_grad()
def means_of_atoms(policy, observations):
    """Also makes sure that the stock valuation would choose otherwise."""
    outputs = policy.network(policy.prepare(as_tensors(observations, "cpu")))
    assert (outputs.mean(-1).argmax(1) != (outputs.softmax(-1) @ policy.support).argmax(1)).any()
    return outputs.mean(-1).numpy()


def test_acting_and_targets_go_by_the_override():
    settings = {"noisy_sigma": 0, "buffer_size": 1000, "batch_size": 60}
    agent, pool = built("rainbow", MeanOfAtoms, settings=settings, num_envs=60, compiled=True)
    collect(agent, pool, 4)
    agent.acting.is_warming_up = False
    for _ in range(3):  # eagerly at first, and then on the tape
        assert np.array_equal(agent.act(SEEN)[:, 0], means_of_atoms(agent.policy, SEEN).argmax(1))
    rows = agent.replay.sample()
    expected = means_of_atoms(agent.policy, rows.next_observation).argmax(1)
    assert np.array_equal(agent.batch_of(rows).next_policy.argmax(1), expected)


@pytest.fixture
def trained():
    return run(MeanOfAtoms, "rainbow", steps=64, noisy=False)


def test_a_loaded_policy_acts_and_inspects_by_it(trained):
    policy = reverie.load(trained.path / "policy.safetensors")
    expected, found = means_of_atoms(policy._module, SEEN), policy.inspect(SEEN["vector"])
    assert np.array_equal(policy.batch(SEEN["vector"]), expected.argmax(1))
    np.testing.assert_allclose(found.q_values, expected, atol=1e-6)
    assert found.return_probabilities is None  # its outputs need not be logits


@pytest.mark.slow
def test_an_exported_policy_acts_by_it(trained):
    session = pytest.importorskip("onnxruntime").InferenceSession(reverie.export(trained, out="model.onnx", quiet=True))
    expected = means_of_atoms(reverie.load(trained)._module, SEEN).argmax(1)
    assert np.array_equal(session.run(["action"], {"observation": SEEN["vector"]})[0], expected)


class Cautious(Rainbow):
    def q_values(self, outputs):
        return outputs.mean(-1) - self.caution * outputs.std(-1)


def test_one_that_reads_an_attribute_of_the_agent_is_refused_by_name_at_the_start():
    class Mine(Cautious):
        def __init__(self, config, setup):
            super().__init__(config, setup)
            self.caution = 0.5

    with pytest.raises(reverie.InputError, match=r"Mine\.q_values depends on self\.caution"):
        built("rainbow", Mine)


def test_an_attribute_of_the_class_will_do_until_the_agent_changes_its_own():
    agent, _ = built("rainbow", type("Mine", (Cautious,), {"caution": 0.5}))
    assert agent.policy.option_values(torch.tensor([[[1.0, 3, 5]]])) == 3 - 0.5 * 2
    agent.caution = 1.0
    with pytest.raises(reverie.InputError, match=r"Mine\.q_values depends on self\.caution"):
        agent.get_state()
