"""What PPO does with demonstrations: it clones them before its first step, or learns from GAIL's reward, or both."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from reverie.agents.components.component import Component
from reverie.agents.components.rewards import RewardModel
from reverie.agents.ppo.cloning import Cloning
from reverie.agents.ppo.gail import GAIL
from reverie.agents.ppo.imitation_config import MOST_CLONING_EPOCHS
from reverie.core.demonstration import Demonstration
from reverie.core.errors import InputError
from reverie.core.seeds import derive_generator
from reverie.core.state import keys
from reverie.memory.demonstrations import DemonstratedSteps

if TYPE_CHECKING:
    from reverie.agents.ppo.algorithm import PPO


class Imitation(Component):
    """In a run without demonstrations, it does nothing."""

    stored_keys = keys("demos", "cloning")

    def __init__(self, agent: "PPO") -> None:
        super().__init__(agent)
        config = agent.config
        epochs = config.cloning_epochs(agent.setup.has_demos)
        self.demos = DemonstratedSteps(config.frame_stack) if agent.setup.has_demos else None
        self.cloning = Cloning(agent, self.demos) if self.demos and epochs else None
        # A clone keeps its statistics: new ones would change what it does.
        agent.rollout.fits_statistics = not self.cloning
        if config.gail:
            agent.require_batch_memory(3 * config.gail_batch_size, 3 * sum(config.gail_hidden_sizes), "gail_batch_size")

    def reward_models(self) -> dict[str, RewardModel]:
        """GAIL, if the config has it."""
        config = self.agent.config
        return {"gail": GAIL(config, self.agent.setup, self.demos)} if self.demos and config.gail else {}

    def take_demonstrations(self, episodes: Sequence[Demonstration]) -> None:
        """Cloning and GAIL share them."""
        assert self.demos
        agent, config = self.agent, self.agent.config
        generator = derive_generator(agent.setup.seed, "demos")  # the same on every rank
        window = (config.demo_start, config.demo_end)
        self.demos.fill(episodes, every=config.demo_every, window=window, generator=generator)
        agent.fit_pixels(self.demos.arrays)
        if self.cloning:
            self.cloning.begin()
        elif not agent.setup.parent:
            agent.policy.actor_head.limit_log_std(config.log_std_init, agent.policy.commands.noise_scale())

    @property
    def needs_pretraining(self) -> bool:
        """Until cloning has had all its epochs."""
        return self.cloning is not None and self.cloning.epoch < self.pretraining_epochs

    @property
    def pretraining_epochs(self) -> int:
        """Those of cloning."""
        return self.cloning.epochs if self.cloning else 0

    def settings_for_updates(self, updates: int) -> dict[str, Any]:
        """Cloning goes by whole epochs."""
        assert self.cloning
        each = math.ceil(len(self.cloning.split()[0]) / self.agent.config.bc_batch_size)
        epochs = min(math.ceil(updates / each), MOST_CLONING_EPOCHS)
        if epochs < self.cloning.epoch:
            raise InputError(
                f"updates is the run's new total, so it must be at least {self.cloning.epoch * each}, got {updates}."
            )
        return {"bc_epochs": epochs}

    def pretrain(self) -> dict[str, float]:
        """One epoch of cloning."""
        assert self.cloning
        return self.cloning.train_epoch()

    def actors_share_of_rate(self) -> float:
        """A fresh critic's advantages are noise that would undo a clone. So the actor waits, then learns slowly."""
        config = self.agent.config
        if not self.cloning:
            return 1.0
        return float(config.bc_rate_factor * (self.agent.rollout.steps_before >= config.bc_critic_steps))
