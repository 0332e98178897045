"""Rules for softmax, layer norms and convolutions."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from reverie.compiler.tape.kernels.instruction import Kernel
from reverie.compiler.tape.kernels.layers import Softmax
from reverie.compiler.tape.kernels.pointwise import Map
from reverie.compiler.tape.kernels.reductions import Reduce
from reverie.compiler.tape.rules.products import multiply, transposed
from reverie.compiler.tape.rules.reductions import reduce
from reverie.compiler.tape.rules.registry import in_float32, rule
from reverie.compiler.tape.table import LeftToPyTorch, Table
from reverie.compiler.tracing.trace import View

_MOST_PATCHED = 2**20  # elements; PyTorch convolves more than that without copying each patch


def _room_for(view: View) -> View:
    """The view itself if it is dense. Otherwise write to this, and `_settle` it."""
    return view if view.is_dense else View.new(view.shape, view.dtype)


def _settle(table: Table, view: View, room: View) -> None:
    if room is not view:
        table.copy(view, room)


def _softmax(variant: Softmax, table: Table, out: View, logits: View, dim: int, *_: Any) -> None:
    target = out.axis_last(dim)
    room = _room_for(target)
    notes = View.new((*room.shape[:-1], 1), torch.float32)
    table.over_rows(Kernel.SOFTMAX, variant, room, table.dense_rows(logits.axis_last(dim)), notes)
    _settle(table, target, room)


def _softmax_backward(
    variant: Softmax, table: Table, out: View, gradient: View, result: View, dim: int, _: Any
) -> None:
    target = out.axis_last(dim)
    room = _room_for(target)
    inputs = (table.dense_rows(view.axis_last(dim)) for view in (gradient, result))
    table.over_rows(Kernel.SOFTMAX_BACKWARD, variant, room, *inputs)
    _settle(table, target, room)


for _name, _variant in {"_softmax": Softmax.PLAIN, "_log_softmax": Softmax.LOG, "_safe_softmax": Softmax.SAFE}.items():
    rule(_name, when=in_float32)(functools.partial(_softmax, _variant))
    rule(f"{_name}_backward_data", when=in_float32)(functools.partial(_softmax_backward, _variant))


def _as_rows(table: Table, view: View, width: int) -> View:
    return table.dense(view).reshape(view.size // width, width)


def _row(table: Table, view: View | None, width: int, otherwise: float) -> View:
    return _as_rows(table, view or table.copy(View.new((width,), torch.float32), otherwise), width)


@rule("native_layer_norm", when=in_float32)
def _layer_norm(
    table: Table, outs: Sequence[View], source: View, shape: Sequence[int], gain: Any, shift: Any, eps: float
) -> None:
    width = math.prod(shape)
    results = [view.reshape(source.size // width, size) for view, size in zip(outs, (width, 1, 1), strict=True)]
    inputs = (_as_rows(table, source, width), _row(table, gain, width, 1), _row(table, shift, width, 0))
    table.over_rows(Kernel.LAYER_NORM, 0, *results, *inputs, table.view(eps, torch.float32))


@rule("native_layer_norm_backward", when=in_float32)
def _layer_norm_backward(
    table: Table, outs: Sequence[View | None], gradient: View, source: View, shape: Sequence[int], *others: Any
) -> None:
    width, (means, scales, gain, *_) = math.prod(shape), others
    out = (outs[0] or View.new(source.shape, source.dtype)).reshape(source.size // width, width)
    sums = [table.copy(view or View.new(shape, source.dtype), 0).reshape(width) for view in outs[1:]]
    inputs = [_as_rows(table, view, width) for view in (gradient, source)]
    inputs += [_as_rows(table, means, 1), _as_rows(table, scales, 1), _row(table, gain, width, 1)]
    table.over_rows(Kernel.LAYER_NORM_BACKWARD, 0, out, *sums, *inputs)


def _channels_last(view: View) -> View:
    return view.axis_last(1)


class _Patches(NamedTuple):
    """A convolution is a linear layer over patches. Here, images and weights have their channels last."""

    places: tuple[int, ...]  # the output's size along each axis of the image
    sides: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @classmethod
    def of(cls, out: View, weight: View, geometry: Sequence[Any]) -> "_Patches":
        *steps, is_transposed, _, groups = geometry[:6]
        elements = out.size // out.shape[1] * (weight.size // weight.shape[0])
        if is_transposed or groups != 1 or elements > _MOST_PATCHED or not in_float32(out):
            raise LeftToPyTorch
        axes = len(out.shape) - 2
        return cls(out.shape[2:], weight.shape[2:], *(tuple(each) * (axes // len(each)) for each in steps))

    def padded(self, table: Table, images: View) -> tuple[View, View]:
        """Zeros of the padded size, and the place of the images within them."""
        sizes = [size + 2 * pad for size, pad in zip(images.shape[1:-1], self.padding, strict=True)]
        inner = whole = table.copy(View.new((images.shape[0], *sizes, images.shape[-1]), images.dtype), 0)
        for axis, pad in enumerate(self.padding, 1):
            inner = inner.narrow(axis, pad, images.shape[axis])
        return whole, inner

    def over(self, images: View) -> View:
        """[batch, places..., sides..., channels], overlapping."""
        by_batch, *by_axis, by_channel = images.strides
        steps = [a * b for each in (self.strides, self.dilation) for a, b in zip(by_axis, each, strict=True)]
        shape = (images.shape[0], *self.places, *self.sides, images.shape[-1])
        return images.strided(shape, (by_batch, *steps, by_channel))

    def matrix(self, table: Table, images: View) -> View:
        """A row for each patch. The backward pass finds the forward pass's."""

        def cut() -> View:
            source = images
            if any(self.padding):
                source, inner = self.padded(table, images)
                table.copy(inner, images)
            return _as_rows(table, self.over(source), math.prod(self.sides) * images.shape[-1])

        return table.remembered(self, images, cut)


@rule("convolution")
def _convolution(table: Table, out: View, source: View, weight: View, bias: View | None, *geometry: Any) -> None:
    patches = _Patches.of(out, weight, geometry).matrix(table, _channels_last(source))
    kernels, target = _as_rows(table, _channels_last(weight), patches.shape[1]), _channels_last(out)
    room = _room_for(target)
    multiply(table, room.reshape(patches.shape[0], out.shape[1]), patches, transposed(kernels), bias)
    _settle(table, target, room)


@rule("convolution_backward")
def _convolution_backward(
    table: Table, outs: Sequence[View | None], gradient: View, source: View, weight: View, _: Any, *geometry: Any
) -> None:
    patches, images = _Patches.of(gradient, weight, geometry), _channels_last(source)
    slopes, width = _as_rows(table, _channels_last(gradient), gradient.shape[1]), weight.size // weight.shape[0]
    of_source, of_weight, of_bias = outs
    if of_weight:
        target = _channels_last(of_weight)
        room = _room_for(target)
        multiply(table, room.reshape(weight.shape[0], width), transposed(slopes), patches.matrix(table, images))
        _settle(table, target, room)
    if of_bias:
        reduce(Reduce.SUM, table, of_bias, slopes, 0)
    if of_source:
        kernels = _as_rows(table, _channels_last(weight), width)
        shares = multiply(table, View.new((slopes.shape[0], width), source.dtype), slopes, kernels)
        whole, inner = patches.padded(table, images)
        overlapping = patches.over(whole)
        table.write(overlapping, Map.ADD, overlapping, shares.reshape(*overlapping.shape))
        table.copy(_channels_last(of_source), inner)
