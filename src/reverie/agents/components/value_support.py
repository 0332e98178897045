"""A distributional critic's support, in units of return: derived from the warm-up's rewards, and widened as needed."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from reverie.agents.components.component import Component, Step
from reverie.agents.components.plans import PlannedBatch, Reaction
from reverie.agents.components.replay import Replay
from reverie.agents.components.support_range import AtomMap, EdgeWatch, RewardSurvey, logits_of_no_return, widened
from reverie.compiler.inputs import Outputs
from reverie.core.demonstration import Demonstration
from reverie.core.state import keys
from reverie.maths.categorical import overshoot
from reverie.nn.encoders import Tensors

if TYPE_CHECKING:
    from reverie.agents.base import Algorithm


class ValueSupport(Component):
    """Keeps the policy's buffer `support`, for a config with `gamma`, `v_min` and `v_max`."""

    stored_keys = keys("survey", "edge_watch")

    def __init__(
        self, agent: "Algorithm", replay: Replay, critics: Callable[[], Sequence[nn.Module]], *, is_logged: bool = True
    ) -> None:
        """`critics` gives the networks whose outputs are logits over it, target copies included."""
        super().__init__(agent)
        self.metric_names = ("v_min", "v_max") if is_logged else ()
        self.replay = replay
        self.critics = critics
        self.survey = RewardSurvey()
        self.edge_watch = EdgeWatch()

    def take_demonstrations(self, episodes: Sequence[Demonstration]) -> None:
        """Surveys their rewards."""
        for episode in episodes:
            is_last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
            self.survey.add(episode.rewards, episode.rewards, is_last & episode.terminated)

    def store(self, step: Step) -> None:
        """Surveys the rewards, until learning starts."""
        if self.replay.clock.has_started:
            return
        idle = step.transition.idle
        is_step: Any = slice(None) if idle is None else ~idle
        if len(step.reward[is_step]):
            self.survey.add(step.reward[is_step], step.task_reward[is_step], step.transition.terminated[is_step])

    def store_stretch(self, steps: Step) -> None:
        """No stretch comes before learning starts."""

    def start_learning(self) -> None:
        """Derives the support, from all ranks' rewards. An inherited critic keeps the one that it has learned on."""
        config, setup = self.agent.config, self.agent.setup
        if setup.inherits:
            return
        if self.replay.hindsight:
            # As common as the real steps' rewards, since most rows are relabelled.
            rewards, terminated = (
                np.full(max(self.survey.count, 1), each) for each in self.replay.hindsight.at_a_goal()
            )
            self.survey.add(rewards, rewards, terminated)
        survey = RewardSurvey()
        for part in setup.ranks.gather(self.survey):
            survey.merge(part)
        support = self.agent.policy.support
        support.copy_(torch.linspace(*survey.support(config.gamma, config.v_min, config.v_max), len(support)))

    def start_at_no_return(self) -> None:
        """Even logits stand for the middle of the support. Where that is a loss, untried actions would look bad for
        good, so this has the critics of a derived support start at a return of 0, as a plain DQN does.
        """
        config, support = self.agent.config, self.agent.policy.support
        if self.agent.setup.inherits or config.v_min is not None or config.v_max is not None or support.mean() >= 0:
            return
        for *_, last in self._logit_layers():
            # With dueling that is the value stream's, as the advantages' mean is taken away.
            if last.bias is not None:
                last.bias.data.view(-1, len(support)).add_(logits_of_no_return(support))

    def overshoot(self, mean_targets: Tensor | None) -> Tensors:
        """For a traced update to return: how far any rank's targets pass each end."""
        config = self.agent.config
        if mean_targets is None or (config.v_min is not None and config.v_max is not None):
            return {}
        everyone = self.agent.setup.ranks.stack(overshoot(mean_targets, self.agent.policy.support))
        return {"overshoot": functools.reduce(torch.maximum, everyone)}

    def follow(self, results: Outputs) -> None:
        """Widens the support if that update's targets passed it, or warns if they pile up at an end that was given."""
        config = self.agent.config
        below, above = results["overshoot"].tolist() if "overshoot" in results else (0, 0)
        below, above = below * (config.v_min is None), above * (config.v_max is None)
        if below or above:
            self.widen(*widened(*self.ends(), below, above))
        else:
            self.edge_watch.add(float(results.get("edge_share", 0)), self.ends, self.agent.setup.warn)

    def _plan_follow(self, results: Outputs, batch: PlannedBatch) -> Reaction:
        """Only the last update of a stretch may widen the support."""
        config, passed = self.agent.config, results.get("overshoot")
        free = [end for end, given in enumerate((config.v_min, config.v_max)) if given is None]
        alarms = [] if passed is None else [passed[end : end + 1] for end in free]
        return Reaction(alarms=alarms, later=self.follow, kept=[*results.keys() & {"overshoot", "edge_share"}])

    def _logit_layers(self) -> list[list[nn.Linear]]:
        """Each critic's last layers, one for each stream. Empty if a subclass has replaced them."""
        critics: Any = self.critics()
        found = [critic.logit_layers() for critic in critics if hasattr(critic, "logit_layers")]
        atoms = len(self.agent.policy.support)
        are_known = all(
            isinstance(layer, nn.Linear) and layer.out_features % atoms == 0 for layers in found for layer in layers
        )
        return found if are_known else []

    def widen(self, low: float, high: float) -> None:
        """Moves the logit layers' weights with the atoms, so that predicted returns stay near where they were.

        Where a subclass has replaced those layers, its returns are stretched with the support. That keeps its policy.
        """
        support = self.agent.policy.support
        wider = torch.linspace(low, high, len(support)).to(support)
        atom_map = AtomMap(support, wider)
        support.copy_(wider)
        layers = [layer for layers in self._logit_layers() for layer in layers]
        optimisers = self.agent.descent().optimisers if layers else ()
        for name, parameter in (each for layer in layers for each in layer.named_parameters()):
            atom_map.apply(parameter, is_bias=name == "bias")
            for kept in (each for optimiser in optimisers for each in optimiser.state.get(parameter, {}).values()):
                if isinstance(kept, Tensor) and kept.shape == parameter.shape:
                    atom_map.apply(kept)

    def ends(self) -> tuple[float, float]:
        """The lowest and the highest atom."""
        support = self.agent.policy.support
        return float(support[0]), float(support[-1])

    def take_metrics(self) -> dict[str, float]:
        """Its ends, once they are known."""
        if not (self.replay.clock.has_started and self.metric_names):
            return {}
        return dict(zip(self.metric_names, self.ends(), strict=True))
