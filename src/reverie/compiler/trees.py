"""Nested dicts, lists, tuples and dataclasses, as their leaves and a shape from which they can be built again."""

import collections
import dataclasses
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import Tensor, nn

Shape = Hashable  # None for a leaf, and otherwise the type, the keys and the children's shapes
_DICTS = (dict, collections.OrderedDict)


def _is_record(value: Any) -> bool:
    if type(value) is types.SimpleNamespace:
        return True
    return dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__") and not isinstance(value, nn.Module)


def flatten(tree: Any, leaves: list[Any], is_leaf: Callable[[Any], bool] | None = None) -> Shape:
    """Adds the tree's leaves to the list, and returns its shape."""
    kind: Any = type(tree)
    if kind is Tensor or (is_leaf and is_leaf(tree)):
        children = None
    elif kind is list or issubclass(kind, tuple):
        keys, children = None, tree
    elif kind in _DICTS or _is_record(tree):
        items = tree if kind in _DICTS else vars(tree)
        keys, children = tuple(items), items.values()
    else:
        children = None
    if children is None:
        leaves.append(tree)
        return None
    return kind, keys, tuple([flatten(child, leaves, is_leaf) for child in children])


def unflatten(shape: Any, leaves: Iterator[Any]) -> Any:
    """The reverse of `flatten`."""
    if shape is None:
        return next(leaves)
    kind, keys, shapes = shape
    children = [unflatten(each, leaves) for each in shapes]
    if keys is None:
        return kind._make(children) if hasattr(kind, "_make") else kind(children)
    if kind in _DICTS:
        return kind(zip(keys, children, strict=True))
    record = kind.__new__(kind)
    vars(record).update(zip(keys, children, strict=True))
    return record


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    """A tree of the same shape, with `change` applied to each leaf."""
    leaves: list[Any] = []
    shape = flatten(tree, leaves)
    return unflatten(shape, map(change, leaves))
