"""SAC's acting: a draw from the policy."""

import numpy as np
import torch

from reverie.agents.actor import Decision
from reverie.agents.continuous import ContinuousActor
from reverie.agents.sac.networks import SACPolicy, squashed_sample
from reverie.compiler.inputs import prefixed, under
from reverie.core.errors import diverged
from reverie.core.observations import Observations
from reverie.nn.encoders import Tensors


class SACActor(ContinuousActor):
    """Uniform in the warm-up."""

    policy: SACPolicy

    @torch.no_grad()
    def step(self, inputs: Tensors) -> Tensors:
        """See `Actor`."""
        outputs = self.policy.actor(self.policy.features(under("now", inputs)))
        actions = squashed_sample(outputs, inputs["noise"])[0]
        return {"stored": actions, "rows": self.policy.to_rows(actions)}

    def decide(self, inputs: Observations) -> Decision:
        """See `Actor`. An agent that warms up has the whole range."""
        if self.is_warming_up:
            actions = self.setup.actions.random(self.generator, self.setup.num_envs)
            return Decision(inputs, actions, {"stored": actions})
        noise = self.generator.standard_normal((self.setup.num_envs, self.setup.actions.size), np.float32)
        found = self.choose(prefixed("now", inputs) | {"noise": noise})
        if not np.isfinite(found["rows"]).all():
            raise diverged("an action")
        return Decision(inputs, found["rows"], {"stored": found["stored"]})

    def stored(self, rows: np.ndarray, *, demonstrated: bool) -> np.ndarray:
        """See `ContinuousActor`."""
        return self.policy.from_rows(torch.from_numpy(rows).to(self.setup.device)).cpu().numpy()
