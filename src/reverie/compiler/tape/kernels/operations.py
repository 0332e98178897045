"""Kernels for reverie's own operations. Each is checked against the PyTorch definition that it names."""

import math

import numpy as np

from reverie.compiler.tape.kernels.instruction import (
    COLUMNS,
    EXTRA,
    ROWS,
    VARIANT,
    Operand,
    operand,
    place,
    read,
    word,
    write,
)
from reverie.compiler.tape.kernels.lanes import WIDTH, fma, magnitude, peek, poke, select, splat, sqrt
from reverie.compiler.tape.kernels.products import SGEMM_K, SGEMM_ROWS, sgemm
from reverie.maths.jit import inline

# A dead unit's moments decay into denormal numbers, on which some processors are very slow.
_NEGLIGIBLE = 1e-35


def adam(at: int) -> bool:
    """`tracing.adam.adam_step`, for one parameter as a dense row.

    Operands: the weights, gradients, first and second moments and step count, and then in float64 the learning rate,
    β1, β2, epsilon and the weight decay.
    """
    weights, gradients, firsts, seconds = operand(at, 0), operand(at, 1), operand(at, 2), operand(at, 3)
    rate, columns = peek(np.float64, operand(at, 5)[0]), word(at, COLUMNS)
    beta1, beta2 = peek(np.float64, operand(at, 6)[0]), peek(np.float64, operand(at, 7)[0])
    eps, decay = peek(np.float64, operand(at, 8)[0]), peek(np.float64, operand(at, 9)[0])
    count = peek(np.float32, operand(at, 4)[0]) + np.float32(1)
    poke(operand(at, 4)[0], count)
    step_size = rate / (1 - math.pow(beta1, count))
    correction = 1 / math.sqrt(1 - math.pow(beta2, count))
    for column in range(0, columns, WIDTH):
        gradient = read(gradients, 0, column, columns)
        first = fma(read(firsts, 0, column, columns), beta1, gradient * (1 - beta1))
        second = fma(read(seconds, 0, column, columns), beta2, gradient * (1 - beta2) * gradient)
        write(firsts, 0, column, columns, select(magnitude(first) < _NEGLIGIBLE, 0, first))
        write(seconds, 0, column, columns, select(second < _NEGLIGIBLE, 0, second))
        decayed = read(weights, 0, column, columns) * (1 - rate * decay)
        write(weights, 0, column, columns, decayed - first * step_size / fma(sqrt(second), correction, eps))
    return True


def spread(at: int) -> bool:
    """`maths.categorical.spread`. Operands: the result, the probabilities, and their places."""
    out, masses, places, columns = operand(at, 0), operand(at, 1), operand(at, 2), word(at, COLUMNS)
    for row in range(word(at, ROWS)):
        for column in range(0, columns, WIDTH):
            write(out, row, column, columns, splat(np.float32, 0))
    # Neighbouring atoms mostly land on the same two, so rows take turns: each sum then need not wait for the last.
    for start in range(0, word(at, ROWS), WIDTH):
        for column in range(columns):
            for row in range(start, min(start + WIDTH, word(at, ROWS))):
                mass, where = peek(np.float32, place(masses, row, column)), peek(np.float32, place(places, row, column))
                lower = int(min(where, np.float32(columns - 2))) if where > 0 else 0
                upper_share, address = where - np.float32(lower), place(out, row, lower)
                poke(address, peek(np.float32, address) + mass * (np.float32(1) - upper_share))
                poke(address + 4, peek(np.float32, address + 4) + mass * upper_share)
    return True


@inline
def _add_row(target: Operand, to: int, source: Operand, of: int, columns: int, keeps: bool) -> None:
    for column in range(0, columns, WIDTH):
        lanes = read(source, of, column, columns)
        write(target, to, column, columns, lanes + read(target, to, column, columns) if keeps else lanes)


def chosen_linear(at: int) -> bool:
    """`nn.chosen.chosen_linear` or, as variant 1, its gradients, for one option of one head: a product over the rows
    that chose it. Fails on a choice that is not among the `EXTRA` options.

    Operands: the results or their gradient; the choices; this option's number; the inputs; its weights; room for the
    group's inputs and for its results; sgemm's arguments. For the gradients, then: the inputs', which is added to; the
    weights'; and a second sgemm's arguments.
    """
    results, choices, option = operand(at, 0), operand(at, 1), peek(np.int64, operand(at, 2)[0])
    inputs, weights, own_inputs, own_results = operand(at, 3), operand(at, 4), operand(at, 5), operand(at, 6)
    rows, outputs, width, is_backward = word(at, ROWS), word(at, COLUMNS), own_inputs[1] // 4, word(at, VARIANT)
    count = 0
    for row in range(rows):
        choice = peek(np.int64, place(choices, row, 0))
        if not 0 <= choice < word(at, EXTRA):
            return False
        if choice == option:
            _add_row(own_inputs, count, inputs, row, width, False)
            if is_backward:
                _add_row(own_results, count, results, row, outputs, False)
            count += 1
    arguments = operand(at, 7)[0]
    poke(arguments + SGEMM_ROWS, np.int32(count))
    if is_backward:
        poke(operand(at, 10)[0] + SGEMM_K, np.int32(count))
        sgemm(operand(at, 10)[0], own_results[0], own_inputs[0], operand(at, 9)[0])
        sgemm(arguments, own_results[0], weights[0], own_inputs[0])
    else:
        sgemm(arguments, own_inputs[0], weights[0], own_results[0])
    count = 0
    for row in range(rows):
        if peek(np.int64, place(choices, row, 0)) == option:
            if is_backward:
                _add_row(operand(at, 8), row, own_inputs, count, width, True)
            else:
                _add_row(results, row, own_results, count, outputs, True)
            count += 1
    return True
