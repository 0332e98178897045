"""CQN's losses as the paper states them, one level after another, with no work shared or skipped."""

import torch

from reverie.agents.cqn.networks import best_bins, pick
from reverie.extend import CQN
from reverie.maths.categorical import beyond_support, project
from reverie.maths.zoom import zoom_in


def level_logits(critic, features, centres, level):
    """[batch, dimensions, bins, atoms]"""

    def outputs(stream):
        projected = [projection(part) for projection, part in zip(stream.projections, features, strict=True)]
        return stream.head(
            stream.body(torch.cat([*projected, centres, critic.level_codes[level].expand(len(centres), -1)], 1))
        )

    value = outputs(critic.value).unflatten(1, (critic.dimensions, 1, critic.atoms))
    advantage = outputs(critic.advantage).unflatten(1, (critic.dimensions, critic.bins, critic.atoms))
    return value + advantage - advantage.mean(2, keepdim=True)


class ByLevels(CQN):
    def loss(self, batch):
        config, policy, support = self.config, self.policy, self.policy.support
        returns, discounts = batch.returns[:, None], batch.discounts[:, None]
        centres = next_centres = support.new_zeros(batch.code.shape[1:])
        per_level, mean_targets = [], []
        for level, taken in enumerate(batch.code):
            with torch.no_grad():
                next_q = level_logits(policy.critic, batch.next_features, next_centres, level).softmax(-1) @ support
                best = best_bins(next_q, support, batch.tie_bins[level])
                ahead = pick(level_logits(policy.target, batch.next_features, next_centres, level).softmax(-1), best)[
                    :, :, 0
                ]
                wanted = project(ahead, returns, discounts, support)
                mean_targets.append(returns + discounts * (ahead @ support))
                edge_share = beyond_support(mean_targets[-1], support).float().mean()
            logits = level_logits(policy.critic, batch.features, centres, level)
            log_probabilities = pick(logits.log_softmax(-1), taken)[:, :, 0]
            td = -(wanted * log_probabilities).sum(-1).mean()
            dominance = margin = td.new_zeros(())
            if batch.demonstrated is not None and batch.demonstrated.any():
                probabilities, rows = logits.softmax(-1), batch.demonstrated > 0
                cumulative, q_values = probabilities.cumsum(-1), probabilities @ support[:, None]
                if config.relative_margin:
                    q_values = 4 * (q_values - support[0]) / (support[-1] - support[0])
                dominance = (pick(cumulative, taken) - cumulative).relu().sum(-1)[rows].mean()
                is_other = torch.arange(config.bins) != taken[..., None]
                margin = ((config.margin - pick(q_values, taken) + q_values).relu()[..., 0] * is_other)[rows].mean()
            batch.metrics[f"q_level_{level}"] = (log_probabilities.detach().exp() @ support).mean()
            per_level.append(torch.stack([td, dominance, margin, edge_share]))
            centres = zoom_in(centres, taken, level, config.bins)
            next_centres = zoom_in(next_centres, best, level, config.bins)
        batch.mean_targets = torch.stack(mean_targets)
        td, dominance, margin, edge_share = torch.stack(per_level).mean(0)
        batch.metrics |= {"td_loss": td, "dominance_loss": dominance, "margin_loss": margin, "edge_share": edge_share}
        return {
            "td": config.td_weight * td,
            "dominance": config.dominance_weight * dominance,
            "margin": config.margin_weight * margin,
        }
