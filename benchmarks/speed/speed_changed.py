"""Row 10's agent: PPO with a loss term and an encoder of a user's own. Its layers have the stock agent's sizes."""

from torch import Tensor, nn

from reverie.extend import PPO, PPOBatch, register_encoder


class FirstLayer(nn.Module):
    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(shapes["vector"][0], 64), nn.Tanh())

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.layers(inputs["vector"])


class Decayed(PPO):
    strength = 1e-4

    def loss(self, batch: PPOBatch) -> dict[str, Tensor]:
        squares = sum(parameter.square().sum() for parameter in self.policy.parameters())
        return super().loss(batch) | {"decay": self.strength * squares}


register_encoder("mine", FirstLayer)
