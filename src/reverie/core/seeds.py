"""Every random stream of a run is derived from its seed and a name, so no two streams are shared."""

import hashlib

import numpy as np


def _digest(seed: int, name: str, indices: tuple[int, ...]) -> int:
    return int.from_bytes(hashlib.blake2b(f"{seed}/{name}/{indices}".encode(), digest_size=16).digest())


def derive_seed(seed: int, name: str, *indices: int) -> int:
    """A 31-bit seed, which every simulator accepts."""
    return _digest(seed, name, indices) % 2**31


def derive_generator(seed: int, name: str) -> np.random.Generator:
    """The random generator that a run's seed gives for one named purpose."""
    return np.random.default_rng(_digest(seed, name, ()))
