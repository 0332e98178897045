"""PPO with an adaptive KL penalty in place of clipping: Schulman et al. (2017), section 4.

reverie train examples/adaptive_kl.py:AdaptiveKL CartPole-v1
"""

from torch import Tensor

from reverie.extend import PPO, PPOBatch


class AdaptiveKL(PPO):
    wanted_kl = 0.01
    beta = 1.0

    def loss(self, batch: PPOBatch) -> dict[str, Tensor]:
        log_ratio = batch.log_prob - batch.old_log_prob
        ratio = log_ratio.exp()
        kl = (ratio - 1 - log_ratio).mean()
        return super().loss(batch) | {"policy": -(ratio * batch.advantage).mean(), "kl": self.beta * kl}

    def update(self) -> None:
        before = self.updates
        super().update()
        if self.updates > before:
            kl = self.metrics.latest["approx_kl"]
            if kl > 1.5 * self.wanted_kl:
                self.beta *= 2
            elif kl < self.wanted_kl / 1.5:
                self.beta = max(self.beta / 2, 1e-3)
            self.metrics.add({"beta": self.beta})
