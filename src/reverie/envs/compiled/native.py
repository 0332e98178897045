"""The fixed arrays that the compiled loop works on, and the tables that tell it how to read and write them."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np

from reverie.core.actions import ActionLayout, is_discrete, scaling
from reverie.core.limits import require_memory
from reverie.core.masks import MASK
from reverie.core.observations import VECTOR, ObservationLayout, Observations
from reverie.core.spaces import leaves
from reverie.envs.compiled import loop, store
from reverie.envs.compiled.base import SUCCESS_NAMES
from reverie.envs.compiled.exchange import Exchange
from reverie.envs.compiled.rows import CELL, RowLayout
from reverie.envs.episode import log_capacity

_ALIGNMENT = 64
_ENDED_ROOM = 16_384
_MOST_LOG_BYTES = 2**30  # of all rows together. Only the part that episodes reach is ever touched


@functools.cache
def loop_code() -> store.Code:
    """The loop over rows, from the disk if it has been compiled before."""
    for _, code in store.load("loop"):
        return code()
    compiled: Any = numba.cfunc("int64(int64)", error_model="numpy")(loop.run)
    made = store.Code(compiled._library, compiled.native_name)
    store.save("loop", None, made)
    return made


class Batch:
    """Observations whose arrays lie in one block of bytes, so that one copy moves them all."""

    def __init__(self, layout: ObservationLayout, count: int) -> None:
        self.places: dict[str, tuple[int, int]] = {}  # each key's offset, and the size of a row of it
        size = 0
        for key, (shape, dtype) in layout.arrays.items():
            self.places[key] = size, math.prod(shape) * dtype.itemsize
            size += -(-count * self.places[key][1] // _ALIGNMENT) * _ALIGNMENT
        self.bytes = np.zeros(size, np.uint8)
        self.arrays: Observations = {
            key: np.ndarray((count, *shape), dtype, self.bytes, self.places[key][0])
            for key, (shape, dtype) in layout.arrays.items()
        }


class Native:
    """The C function at `function`, called with `context`, steps every row and resets those that end.

    It reads `actions`, and writes `reward`, `terminated`, `truncated`, `succeeded`, `info`, `next_observations` (before
    any reset) and `observations` (after). It returns 0 to go on, 1 if the step is whole but `after_native` is due, and
    a negative number after a fault. None of these arrays ever moves.
    """

    def __init__(
        self,
        observations: ObservationLayout,
        actions: ActionLayout,
        exchange: Exchange,
        count: int,
        info_keys: Sequence[str],
    ) -> None:
        require_memory("Holding the observations", 5 * count * observations.nbytes, "Lower num_envs.")
        self.block = np.zeros(loop.BLOCK_SIZE, np.int64)
        self._held: dict[int, Any] = {}
        self._handles = np.array([(mode, self.block.ctypes.data) for mode in range(loop.SETTLE + 1)], np.int64)
        self.handles: list[int] = [handle.ctypes.data for handle in self._handles]
        self.function = loop_code().address
        self.context = self.handles[loop.COLLECT]
        self.call = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(self.function)

        self.actions = self._hold(loop.ACTIONS, np.zeros((count, actions.size), np.float32))
        self.reward = self._hold(loop.REWARD, np.zeros(count))
        self.terminated = self._hold(loop.TERMINATED, np.zeros(count, bool))
        self.truncated = self._hold(loop.TRUNCATED, np.zeros(count, bool))
        self.succeeded = self._hold(loop.SUCCEEDED, np.zeros(count, bool))
        info = self._hold(loop.INFO, np.zeros((len(info_keys), count), np.float32))
        self.info = dict(zip(info_keys, info, strict=True))
        self.now, self.next, fresh = (Batch(observations, count) for _ in range(3))
        for cell, batch in ((loop.NOW, self.now), (loop.NEXT, self.next), (loop.FRESH, fresh)):
            self._hold(cell, batch.bytes)
        self.observations, self.next_observations = self.now.arrays, self.next.arrays

        self.is_idle = self._hold(loop.IS_IDLE, np.zeros(count, bool))
        self.seeds = self._hold(loop.SEEDS, np.full(count, -1, np.int64))
        self.ended = self._hold(loop.ENDED, np.zeros((_ENDED_ROOM + count, loop.RECORD), np.int64))
        self.sums = self._hold(loop.SUMS, np.zeros((len(exchange.reported), 2)))
        self.buffer = self._hold(loop.EXCHANGE, np.zeros(exchange.size, np.uint8))
        self.log = np.zeros((count, 0, actions.size), np.float32)
        self._hold(loop.VALUES, np.zeros((count, len(exchange.reported))))
        self._hold(loop.KEYS, np.array(list(self.now.places.values()), np.int64))
        self._hold(loop.COLUMNS, _columns(actions))
        self._describe_observations(observations, exchange)
        successes = (exchange.reported.index(name) for name in SUCCESS_NAMES if name in exchange.reported)
        cells = {
            loop.ROW: -1,
            loop.COUNT: count,
            loop.ACTION_SIZE: actions.size,
            loop.BATCH_SIZE: self.now.bytes.size,
            loop.KEY_COUNT: len(self.observations),
            loop.ENDED_ROOM: len(self.ended),
            loop.REPORTED: self.buffer.ctypes.data + exchange.reported_at,
            loop.REPORTED_COUNT: len(exchange.reported),
            loop.NEEDED_COUNT: len(info_keys),
            loop.SUCCESS_AT: next(successes, -1),
        }
        self.block[list(cells)] = list(cells.values())

    def _hold(self, cell: int, array: np.ndarray) -> np.ndarray:
        self._held[cell] = array
        self.block[cell] = array.ctypes.data
        return array

    def install(self, code: store.Code, layout: RowLayout) -> None:
        """Makes empty rows for an environment's code."""
        count = len(self.reward)
        require_memory("Holding the environments' state", 3 * count * layout.width, "Lower num_envs.")
        self.rows = self._hold(loop.ROWS, np.zeros((count, layout.width), np.uint8))
        self.cells = self.rows.view(np.int64)
        self.backup = self._hold(loop.BACKUP, np.zeros_like(self.rows))
        self.before_reset = self._hold(loop.BEFORE_RESET, np.zeros(layout.width, np.uint8))
        self._hold(loop.SCRATCH, np.zeros(layout.width, np.uint8))
        arrays = [
            (layout.offsets[name] // CELL, home, layout.kinds[name].nbytes) for name, home in layout.homes.items()
        ]
        self._hold(loop.ARRAYS, np.array(arrays, np.int64))
        self.block[[loop.ENTRY, loop.WIDTH, loop.ARRAY_COUNT]] = code.address, layout.width, len(arrays)

    def make_room_for(self, steps: int) -> None:
        """Lets the log of actions hold episodes of this length, as far as its limits allow."""
        count, before, size = self.log.shape
        steps = min(steps, log_capacity(size), _MOST_LOG_BYTES // (4 * size * count))
        if steps > before:
            earlier, self.log = self.log, self._hold(loop.LOG, np.zeros((count, steps, size), np.float32))
            self.log[:, :before] = earlier
            self.block[loop.LOG_STEPS] = steps

    def _describe_observations(self, layout: ObservationLayout, exchange: Exchange) -> None:
        buffer = self.buffer.ctypes.data
        self._bounds: list[np.ndarray] = []
        parts = []

        def source(path: Any) -> tuple[int, int, int]:
            part = exchange.observed[path]
            return buffer + part.offset, loop.DTYPES.index(part.dtype), math.prod(part.shape)

        for vector in layout.vectors:
            offset, stride = self.now.places[VECTOR]
            how, bounds = loop.AS_FLOAT, 0
            if vector.one_hot_starts is not None:
                columns = [vector.leaf.low.ravel(), vector.leaf.counts, vector.one_hot_starts]
                self._bounds.append(np.stack([np.asarray(column, np.int64) for column in columns], axis=1))
                how, bounds = loop.ONE_HOT, self._bounds[-1].ctypes.data
            target = offset + 4 * vector.span.start, stride
            width = 4 * (vector.span.stop - vector.span.start)
            parts.append((how, *source(vector.path), *target, 1, vector.leaf.size, width, bounds))
        for image in layout.images:
            how = loop.AS_BYTE if image.dtype == np.uint8 else loop.AS_FLOAT
            planes = image.leaf.shape[-1] if image.channels_last else 1, math.prod(image.shape[1:])
            parts.append((how, *source(image.path), *self.now.places[image.key], *planes, 0, 0))
        self._hold(loop.PARTS, np.array(parts, np.int64))
        raw = buffer + exchange.observation_at, exchange.size - exchange.observation_at
        self.block[[loop.PART_COUNT, loop.RAW, loop.RAW_SIZE]] = len(parts), *raw
        if not (mask := layout.mask):
            return
        given = [(buffer + exchange.mask_at + CELL * n, loop.DTYPES.index("float64")) for n in range(mask.size)]
        if mask.is_in_observation:
            found = [(source(path), leaf) for path, leaf in leaves(layout.space) if path[0] == MASK]
            given = [(at + n * leaf.dtype.itemsize, dtype) for (at, dtype, size), leaf in found for n in range(size)]
        self._hold(loop.MASK_PLACES, np.array(given, np.int64)[mask.columns()])
        self._hold(loop.CHOICES, np.array(mask.choices, np.int64))
        self.block[[loop.MASK_SIZE, loop.MASK_AT]] = mask.size, self.now.places[MASK][0]
        self.block[[loop.ASKS_FOR_MASK, loop.CHOICE_COUNT]] = exchange.asks_for_mask, len(mask.choices)


def _columns(actions: ActionLayout) -> np.ndarray:
    """For each column of an action row: how it is decoded, and its first choice, or its scale, centre and bounds."""
    table = np.zeros((actions.size, loop.COLUMN_CELLS), np.int64)
    for path, leaf in leaves(actions.space):
        own = table[actions.starts[path] :][: leaf.size]
        if is_discrete(leaf):
            own[:, 0], own[:, 1] = loop.CHOICE, leaf.low.ravel()
            continue
        own[:, 0] = {"float32": loop.SINGLE, "float64": loop.DOUBLE}.get(leaf.dtype.name, loop.ROUNDED)
        largest = float(np.finfo(leaf.dtype).max) if leaf.dtype.kind == "f" else 2.0**62
        centre, scale, _ = scaling(leaf)
        bounds = (bound.ravel().astype(np.float64).clip(-largest, largest) for bound in (leaf.low, leaf.high))
        own.view(np.float64)[:, 1:] = np.stack([scale, centre, *bounds], axis=1)
    return table
