"""Checks in onnxruntime that an exported model acts like its policy."""

import copy
import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from reverie.agents.chunk_policy import ChunkPolicy
from reverie.agents.policy import PolicyModule
from reverie.core.actions import PLACEHOLDER_BOUND, is_discrete, scaling
from reverie.core.masks import MASK
from reverie.core.observations import VECTOR, ObservationLayout, Observations
from reverie.core.spaces import Leaf, Path, leaves, map_leaves
from reverie.inference.policy import Policy
from reverie.tools.export.check_rows import CheckRows
from reverie.tools.export.graph import DeployedPolicy, input_dtype

TOLERANCE = 1e-3  # of half an action's range
CHECKED_STEPS = 20
CHECKED_BATCHES = (1, 5)
_FIRST_RESET = 3  # the step after which the first row begins a new episode
_NUDGES = np.geomspace(1e-7, 4e-6, 64)  # of each weight's size: from one rounding to a sum of many
_PLAINLY_WRONG = 10  # actions. The search for ties is slow, and can then no longer save the export
_PRODUCTS = ("linear", "matmul", "__matmul__")
_PRODUCT_SHARE = 0.25  # of a nudge, for their results
Raw = dict[Path, np.ndarray]


@dataclass
class Verdict:
    """Counts of actions, and some rows of inputs from each batch of episodes."""

    matched: int = 0
    tied: int = 0  # they differ, but rounding alone decides between the two
    wrong: int = 0
    largest: tuple[float, float, str] = (0.0, 0.0, "")  # wrong difference: by its range, in its units, and its output
    real: int = 0  # of all those, how many were for distinct observations that the run has seen
    rows: list[list[np.ndarray]] = field(default_factory=list)


def compare(deployed: DeployedPolicy, session: Any, seen: Observations | None) -> Verdict:
    """On random observations, and on the consecutive ones that are `seen`, if there are any."""
    verdict, layout = Verdict(), deployed.policy.observation_layout
    played = deployed.policy.config.play if isinstance(deployed.policy, ChunkPolicy) else 0
    steps = max(CHECKED_STEPS, _FIRST_RESET + played + 2)  # so that an episode reaches its second plan
    for count in CHECKED_BATCHES:
        generator = np.random.default_rng(count)
        _play(deployed, session, (_at_random(layout, count, generator) for _ in range(steps)), verdict)
    if seen:
        total, count = len(next(iter(seen.values()))), CHECKED_BATCHES[-1]
        rows = (np.arange(count) * CHECKED_STEPS + np.arange(steps)[:, None]) % total
        _play(deployed, session, (_as_raw(layout, {key: seen[key][each] for key in seen}) for each in rows), verdict)
        verdict.real = len({b"".join(array[row].tobytes() for array in seen.values()) for row in rows.flat})
    return verdict


def _play(deployed: DeployedPolicy, session: Any, steps: Iterator[Raw], verdict: Verdict) -> None:
    """Episodes side by side, each against a loaded policy of its own."""
    module, generator = deployed.policy, np.random.default_rng(0)
    parts, kept = list(leaves(module.action_layout.space)), CheckRows(deployed)
    for step, raw in enumerate(steps):
        count = len(next(iter(raw.values())))
        if not step:
            originals = [Policy(module) for _ in range(count)]
            memory = [tensor.numpy() for tensor in deployed.blank_memory(count)]
        masks = _random_masks(module, raw, count, generator)
        given = [*(raw[path] for path in deployed.leaves), *([masks] if deployed.takes_mask else []), *memory]
        outputs = session.run(None, dict(zip(deployed.input_names, given, strict=True)))
        kept.add(given, outputs)
        memory = [array.copy() for array in outputs[len(parts) : len(parts) + len(memory)]]
        for row, original in enumerate(originals):
            observation = map_leaves(
                module.observation_layout.space, {path: each[row] for path, each in raw.items()}.get
            )
            action = original(observation, action_mask=masks[row] if deployed.takes_mask else None)
            wanted = [functools.reduce(operator.getitem, path, action) for path, _ in parts]
            found = [output[row] for output in outputs[: len(parts)]]
            agrees = _are_close(parts, found, wanted)
            if agrees:
                verdict.matched += 1
            elif verdict.wrong < _PLAINLY_WRONG and _is_a_tie(
                deployed, [array[row : row + 1] for array in given], found, wanted
            ):
                verdict.tied += 1
            else:
                verdict.wrong += 1
                for (_, leaf), name, ours, theirs in zip(parts, deployed.output_names, found, wanted, strict=False):
                    verdict.largest = max(verdict.largest, (*_largest_difference(leaf, ours, theirs), name))
            if not agrees or step == 2 * row + _FIRST_RESET:  # a new episode
                original.reset()
                for array in memory:
                    array[row] = 0
    verdict.rows += kept.rows()


class _OtherRounding(TorchFunctionMode):
    """Another runtime sums in another order. No nudge of a weight shows that where, as in a Q-value, no weight is."""

    def __init__(self, size: float, generator: torch.Generator) -> None:
        self._size = size
        self._generator = generator

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in _PRODUCTS and result.is_floating_point():
            return result + result * self._size * torch.randn(result.shape, generator=self._generator)
        return result


@torch.no_grad()
def _is_a_tie(deployed: DeployedPolicy, given: list[np.ndarray], *actions: list[np.ndarray]) -> bool:
    """Whether PyTorch itself gives each of these actions, once weights and sums are off by no more than rounding."""
    parts, generator = list(leaves(deployed.policy.action_layout.space)), torch.Generator().manual_seed(0)
    nudged, unseen = copy.deepcopy(deployed), list(actions)
    for size in (0, *_NUDGES):
        for weight, exact in zip(nudged.parameters(), deployed.parameters(), strict=True):
            weight.copy_(exact * (1 + size * torch.randn(exact.shape, generator=generator)))
        with _OtherRounding(_PRODUCT_SHARE * size, generator):
            outputs = [each[0].numpy() for each in nudged([torch.from_numpy(array) for array in given])]
        unseen = [action for action in unseen if not _are_close(parts, outputs, action)]
        if not unseen:
            return True
    return False


def _are_close(parts: list[tuple[Path, Leaf]], ours: list[Any], theirs: list[Any]) -> bool:
    return all(_is_close(leaf, one, other) for (_, leaf), one, other in zip(parts, ours, theirs, strict=False))


def _is_close(leaf: Leaf, ours: np.ndarray, theirs: Any) -> bool:
    slack = 0 if is_discrete(leaf) else TOLERANCE * scaling(leaf)[1] + (leaf.dtype.kind != "f")
    return bool((np.abs(np.ravel(ours).astype(np.float64) - np.ravel(theirs)) <= slack).all())


def _largest_difference(leaf: Leaf, ours: np.ndarray, theirs: Any) -> tuple[float, float]:
    """As a share of half its range, and in its units. NaN counts as infinite."""
    gaps = np.nan_to_num(np.abs(np.ravel(ours).astype(np.float64) - np.ravel(theirs)), nan=np.inf, posinf=np.inf)
    shares = gaps if is_discrete(leaf) else gaps / scaling(leaf)[1].clip(min=1e-30)
    return float(shares.max(initial=0)), float(gaps[shares.argmax()]) if gaps.size else 0.0


def _at_random(layout: ObservationLayout, count: int, generator: np.random.Generator) -> Raw:
    return {path: _random_values(leaf, count, generator) for path, leaf in leaves(layout.space)}


def _as_raw(layout: ObservationLayout, seen: Observations) -> Raw:
    """The observations, as an environment gives them, that agents see so."""
    count = len(next(iter(seen.values())))
    raw = _at_random(layout, count, np.random.default_rng(0))
    for part in layout.vectors:
        values = seen[VECTOR][:, part.span]
        if part.one_hot_starts is not None:
            blocks = np.split(values, part.one_hot_starts[1:], axis=1)
            values = np.stack([block.argmax(1) for block in blocks], 1) + part.leaf.low.ravel()
        raw[part.path][...] = values.reshape(raw[part.path].shape)
    for image in layout.images:
        pixels = np.moveaxis(seen[image.key], -3, -1) if image.channels_last else seen[image.key]
        raw[image.path][...] = pixels.reshape(raw[image.path].shape)
    return raw


def _random_values(leaf: Leaf, count: int, generator: np.random.Generator) -> np.ndarray:
    """Within the bounds. Real values come at several scales, as a range may say little of where they really lie."""
    shape = (count, *leaf.shape)
    low, high = (bound.astype(np.float64) for bound in (leaf.low, leaf.high))
    if leaf.dtype.kind != "f":
        first, last = (bound.clip(-PLACEHOLDER_BOUND, PLACEHOLDER_BOUND).astype(np.int64) for bound in (low, high))
        return generator.integers(first, last, shape, endpoint=True).astype(input_dtype(leaf))
    centre, scale = (array.reshape(leaf.shape) for array in scaling(leaf)[:2])
    return (
        (centre + scale * generator.choice([0.03, 0.2, 1]) * generator.normal(size=shape))
        .clip(low, high)
        .astype(np.float32)
    )


def _random_masks(module: PolicyModule, raw: dict[Any, np.ndarray], count: int, generator: np.random.Generator) -> Any:
    """Each allows something. Where masks are part of the observation, they are also written there."""
    if not (layout := module.observation_layout.mask):
        return None
    masks = generator.random((count, layout.size)) < 0.5
    np.put_along_axis(masks, layout.starts + generator.integers(layout.choices, size=(count, len(layout.starts))), 1, 1)
    masks = masks[:, np.argsort(layout.columns())]
    start = 0
    for path in (path for path in raw if path[:1] == (MASK,)):
        raw[path][...] = masks[:, start : (start := start + raw[path][0].size)].reshape(raw[path].shape)
    return masks
