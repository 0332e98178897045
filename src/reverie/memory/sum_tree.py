"""A binary tree of sums over priorities: a fast twin of `searchsorted` on their cumulative sum.

Node 1 is the root and the leaves are the array's second half. A parent is always recomputed from
its children, never adjusted, so rounding errors cannot build up and the leaves determine the tree.
"""

import numpy as np

from reverie.maths.jit import kernel


def new_tree(leaves: int) -> np.ndarray:
    """All zeros, with room for so many leaves."""
    return np.zeros(2 << (leaves - 1).bit_length())


def leaves_of(tree: np.ndarray) -> np.ndarray:
    """A view of them."""
    return tree[len(tree) // 2 :]


def rebuild(tree: np.ndarray) -> None:
    """Sums every parent again."""
    width = len(tree) // 4
    while width:
        tree[width : 2 * width] = tree[2 * width : 4 * width : 2] + tree[2 * width + 1 : 4 * width : 2]
        width //= 2


@kernel
def assign(tree: np.ndarray, leaf: int, value: float) -> None:
    """Sets one leaf, and the sums above it."""
    node = len(tree) // 2 + leaf
    value = float(np.float32(value))  # so that a checkpoint can hold the leaves in half the bytes
    if tree[node] != value:
        tree[node] = value
        while node > 1:
            node //= 2
            tree[node] = tree[2 * node] + tree[2 * node + 1]


@kernel
def find(tree: np.ndarray, masses: np.ndarray, leaves: np.ndarray) -> None:
    """The leaves at which the cumulative sum passes `masses`. Never an empty one, whatever the rounding.

    The whole batch descends together, without branches, so that its cache misses overlap. Uses up `masses`.
    """
    for n in range(len(masses)):
        leaves[n] = 1
    width = 1
    while width < len(tree) // 2:
        width *= 2
        for n in range(len(masses)):
            left = 2 * leaves[n]
            goes_right = (masses[n] >= tree[left]) & (tree[left + 1] > 0)
            masses[n] -= goes_right * tree[left]
            leaves[n] = left + goes_right
    for n in range(len(masses)):
        leaves[n] -= width
