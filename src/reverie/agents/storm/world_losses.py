"""What STORM's world model is trained on, and the terms of its loss that teach it the next latent."""

from dataclasses import dataclass

from torch import Tensor

from reverie.agents.components.batch import LossBatch
from reverie.agents.storm.transformer import visible
from reverie.agents.storm.world_model import LatentWorld, ObservedWorld
from reverie.nn.encoders import Tensors


@dataclass(kw_only=True)
class WorldBatch(LossBatch):
    """Windows of real steps. Row t holds an observation, the action taken there, and what that action paid.

    Tensors are [windows, length] unless they say otherwise. A window may hold stretches of several episodes.
    """

    observation: Tensors  # prepared, as [windows × length, ...]: what the decoder should give back
    action: Tensor  # [windows, length, action size]
    reward: Tensor
    terminated: Tensor
    has_step: Tensor  # False where an observation is its episode's last, and the three above mean nothing
    is_predicted: Tensor  # whether the steps before an observation are known
    positions: Tensor  # how many earlier rows of its episode the window holds
    # The model's, with gradients.
    posterior: Tensor | None  # [windows, length, variables, classes]; None where it predicts observations
    prior: Tensor | None  # likewise
    latent: Tensor  # [windows, length, size]: a one-hot sample of the posterior, or the observation
    summary: Tensor  # [windows, length, width]: the transformer's output, which predicts the step's outcome


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Over the places where `mask` holds."""
    return (values * mask).sum() / mask.sum().clamp(min=1)


def balanced_kl(posterior: Tensor, prior: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The mean KL(posterior ‖ prior) twice: with a gradient for the prior only, and for the posterior only."""
    log_posterior, log_prior = posterior.log(), prior.log()
    dynamics = (posterior.detach() * (log_posterior.detach() - log_prior)).sum((-2, -1))
    representation = (posterior * (log_posterior - log_prior.detach())).sum((-2, -1))
    return masked_mean(dynamics, mask), masked_mean(representation, mask)


def recall_loss(posterior: Tensor, recalled: Tensor, positions: Tensor) -> Tensor:
    """The mean KL(m ‖ recalled), where m is the mean posterior of the steps that a summary has seen."""
    shares = visible(positions)[:, 0] / (positions[..., None] + 1)
    seen = (shares @ posterior.flatten(2)).float().view_as(posterior)
    return (seen * (seen.log() - recalled.log())).sum((-2, -1)).mean()


def latent_terms(world: LatentWorld, batch: WorldBatch) -> dict[str, Tensor]:
    """Reconstruction, and the KL that ties the prior to the posterior, with their weights."""
    config, posterior, prior = world.config, batch.posterior, batch.prior
    assert posterior is not None
    assert prior is not None
    dynamics, representation = balanced_kl(posterior, prior, batch.is_predicted)
    terms = {
        "reconstruction": world.codec.reconstruction_loss(batch.latent.flatten(0, 1), batch.observation),
        "dynamics": dynamics.clamp(min=config.free_bits),
        "representation": representation.clamp(min=config.free_bits),
    }
    batch.metrics |= {f"{name}_loss": term for name, term in terms.items()} | {"kl": dynamics}
    weights = {"dynamics": config.dynamics_weight, "representation": config.representation_weight}
    terms |= {name: weight * terms[name] for name, weight in weights.items()}
    if config.sharpness_weight:
        entropy = -(posterior * posterior.log()).sum((-2, -1)).mean()
        terms["sharpness"] = config.sharpness_weight * entropy
    if world.recall:
        recalled = world.latents.probabilities(world.recall(batch.summary))
        terms["recall"] = config.recall_weight * recall_loss(posterior.detach(), recalled, batch.positions)
    return terms


def observed_terms(world: ObservedWorld, batch: WorldBatch) -> dict[str, Tensor]:
    """The loss of each next observation, with its weight."""
    dynamics = masked_mean(world.prediction_loss(batch.latent, batch.summary), batch.has_step[:, :-1])
    batch.metrics["dynamics_loss"] = dynamics
    return {"dynamics": world.config.dynamics_weight * dynamics}
