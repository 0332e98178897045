"""The causal, post-norm transformer. A token at position p sees itself and the p tokens before it, and no others."""

import torch
from torch import Tensor, nn

from reverie.agents.storm.config import STORMConfig

_NORM_EPS = 1e-6
_UNSEEN = -1e4  # a score that gets no attention


def _distances(positions: Tensor) -> Tensor:
    places = torch.arange(positions.shape[1], device=positions.device)
    return places[:, None] - places


def visible(positions: Tensor) -> Tensor:
    """[batch, length] to [batch, 1, queries, keys]."""
    distance = _distances(positions)
    return ((distance >= 0) & (distance <= positions[..., None]))[:, None]


def context_positions(lengths: Tensor, slots: int) -> Tensor:
    """For contexts that fill the last `lengths` of their slots. Padding sees only itself, and nothing sees it."""
    return (torch.arange(slots, device=lengths.device) - slots + lengths[:, None]).clamp(min=0)


class Layer(nn.Module):
    """Attention, then a feed-forward block, each followed by a norm."""

    def __init__(self, config: STORMConfig) -> None:
        super().__init__()
        width, self.heads = config.width, config.heads
        self.projection, self.merge = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.feed = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(inplace=True), nn.Linear(2 * width, width))
        self.attention_norm, self.feed_norm = (nn.LayerNorm(width, _NORM_EPS) for _ in range(2))
        self.dropout = nn.Dropout(config.dropout)

    def project(self, tokens: Tensor) -> Tensor:
        """Queries, keys and values: [3, batch, heads, length, head width]."""
        return self.projection(tokens).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)

    def forward(self, tokens: Tensor, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """The queries are the tokens' own. The keys and values may come from a cache."""
        dropout = self.dropout.p if self.training else 0.0
        attended = nn.functional.scaled_dot_product_attention(queries, keys, values, mask, dropout)
        tokens = self.attention_norm(tokens + self.dropout(self.merge(attended.transpose(1, 2).flatten(2))))
        return self.feed_norm(tokens + self.dropout(self.feed(tokens)))


class Transformer(nn.Module):
    """A stack of layers. Over latents it has the paper's learned vector for each position.

    Over observations, attention instead fades with distance (Press et al., arXiv:2108.12409). A critic that can tell
    how far a rollout has come learns no values for its last step, and so none that look beyond the horizon.
    """

    fading: Tensor

    def __init__(self, config: STORMConfig) -> None:
        super().__init__()
        has_places = config.predicts == "latents"
        self.places = nn.Parameter(torch.randn(config.sequence_length, config.width)) if has_places else None
        self.register_buffer("fading", 2 ** (1 - 6 * torch.arange(config.heads) / config.heads), persistent=False)
        self.norm = nn.LayerNorm(config.width, _NORM_EPS)
        self.stack = [Layer(config) for _ in range(config.layers)]
        self.layers = nn.ModuleList(self.stack)

    def place(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Adds each token's position, if positions are learned."""
        return self.norm(tokens if self.places is None else tokens + nn.functional.embedding(positions, self.places))

    def mask(self, positions: Tensor) -> Tensor:
        """Which keys each query sees, or else what each head adds to their scores."""
        if self.places is not None:
            return visible(positions)
        return torch.where(visible(positions), -self.fading[:, None, None] * _distances(positions), _UNSEEN)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """[batch, length, width], in and out."""
        tokens, mask = self.place(tokens, positions), self.mask(positions)
        for layer in self.stack:
            tokens = layer(tokens, *layer.project(tokens).unbind(), mask)
        return tokens

    def with_fixed_past(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """The same outputs, over observations. Each one's gradient reaches its own token alone."""
        tokens, mask = self.place(tokens, positions), self.mask(positions)
        is_own = _distances(positions) == 0
        mask = torch.cat([torch.where(is_own, _UNSEEN, mask), torch.where(is_own, mask, _UNSEEN)], -1)
        for layer in self.stack:
            queries, *live = layer.project(tokens).unbind()
            keys, values = (torch.cat([each.detach(), each], -2) for each in live)
            tokens = layer(tokens, queries, keys, values, mask)
        return tokens


class CachedPass:
    """`Transformer.forward` for a context and then one token at a time, keeping each token's keys and values."""

    def __init__(self, transformer: Transformer, lengths: Tensor, context: int, steps: int) -> None:
        self.transformer, self.filled = transformer, 0
        self.positions = context_positions(lengths + steps, context + steps)
        self.mask = transformer.mask(self.positions)
        self.caches: list[Tensor] = []

    def extend(self, tokens: Tensor) -> Tensor:
        """Appends [batch, count, width] tokens, and returns the last one's output."""
        start, self.filled = self.filled, self.filled + tokens.shape[1]
        layers, stop = self.transformer.stack, self.filled
        tokens, mask = self.transformer.place(tokens, self.positions[:, start:stop]), self.mask[:, :, start:stop, :stop]
        for index, layer in enumerate(layers):
            projected = layer.project(tokens)
            if not start:
                shape = (2, *projected.shape[1:3], self.positions.shape[1], projected.shape[4])
                self.caches.append(projected.new_empty(shape))
            queries, cache = projected[0], self.caches[index]
            cache[:, :, :, start:stop] = projected[1:]
            if layer is layers[-1]:  # nothing reads the earlier tokens' outputs
                tokens, queries, mask = tokens[:, -1:], queries[:, :, -1:], mask[:, :, -1:]
            tokens = layer(tokens, queries, cache[0, :, :, :stop], cache[1, :, :, :stop], mask)
        return tokens[:, 0]
