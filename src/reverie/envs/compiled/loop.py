"""The loop over rows: actions, time limits, checks, resets and statistics. It is compiled once, for all environments.

It reaches everything through a block of cells, whose names follow, and calls the environment at an address.
"""

from typing import Any

import numba
import numpy as np
from numba import types

from reverie.envs.checked import MAX_REWARD
from reverie.envs.compiled import exchange, rows
from reverie.envs.compiled.memory import (
    call_at,
    clear,
    copy,
    get,
    get_byte,
    get_double,
    get_float,
    publish,
    put,
    put_bits,
    put_byte,
    put_double,
    put_float,
    reader,
    release,
)
from reverie.envs.compiled.native_rng import episode_seed, mix
from reverie.envs.compiled.rows import CELL
from reverie.maths.jit import routine

# What a call does. COLLECT is a STEP and then a RESET, with a record of each episode that ended.
COLLECT, STEP, RESET, SETTLE = range(4)
# Why a call failed.
RAISED, BAD_RESULT, BAD_OBSERVATION, BAD_MASK, BAD_INFO = range(-1, -6, -1)
# The block: where it is now, for the watchdog, and what went wrong; ...
ROW, METHOD, CALLS, EXCEPTION, IS_RESETTING, FIRST_ROW, ENDED_COUNT = range(7)
# ... the environment and its rows; ...
ENTRY, COUNT, ROWS, WIDTH, BACKUP, BEFORE_RESET, SCRATCH, ARRAYS, ARRAY_COUNT, IS_IDLE, SEEDS = range(7, 18)
# ... how values are exchanged with it; ...
EXCHANGE, COLUMNS, ACTION_SIZE, RAW, RAW_SIZE, PARTS, PART_COUNT = range(18, 25)
MASK_PLACES, MASK_SIZE, MASK_AT, ASKS_FOR_MASK, CHOICES, CHOICE_COUNT = range(25, 31)
REPORTED, REPORTED_COUNT, NEEDED_COUNT, SUCCESS_AT, VALUES, SUMS = range(31, 37)
# ... and the arrays of a step.
ACTIONS, REWARD, TERMINATED, TRUNCATED, SUCCEEDED, INFO, NEXT, FRESH, NOW, BATCH_SIZE = range(37, 47)
KEYS, KEY_COUNT, LOG, LOG_STEPS, ENDED, ENDED_ROOM, BLOCK_SIZE = range(47, 54)

DTYPES = ("float32", "float64", "uint8", "bool", "int64", "int32", "int16", "int8", "uint16", "uint32", "uint64")
CHOICE, SINGLE, DOUBLE, ROUNDED = range(4)  # how a column of an action row is decoded
AS_FLOAT, AS_BYTE, ONE_HOT = range(3)  # how a part of an observation is written
COLUMN_CELLS, PART_CELLS = 5, 10
RECORD = rows.SEED + 1  # an ended episode's record is the start of its row
_LARGEST = float(np.finfo(np.float32).max)
# For a function with one caller. LLVM would optimise it once alone, and again for each caller above it.
_pasted: Any = numba.njit(inline="always")
_int32, _int16, _int8 = reader(types.int32), reader(types.int16), reader(types.int8)
_uint16, _uint32, _uint64 = reader(types.uint16), reader(types.uint32), reader(types.uint64)


@routine
def _number(address: int, index: Any, dtype: int) -> Any:
    """An item of an array whose dtype has that place in `DTYPES`."""
    if dtype <= 1:
        return get_double(address, index) if dtype else np.float64(get_float(address, index))
    if dtype <= 4:
        return np.float64(get(address, index) if dtype == 4 else np.int64(get_byte(address, index)))
    if dtype <= 6:
        return np.float64(_int32(address, index) if dtype == 5 else _int16(address, index))
    if dtype <= 8:
        return np.float64(_int8(address, index) if dtype == 7 else _uint16(address, index))
    return np.float64(_uint32(address, index) if dtype == 9 else _uint64(address, index))


@routine
def _settle(block: int, row: int) -> None:
    """Brings the arrays that a call has bound to attributes into the row. A view of another one stays a view."""
    table, scratch, count = get(block, ARRAYS), get(block, SCRATCH), get(block, ARRAY_COUNT)
    for each in range(count):
        slot, home, size = get(table, 3 * each), get(table, 3 * each + 1), get(table, 3 * each + 2)
        start = get(row, slot)
        holder, largest = each, -1
        for other in range(count):
            first, length = get(row, get(table, 3 * other)), get(table, 3 * other + 2)
            if first <= start and start + size <= first + length and length > largest:
                holder, largest = other, length
        put(scratch, slot, get(table, 3 * holder + 1) + start - get(row, get(table, 3 * holder)))
        put(scratch, slot + 1, holder == each and start != home)
        if get(scratch, slot + 1):
            copy(scratch + home, row + start, size)
    for each in range(count):
        slot, home = get(table, 3 * each), get(table, 3 * each + 1)
        if get(scratch, slot + 1):
            copy(row + home, scratch + home, get(table, 3 * each + 2))
        release(get(row, slot + 1))
        put(row, slot, get(scratch, slot))
        put(row, slot + 1, 0)
    put(row, rows.HAS_MOVED, 0)


@routine
def _fails(block: int, row: int, method: Any) -> Any:
    publish(block, METHOD, method)
    has_raised = call_at(get(block, ENTRY), block + CELL * EXCEPTION, method, row, get(block, EXCHANGE))
    if get(row, rows.HAS_MOVED):
        _settle(block, row)
    return has_raised


@_pasted
def _decode(block: int, action: int) -> None:
    """As `ActionLayout.decode` does."""
    out = get(block, EXCHANGE) + CELL * exchange.ACTIONS
    for index in range(get(block, ACTION_SIZE)):
        column = get(block, COLUMNS) + CELL * COLUMN_CELLS * index
        how, value = get(column, 0), np.float64(get_float(action, index))
        if how == CHOICE:
            put(out, index, np.int64(value) + get(column, 1))
            continue
        value = value * get_double(column, 1) + get_double(column, 2)
        value = get_double(column, 3) if value < get_double(column, 3) else value
        value = get_double(column, 4) if value > get_double(column, 4) else value
        if how == ROUNDED:
            put(out, index, np.rint(value))
        else:
            put_double(out, index, np.float64(np.float32(value)) if how == SINGLE else value)


@_pasted
def _write_part(part: int, index: int, batch: int) -> Any:
    """As `ObservationLayout.write` does. Returns whether the part is sound."""
    how, source, dtype, size = get(part, 0), get(part, 1), get(part, 2), get(part, 3)
    target = batch + get(part, 4) + index * get(part, 5)
    is_sound = True
    if how == ONE_HOT:
        clear(target, get(part, 8))
        for item in range(size):
            bounds = get(part, 9) + 3 * CELL * item
            place = np.int64(_number(source, item, dtype)) - get(bounds, 0)
            if not 0 <= place < get(bounds, 1):
                return False
            put_float(target, get(bounds, 2) + place, 1.0)
        return True
    channels, pixels = get(part, 6), get(part, 7)
    if channels == 1 and how == AS_FLOAT and dtype == 0:
        for item in range(size):
            is_sound &= abs(get_float(source, item)) <= _LARGEST
            put_float(target, item, get_float(source, item))
        return is_sound
    if channels == 1 and how == AS_BYTE:
        copy(target, source, size)
        return True
    for plane in range(size // pixels):
        first = plane // channels * channels * pixels + plane % channels
        for pixel in range(pixels):
            if how == AS_BYTE:
                put_byte(target, plane * pixels + pixel, get_byte(source, first + pixel * channels))
            else:
                value = _number(source, first + pixel * channels, dtype)
                is_sound &= abs(value) <= _LARGEST
                put_float(target, plane * pixels + pixel, value)
    return is_sound


@_pasted
def _write_mask(block: int, target: int, is_final: bool) -> Any:
    """As `MaskLayout.read` does. Returns whether the mask is sound."""
    places, option = get(block, MASK_PLACES), 0
    for choice in range(get(block, CHOICE_COUNT)):
        allows_any = False
        for _ in range(get(get(block, CHOICES), choice)):
            flag = _number(get(places, 2 * option), np.int64(0), get(places, 2 * option + 1))
            if flag != 0 and flag != 1:
                return False
            put_byte(target, option, flag == 1)
            allows_any |= flag == 1
            option += 1
        if not allows_any:
            for each in range(get(block, MASK_SIZE)):
                put_byte(target, each, 1)
            return is_final
    return True


@routine
def _observe(block: int, row: int, index: int, batch: int) -> Any:
    clear(get(block, RAW), get(block, RAW_SIZE))
    if _fails(block, row, np.int64(exchange.OBSERVE)):
        return RAISED
    for part in range(get(block, PART_COUNT)):
        if not _write_part(get(block, PARTS) + CELL * PART_CELLS * part, index, batch):
            return BAD_OBSERVATION
    size = get(block, MASK_SIZE)
    if get(block, ASKS_FOR_MASK):
        if _fails(block, row, np.int64(exchange.MASK_OF)):
            return RAISED
        if get(get(block, EXCHANGE), exchange.MASK_SIZE) != size:
            return BAD_MASK
    if size and not _write_mask(block, batch + get(block, MASK_AT) + index * size, get(row, rows.IS_OVER) != 0):
        return BAD_MASK
    return 0


@_pasted
def _note_report(block: int, row: int, index: int) -> Any:
    """The agent's keys come first among the reported values. Returns whether each of those is finite."""
    reported, count = get(block, REPORTED), get(block, REPORTED_COUNT)
    copy(get(block, VALUES) + CELL * count * index, reported, CELL * count)
    for key in range(get(block, NEEDED_COUNT)):
        if not abs(get_double(reported, key)) < np.inf:
            return False
        put_float(get(block, INFO), key * get(block, COUNT) + index, get_double(reported, key))
    if get(block, SUCCESS_AT) >= 0:
        is_success = get_double(reported, get(block, SUCCESS_AT)) != 0
        put(row, rows.SUCCESS, is_success or get(row, rows.SUCCESS) == 1)
        put(row, rows.FINAL_SUCCESS, is_success)
    return True


@_pasted
def _step(block: int, row: int, index: int) -> Any:
    size, length = 4 * get(block, ACTION_SIZE), get(row, rows.LENGTH)
    action = get(block, ACTIONS) + index * size
    if length < get(block, LOG_STEPS):
        copy(get(block, LOG) + (index * get(block, LOG_STEPS) + length) * size, action, size)
    put(row, rows.LENGTH, length + 1)
    _decode(block, action)
    if _fails(block, row, np.int64(exchange.ADVANCE)):
        return RAISED
    reward = get_double(get(block, EXCHANGE), exchange.REWARD)
    flag = get_double(get(block, EXCHANGE), exchange.TERMINATED)
    if not (abs(reward) <= MAX_REWARD and (flag == 0 or flag == 1)):
        return BAD_RESULT
    if get(block, REPORTED_COUNT):
        if _fails(block, row, np.int64(exchange.REPORT)):
            return RAISED
        if not _note_report(block, row, index):
            return BAD_INFO
    is_over = flag == 1 or length + 1 >= get(row, rows.LIMIT)
    put(row, rows.IS_OVER, is_over)
    status = _observe(block, row, index, get(block, NEXT))
    if status:
        return status
    put_double(row, rows.TOTAL, get_double(row, rows.TOTAL) + reward)
    put_double(get(block, REWARD), index, reward)
    put_byte(get(block, TERMINATED), index, flag == 1)
    put_byte(get(block, TRUNCATED), index, is_over and flag == 0)
    success = get(row, rows.SUCCESS)
    put_byte(get(block, SUCCEEDED), index, is_over and (success == 1 or (success < 0 and flag == 1 and reward > 0)))
    return 0


@_pasted
def _reset(block: int, row: int, index: int) -> Any:
    seed = get(get(block, SEEDS), index)
    seed = episode_seed(get(row, rows.STREAM), get(row, rows.BEGUN)) if seed < 0 else seed
    clear(row, CELL * rows.SUCCESS)
    put_bits(row, rows.RNG, mix(np.uint64(seed)))
    put(row, rows.SUCCESS, -1)
    put(row, rows.FINAL_SUCCESS, -1)
    put(row, rows.SEED, seed)
    put(row, rows.IS_OVER, 0)
    copy(get(block, BEFORE_RESET), row, get(block, WIDTH))
    put(row, rows.BEGUN, get(row, rows.BEGUN) + 1)
    if _fails(block, row, np.int64(exchange.START)):
        return RAISED
    return _observe(block, row, index, get(block, FRESH))


@routine
def _show(block: int, index: int, batch: int) -> None:
    """Makes a row of that batch the observation to act on."""
    for key in range(get(block, KEY_COUNT)):
        size = get(get(block, KEYS), 2 * key + 1)
        offset = get(get(block, KEYS), 2 * key) + index * size
        copy(get(block, NOW) + offset, batch + offset, size)


@_pasted
def _add_to_sums(block: int) -> None:
    count, sums = get(block, REPORTED_COUNT), get(block, SUMS)
    for index in range(get(block, COUNT)):
        for key in range(0 if get_byte(get(block, IS_IDLE), index) else count):
            value = get_double(get(block, VALUES), count * index + key)
            if abs(value) < np.inf:
                put_double(sums, 2 * key, get_double(sums, 2 * key) + value)
                put_double(sums, 2 * key + 1, get_double(sums, 2 * key + 1) + 1)


def run(handle: int) -> Any:
    """`handle` has two cells: what to do, and the block. After a fault, `ROW` stays set.

    STEP returns how many episodes ended, and COLLECT whether its records are nearly full. Until a step is whole,
    it changes only what `BACKUP` holds a copy of.
    """
    mode, block = get(handle, 0), get(handle, 1)
    count, first, width, idle = get(block, COUNT), get(block, ROWS), get(block, WIDTH), get(block, IS_IDLE)
    if mode == SETTLE:
        for index in range(count):
            _settle(block, first + index * width)
        return 0
    publish(block, CALLS, get(block, CALLS) + 1)
    put(block, IS_RESETTING, 0)
    ended = 0
    if mode != RESET:
        if not get(block, FIRST_ROW):
            copy(get(block, BACKUP), first, count * width)
        for index in range(get(block, FIRST_ROW), count):
            if not get_byte(idle, index):
                publish(block, ROW, index)
                status = _step(block, first + index * width, index)
                if status:
                    return status
                ended += get(first + index * width, rows.IS_OVER)
    records = get(block, ENDED_COUNT)
    if mode == RESET or (mode == COLLECT and ended):
        put(block, IS_RESETTING, 1)
        for index in range(count):
            row = first + index * width
            if get(row, rows.IS_OVER) and not get_byte(idle, index):
                if mode == COLLECT and records < get(block, ENDED_ROOM):
                    copy(get(block, ENDED) + CELL * RECORD * records, row, CELL * RECORD)
                    records += 1
                publish(block, ROW, index)
                status = _reset(block, row, index)
                if status:
                    return status
                if mode == RESET:
                    _show(block, index, get(block, FRESH))
    publish(block, ROW, -1)
    if mode == RESET:
        return 0
    if get(block, REPORTED_COUNT):
        _add_to_sums(block)
    copy(get(block, NOW), get(block, NEXT), get(block, BATCH_SIZE))
    if mode == STEP:
        return ended
    for index in range(count if ended else 0):
        if not get(first + index * width, rows.LENGTH):
            _show(block, index, get(block, FRESH))
    put(block, ENDED_COUNT, records)
    return np.int64(records + count > get(block, ENDED_ROOM))
