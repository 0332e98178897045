"""For a world model whose latent is the observation itself, as one flat row: the vector, and then each grid's cells."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from reverie.agents.storm.codec import is_binary
from reverie.agents.storm.config import STORMConfig
from reverie.agents.storm.layers import zeroed_linear
from reverie.core.errors import InputError
from reverie.core.observations import VECTOR, ImagePart, ObservationLayout, VectorPart
from reverie.core.spaces import path_name
from reverie.maths.two_hot import symexp, symlog
from reverie.nn.encoders import Tensors
from reverie.nn.normalizers import ObservationNormalizer

SMALLEST_SPREAD = 0.01  # of a number's usual change in a step
GRID_CHANNELS = 32
PATTERNS = 16
_LOGISTIC_STD = math.pi / math.sqrt(3)
_STAYS = -5.0  # the logit that a cell changes, at first
# Few cells are set, and Adam's steps have one size, so without these gains a grid's rules take ten times as long.
_CELL_GAIN = 10.0
_LOGIT_GAIN = 3.0
_LEAST_CHANCE_TO_LEAVE = 0.1
_LEAST_SHARE_OF_THE_LIKELIEST = 0.02  # nothing arrives in a cell with less of that one's chance
_SURE_TO_ARRIVE = 0.85
_USUAL_CHANGES = 10.0  # standard deviations; beyond them, a change is predicted by its logarithm
_LARGEST_LOGARITHM = 10.0  # of such an excess, so that an early, wrong model cannot overflow
_LEAST_SHARE_OF_A_THING = 0.3


def _needs_latents(part: VectorPart | ImagePart) -> bool:
    if isinstance(part, VectorPart):
        is_of_flags = part.leaf.dtype.kind != "f" and max(part.leaf.counts, default=0) <= 2
        return part.one_hot_starts is not None or is_of_flags
    return not (part.is_grid and is_binary(part))


def _parts_of(rows: Tensor, layout: ObservationLayout) -> Tensors:
    shapes = {key: shape for key, (shape, _) in layout.seen.items()}
    parts = rows.split([math.prod(shape) for shape in shapes.values()], 1)
    return {key: part.unflatten(1, shapes[key]) for key, part in zip(shapes, parts, strict=True)}


class PlainCodec(nn.Module):
    """Standardises and flattens, and loses nothing."""

    def __init__(self, config: STORMConfig, layout: ObservationLayout) -> None:
        super().__init__()
        for part in filter(_needs_latents, layout.parts):
            raise InputError(
                "STORM predicts observations only if they are real numbers or small binary grids, but "
                f"{path_name('observation', part.path)} is {part.leaf}. Use --predicts latents. A grid of 0s and 1s "
                "needs an axis of channels, sides of at least 5, and to be MultiBinary, bool, or uint8 from 0 to 1."
            )
        self.layout = layout
        self.normalizer = ObservationNormalizer(layout.vector_size, enabled=config.normalize_observations)

    def prepare(self, observations: Tensors) -> Tensors:
        """The vector standardised, and the grids as floats."""
        return {
            key: self.normalizer(observations[key]) if key == VECTOR else observations[key].float()
            for key in self.layout.seen
        }

    def encode(self, prepared: Tensors) -> Tensor:
        """[rows, size]."""
        return torch.cat([prepared[key].flatten(1) for key in self.layout.seen], 1)

    def expected(self, latent: Tensor) -> Tensors:
        """The reverse of `encode`."""
        return _parts_of(latent, self.layout)

    def describe(self) -> list[str]:
        """A line for each key of the observation."""
        return [f"{path_name('observation', part.path)}: {part.leaf} -> as it is" for part in self.layout.parts]


class Patterns(nn.Module):
    """What each cell's neighbourhood shows, with a learned bias for its place."""

    def __init__(self, grid: ImagePart, count: int, side: int, *, frames: int = 1) -> None:
        super().__init__()
        channels, *sides = grid.shape
        self.convolution = nn.Conv2d(frames * channels, count, side, padding=side // 2)
        self.places = nn.Parameter(torch.zeros(1, count, *sides))

    def forward(self, cells: Tensor) -> Tensor:
        """[batch, count, height, width], before any activation."""
        return self.convolution(_CELL_GAIN * cells) + _CELL_GAIN * self.places


class ObservedEntry(nn.Module):
    """A first layer over an observation and one more input. Each starts at its own scale, so none drowns another."""

    def __init__(self, layout: ObservationLayout, others: int, outputs: int) -> None:
        super().__init__()
        self.layout = layout
        self.patterns = nn.ModuleList(Patterns(grid, PATTERNS, 3) for grid in layout.images)
        places = sum(sum(grid.shape[1:]) + 1 for grid in layout.images)
        # Without a bias, the norm that follows would hide a vector's length.
        self.seen = nn.Linear(layout.vector_size + PATTERNS * places, outputs)
        self.other = nn.Linear(others, outputs, bias=False)

    def forward(self, latent: Tensor, other: Tensor) -> Tensor:
        """A grid is read as local patterns: in which columns each shows, in which rows, and whether at all.

        What is learned of a thing in one cell then holds along its row and its column.
        """
        frames = _parts_of(latent.flatten(0, -2), self.layout)
        features = [frames[VECTOR]] if self.layout.vectors else []
        for grid, patterns in zip(self.layout.images, self.patterns, strict=True):
            maps = patterns(frames[grid.key]).permute(0, 2, 3, 1)
            columns, rows = maps.amax(1).relu(), maps.amax(2).relu()
            features += [columns.flatten(1), rows.flatten(1), columns.amax(1)]
        return self.seen(torch.cat(features, 1)).unflatten(0, latent.shape[:-1]) + self.other(other)


def _beyond_the_usual(change: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """A rare jump, as when a key is picked up, would swamp the loss as it is, and would fall short if clipped."""
    usual = change.clamp(-_USUAL_CHANGES, _USUAL_CHANGES)
    return usual + function(change - usual)


class NextVector(nn.Module):
    """A mean and a spread for each number's change, in units of its usual change, so that a slow drift counts too."""

    def __init__(self, config: STORMConfig, size: int) -> None:
        super().__init__()
        self.draws = size
        self.changes = ObservationNormalizer(size, enabled=True)
        self.bound = ObservationNormalizer(size, enabled=config.normalize_observations).clip
        self.head = nn.Linear(config.width, 2 * size)

    def _change(self, summary: Tensor) -> tuple[Tensor, Tensor]:
        mean, spread = self.head(summary).float().chunk(2, -1)
        return mean, SMALLEST_SPREAD + nn.functional.softplus(spread)

    def loss(self, vector: Tensor, summary: Tensor, following: Tensor) -> Tensor:
        """For each row, the Gaussian's loss times its spread (Seitzer et al., arXiv:2203.09168).

        Without that factor, the steps that are hard to predict would hardly be trained.
        """
        mean, spread = self._change(summary)
        change = (following - vector - self.changes.shift) * self.changes.scale
        errors = (_beyond_the_usual(change, symlog) - mean) / spread
        return (spread.detach() * (errors.square() / 2 + (spread / SMALLEST_SPREAD).log())).sum(-1)

    def forward(self, vector: Tensor, summary: Tensor, uniform: Tensor | None) -> Tensor:
        """The next vector that `uniform` draws; without it, the mean."""
        mean, spread = self._change(summary)
        change = _beyond_the_usual(mean, lambda excess: symexp(excess.clamp(-_LARGEST_LOGARITHM, _LARGEST_LOGARITHM)))
        if uniform is not None:
            # Added to the logarithm, the wide spread of a doubtful jump would make it hundreds of times too large.
            inside = uniform.clamp(1e-3, 1 - 1e-3)
            change = change + spread * (inside / (1 - inside)).log() / _LOGISTIC_STD
        return (vector + self.changes.shift + change / self.changes.scale).clamp(-self.bound, self.bound)


class NextGrid(nn.Module):
    """The chance that each set cell clears, and then, knowing which did, that each other one is set.

    So a thing that may move arrives somewhere just when it leaves. A rule learned once holds all over the grid.
    """

    draws = 3
    fewest: Tensor
    most: Tensor

    def __init__(self, config: STORMConfig, grid: ImagePart) -> None:
        super().__init__()
        channels = grid.shape[0]
        self.patterns = Patterns(grid, GRID_CHANNELS, 5)
        self.context = nn.Linear(config.width, GRID_CHANNELS)
        self.gaps = nn.Conv2d(channels, GRID_CHANNELS, 3, padding=1, bias=False)
        self.leaving, self.arriving = (nn.Conv2d(GRID_CHANNELS, channels, 1) for _ in range(2))
        self.from_afar = zeroed_linear(GRID_CHANNELS, math.prod(grid.shape))  # as when a player is sent back to start
        self.register_buffer("fewest", torch.full((channels,), float(math.prod(grid.shape[1:]))))
        self.register_buffer("most", torch.zeros(channels))

    def count(self, cells: Tensor) -> None:
        """Takes real grids into the range of each channel's number of set cells."""
        counts = cells.float().sum((2, 3))
        self.fewest.copy_(self.fewest.minimum(counts.amin(0)))
        self.most.copy_(self.most.maximum(counts.amax(0)))

    def _seen(self, cells: Tensor, summary: Tensor) -> Tensor:
        return self.patterns(cells) + self.context(summary)[..., None, None]

    def _leaves(self, seen: Tensor) -> Tensor:
        return _STAYS + _LOGIT_GAIN * self.leaving(seen.relu()).float()

    def _arrives(self, seen: Tensor, cleared: Tensor) -> Tensor:
        hidden = (seen + self.gaps(_CELL_GAIN * cleared)).relu()
        logits = self.arriving(hidden) + self.from_afar(_anywhere(hidden)).view_as(cleared)
        return _STAYS + _LOGIT_GAIN * logits.float()

    def loss(self, cells: Tensor, summary: Tensor, following: Tensor) -> Tensor:
        """For each row, the cross-entropy of all its cells."""
        seen, changed = self._seen(cells, summary), (following - cells).abs()
        logits = torch.where(cells > 0, self._leaves(seen), self._arrives(seen, cells * changed))
        return nn.functional.binary_cross_entropy_with_logits(logits, changed, reduction="none").sum((1, 2, 3))

    def forward(self, cells: Tensor, summary: Tensor, uniform: Tensor | None) -> Tensor:
        """All cells share one draw to clear, so things that move together stay together.

        Its tails are cut off. In them, every rare change would happen at once, or a sure one would fail.
        """
        seen = self._seen(cells, summary)
        draws = summary.new_full((len(cells), self.draws), 0.5) if uniform is None else uniform
        threshold = draws[:, :1, None, None].clamp(_LEAST_CHANCE_TO_LEAVE, 1 - _LEAST_CHANCE_TO_LEAVE)
        cleared = cells * (self._leaves(seen).sigmoid() > threshold)
        chances = (1 - cells) * self._arrives(seen, cleared).sigmoid()
        arrived = arrivals(chances.flatten(2), draws[:, 1:])
        surplus = ((cells - cleared).sum((2, 3)) + arrived.sum(2) - self.most) * (self.fewest == self.most)
        return cells - cleared + conserved(arrived, chances.flatten(2), surplus).view_as(cells)


def arrivals(chances: Tensor, uniform: Tensor) -> Tensor:
    """[batch, channels, cells]: the sure ones, and of the doubtful ones as many as their chances add up to.

    `uniform`, [batch, 2], rounds that sum and then picks the cells, by systematic sampling. So a thing with several
    places to go takes just one.
    """
    least, is_sure = _LEAST_SHARE_OF_THE_LIKELIEST * chances.amax(-1, keepdim=True), chances > _SURE_TO_ARRIVE
    rounding, offset = uniform[:, None].split(1, -1)
    doubtful = chances * ((chances > least) & ~is_sure)
    running = doubtful.cumsum(-1)
    total = running[..., -1:]
    count = (total + rounding.clamp(_LEAST_SHARE_OF_A_THING, 1 - _LEAST_SHARE_OF_A_THING)).floor()
    passed = (running / total.clamp(min=1e-6) * count + offset).floor().minimum(count)
    is_picked = passed > nn.functional.pad(passed[..., :-1], (1, 0))
    return (is_picked | is_sure).float()


def conserved(arrived: Tensor, chances: Tensor, surplus: Tensor) -> Tensor:
    """Drops the least likely arrival from a channel with a `surplus`, and adds the likeliest other to one that lacks.

    A grid without its player is like none that the model knows, so it could pay anything, and the actor would seek it.
    """
    doubts, hopes = arrived * (2 - chances), (1 - arrived) * chances
    candidates = torch.where(surplus[..., None] > 0, doubts, hopes)
    is_best = (candidates == candidates.amax(-1, keepdim=True)) & (candidates > 0)
    is_first = is_best & (is_best.float().cumsum(-1) == 1)
    return arrived - surplus[..., None].sign() * is_first


def _anywhere(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1).flatten(1, 2).amax(1)


class GridEvents(nn.Module):
    """What has happened anywhere between two grids, such as a collision. It is that which pays, or ends an episode."""

    def __init__(self, config: STORMConfig, grid: ImagePart) -> None:
        super().__init__()
        self.patterns = Patterns(grid, PATTERNS, 3, frames=2)
        self.exit = nn.Linear(PATTERNS, config.width, bias=False)

    def forward(self, cells: Tensor, following: Tensor) -> Tensor:
        """[batch, width]."""
        return self.exit(_anywhere(self.patterns(torch.cat([cells, following], 1))).relu())
