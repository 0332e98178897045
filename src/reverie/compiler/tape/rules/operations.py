"""Rules for the operations of an optimiser's step, and for reverie's own, by the names of their PyTorch definitions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from reverie.compiler.tape.kernels.instruction import Kernel
from reverie.compiler.tape.kernels.pointwise import Map
from reverie.compiler.tape.rules.products import sgemm_arguments, transposed
from reverie.compiler.tape.rules.registry import in_float32, rule
from reverie.compiler.tape.table import Axis, LeftToPyTorch, Table
from reverie.compiler.tracing.trace import Buffer, View


def _flat(view: View) -> View:
    """In the order of its memory, which a parameter shares with its gradient and moments."""
    in_order = view.in_memory_order()
    if not (in_order.is_dense and view.dtype == torch.float32):
        raise LeftToPyTorch
    return in_order.reshape(view.size)


def _is_whole_norm(source: Any, order: float = 2, dim: Any = None, *_: Any, dtype: Any = None) -> bool:
    strides = source.strides if isinstance(source, View) else source.stride()
    is_dense = View(Buffer(0), 0, tuple(source.shape), strides, source.dtype).in_memory_order().is_dense
    return order == 2 and dim is None and dtype is None and source.dtype == torch.float32 and is_dense


@rule("linalg_vector_norm", when=_is_whole_norm)
def _norm(table: Table, out: View, source: View, *_: Any, **__: Any) -> None:
    table.over_rows(Kernel.NORM, 0, out.permute(), _flat(source), by=1)


@rule("adam_step")
def _adam_step(table: Table, _: None, *arguments: Sequence[Any]) -> None:
    *lists, steps, settings = arguments
    shared = [table.view(setting, torch.float64) for setting in settings]
    for *arrays, step in zip(*lists, steps, strict=True):
        if arrays[0].size:
            table.over_rows(Kernel.ADAM, 0, *map(_flat, arrays), step, *shared)
        else:
            table.write(step, Map.ADD, step, 1)


@rule("spread", when=in_float32)
def _spread(table: Table, out: View, probabilities: View, places: View) -> None:
    table.over_rows(Kernel.SPREAD, 0, out, probabilities, places)


def _by_option(table: Table, results: View, choices: View, inputs: View, weights: View, *gradients: View) -> None:
    (heads, options, outputs, width), rows = weights.shape, inputs.shape[0]
    own_inputs, own_results = View.new((rows, width), torch.float32), View.new((rows, outputs), torch.float32)
    # Each view as [heads, options, rows, columns].
    views = [table.dense_rows(results).permute(1, 0, 2).unsqueeze(1), transposed(choices).unsqueeze(1).unsqueeze(-1)]
    views += [table.constant(np.arange(options).reshape(-1, 1, 1), torch.int64), table.dense_rows(inputs)]
    views += [weights := table.dense(weights), own_inputs, own_results]
    matrix = weights.permute(2, 3)
    if gradients:
        views += [sgemm_arguments(table, own_inputs, own_results, matrix, adds=False, changes=True), *gradients]
        views.append(sgemm_arguments(table, matrix, transposed(own_results), own_inputs, adds=False, changes=True))
    else:
        views.append(sgemm_arguments(table, own_results, own_inputs, transposed(matrix), adds=False, changes=True))
    views = [view.expand((heads, options, *(1, 1, *view.shape)[-2:])) for view in views]
    views[5] = views[5].strided(views[5].shape, (0, 0, width, 1))  # the kernel reads the width off its stride
    sizes = (heads, options, rows, outputs)
    by_head, by_option, *tile = (Axis(size, tuple(view.strides[n] for view in views)) for n, size in enumerate(sizes))
    table.add(Kernel.CHOSEN_LINEAR, bool(gradients), views, *tile, loops=[by_option, by_head]).extra = options


@rule("chosen_products", when=in_float32)
def _chosen_products(table: Table, out: View, start: View, inputs: View, weights: View, choices: View) -> None:
    _by_option(table, table.copy(out, start), choices, inputs, weights)


@rule("chosen_gradients", when=in_float32)
def _chosen_gradients(
    table: Table, outs: Sequence[View], gradient: View, inputs: View, weights: View, choices: View
) -> None:
    _by_option(table, gradient, choices, inputs, weights, table.copy(outs[0], 0), outs[1])
