"""The world model and its losses. Row t holds an observation, the action taken there, and what that action paid."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from reverie.agents.storm.codec import Codec
from reverie.agents.storm.config import STORMConfig
from reverie.agents.storm.layers import LatentLinear, Latents, blocks, zeroed_linear
from reverie.agents.storm.transformer import Transformer
from reverie.core.actions import ActionLayout
from reverie.core.observations import ObservationLayout
from reverie.maths import two_hot
from reverie.nn.encoders import Tensors
from reverie.nn.layers import ActionFeatures


class WorldLosses(NamedTuple):
    world_loss: Tensor
    reconstruction_loss: Tensor
    reward_loss: Tensor
    termination_loss: Tensor
    dynamics_loss: Tensor
    representation_loss: Tensor
    kl: Tensor  # before the free bits


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)


def balanced_kl(posterior: Tensor, prior: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The mean KL(posterior ‖ prior) twice: with a gradient for the prior only, and for the posterior only."""
    log_posterior, log_prior = posterior.log(), prior.log()
    dynamics = (posterior.detach() * (log_posterior.detach() - log_prior)).sum((-2, -1))
    representation = (posterior * (log_posterior - log_prior.detach())).sum((-2, -1))
    return masked_mean(dynamics, mask), masked_mean(representation, mask)


class WorldModel(nn.Module):
    """A summary is the transformer's output for step t: it predicts that step's outcome, and the next latent."""

    def __init__(self, config: STORMConfig, observations: ObservationLayout, actions: ActionLayout) -> None:
        super().__init__()
        self.config, self.latents, width, sizes = config, Latents(config), config.width, config.hidden_sizes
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

    def tokens(self, latent: Tensor, actions: Tensor) -> Tensor:
        return self.token_rest(self.token_entry(latent, self.action_features(actions)))

    def outcomes(self, summary: Tensor) -> tuple[Tensor, Tensor]:
        """The reward, and the chance that the episode goes on."""
        ending = self.termination(summary).squeeze(-1).float()
        going_on = (-ending).sigmoid() if self.config.soft_termination else (ending <= 0).float()
        return two_hot.decode(self.reward(summary)), going_on

    def losses(self, windows: Tensors, uniform: Tensor) -> WorldLosses:
        """`windows` has the fields of `Windows`, with the observations' keys among them."""
        config, latents, has_step, shape = self.config, self.latents, windows["has_step"], windows["positions"].shape
        prepared = self.codec.prepare({key: windows[key].flatten(0, 1) for key in self.codec.layout.arrays})
        posterior = latents.probabilities(self.codec.encode(prepared)).unflatten(0, shape)
        latent = latents.straight_through(posterior, uniform)
        reconstruction = self.codec.reconstruction_loss(latent.flatten(0, 1), prepared)

        summary = self.transformer(self.tokens(latent, windows["actions"]), windows["positions"])
        reward = masked_mean(
            two_hot.cross_entropy(self.reward(summary), windows["rewards"][..., None])[..., 0], has_step
        )
        ending = nn.functional.binary_cross_entropy_with_logits(
            self.termination(summary)[..., 0].float(), windows["terminated"].float(), reduction="none"
        )
        termination = masked_mean(ending, has_step)

        before = torch.where(windows["is_first"][..., None], self.start, summary.roll(1, 1))
        is_predicted = windows["is_first"] | (windows["positions"] > 0)
        kls = balanced_kl(posterior, latents.probabilities(self.prior(before)), is_predicted)
        dynamics, representation = (kl.clamp(min=config.free_bits) for kl in kls)
        total = reconstruction + reward + termination
        total = total + config.dynamics_weight * dynamics + config.representation_weight * representation
        return WorldLosses(total, reconstruction, reward, termination, dynamics, representation, kls[0])
