"""STORM's world model."""

import torch
from torch import Tensor, nn

from reverie.agents.storm.codec import Codec
from reverie.agents.storm.config import STORMConfig
from reverie.agents.storm.layers import LatentLinear, Latents, blocks, zeroed_linear
from reverie.agents.storm.transformer import Transformer
from reverie.core.actions import ActionLayout
from reverie.core.observations import ObservationLayout
from reverie.maths import two_hot
from reverie.nn.layers import ActionFeatures


class WorldModel(nn.Module):
    """A summary is the transformer's output for step t: it predicts that step's outcome, and the next latent."""

    def __init__(self, config: STORMConfig, observations: ObservationLayout, actions: ActionLayout) -> None:
        super().__init__()
        self.config = config
        self.latents = Latents(config)
        width, sizes = config.width, config.hidden_sizes
        self.codec = Codec(config, observations)
        self.action_features = ActionFeatures(actions)
        self.token_entry = LatentLinear(self.latents, self.action_features.size, width)
        self.token_rest = nn.Sequential(
            nn.LayerNorm(width), nn.ReLU(inplace=True), nn.Linear(width, width, bias=False), nn.LayerNorm(width)
        )
        self.transformer = Transformer(config)
        self.start = nn.Parameter(torch.randn(width))  # the summary of no steps at all
        self.prior = nn.Linear(width, self.latents.size)
        self.reward = nn.Sequential(*blocks(width, sizes), zeroed_linear(sizes[-1], config.n_bins))
        self.termination = nn.Sequential(*blocks(width, sizes), nn.Linear(sizes[-1], 1))
        self.recall = nn.Linear(width, self.latents.size) if config.recall_weight else None

    def tokens(self, latent: Tensor, actions: Tensor) -> Tensor:
        """The transformer's input for each latent, with the action that was taken there."""
        return self.token_rest(self.token_entry(latent, self.config.action_gain * self.action_features(actions)))

    def outcomes(self, summary: Tensor) -> tuple[Tensor, Tensor]:
        """The reward, and the chance that the episode goes on."""
        ending = self.termination(summary).squeeze(-1).float()
        going_on = (-ending).sigmoid() if self.config.soft_termination else (ending <= 0).float()
        return two_hot.decode(self.reward(summary)), going_on
