"""Sees a function's calls to PyTorch before the dispatcher does, and restates those that a replay could not repeat."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from reverie.compiler.tracing.arrays import Array
from reverie.compiler.tracing.gradients import Gradients
from reverie.compiler.tracing.numbers import Number, Numbers, pinned, plain_value, replaced
from reverie.compiler.tracing.recorder import Recorder, unobserved
from reverie.compiler.tracing.trace import Untraceable

_TENSOR = torch._C.TensorBase.__dict__
_READS_ALL_VALUES = {Tensor.tolist, Tensor.__array__, Tensor.__repr__, Tensor.__dlpack__, Tensor.untyped_storage}
_READS_ONE_VALUE = {Tensor.__bool__: bool, Tensor.__float__: float, Tensor.__int__: int, Tensor.__index__: int}
_WHOLE_RECURRENT_LAYERS = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
_RUNS_HOOKS = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_CONVERSIONS = {torch.tensor: True, torch.as_tensor: False, torch.asarray: False}  # with whether each copies
# With a tensor in a number's stead, these round just as they do with the number.
_TAKE_TENSORS = {
    *("add", "sub", "mul", "div", "true_divide", "truediv", "radd", "rmul", "iadd", "isub", "imul", "idiv", "itruediv"),
    *("lt", "le", "gt", "ge", "eq", "ne", "lerp", "where", "fill", "masked_fill", "broadcast_tensors", "copy"),
}
_FACTORS = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}
_CLAMPS = {"clamp": ("min", "max"), "clip": ("min", "max"), "clamp_min": ("min",), "clamp_max": ("max",)}
_FOREACH_AS = {"norm": torch.linalg.vector_norm, "maximum": Tensor.clamp_min, "maximum_": Tensor.clamp_min_}
_FOREACH_AS |= {"minimum": Tensor.clamp_max, "minimum_": Tensor.clamp_max_, "pow": pow}


def _leaves(nested: Any) -> Iterator[Any]:
    for item in nested:
        if type(item) in (list, tuple):
            yield from _leaves(item)
        else:
            yield item


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """PyTorch's own reads the indices on the host, to check them. A scatter checks them where it runs."""
    if num_classes < 0:
        raise Untraceable("uses one_hot without num_classes, whose result has no fixed shape", "give num_classes")
    return tensor.new_zeros((*tensor.shape, num_classes)).scatter_(-1, tensor[..., None], 1)


class Calls(TorchFunctionMode):
    """Gives varying numbers to operations as tensors, takes `foreach` apart, and follows `.grad` and `.item()`."""

    def __init__(
        self, recorder: Recorder, numbers: Numbers, gradients: Gradients, unwatched: Callable[[], Any]
    ) -> None:
        super().__init__()
        self.recorder = recorder
        self.numbers = numbers
        self.gradients = gradients
        self.unwatched = unwatched
        self.reads_tensors = False  # Python needs the value of a tensor from outside before each replay

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if self.recorder.is_paused:
            return function(*arguments, **keywords or {})
        if function in _RUNS_HOOKS or any(map(callable, (*arguments, *(keywords or {}).values()))):
            return self._call(function, arguments, keywords or {})
        with self.unwatched():  # the rest of the call follows from its arguments
            return self._call(function, arguments, keywords or {})

    def _call(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        name = function.__name__
        if name in ("__get__", "__set__", "__delete__"):
            return self._attribute(function, arguments)
        leaves = list(_leaves((*arguments, *keywords.values())))
        kinds = set(map(type, leaves))
        if torch.is_grad_enabled() and name not in ("detach", "contiguous"):
            self.gradients.before_recording(name, [each for each in leaves if isinstance(each, Tensor)])
        if Array in kinds:
            return self._with_arrays(function, arguments, keywords)
        if name.startswith("_foreach_") and (Number in kinds or self._is_for_the_host(arguments)):
            return self._one_by_one(name.removeprefix("_foreach_"), arguments, keywords)
        if function in _READS_ALL_VALUES:
            raise Untraceable(f"reads a tensor's values in Python, with {name.strip('_')}", "return the tensor")
        if function is Tensor.item:
            return self._item(arguments[0])
        if function in _READS_ONE_VALUE and arguments[0] is not self.recorder.requirement:
            number = self._item(arguments[0])
            return _READS_ONE_VALUE[function](number)
        if function is Tensor.numpy:
            if arguments[0].requires_grad and not keywords.get("force"):
                function(*arguments)  # which raises PyTorch's own error
            return Array(arguments[0].detach().cpu(), "what .numpy() gives")
        if Number in kinds or isinstance(keywords.get(_FACTORS.get(name.rstrip("_"), "")), Tensor):
            return self._with_numbers(function, name.strip("_"), list(arguments), dict(keywords))
        if function is torch.nn.functional.one_hot:
            return _one_hot(*arguments, **keywords)
        if function in _WHOLE_RECURRENT_LAYERS:
            with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # so that it comes as its cells
                return function(*arguments, **keywords)
        if name in ("register_hook", "register_post_accumulate_grad_hook", "retain_grad", "requires_grad_"):
            self.gradients.require_unchanged(arguments[0], name)
        return function(*arguments, **keywords)

    def _attribute(self, function: Any, arguments: Any) -> Any:
        descriptor, tensor, is_set = function.__self__, arguments[0], function.__name__ != "__get__"
        if descriptor is _TENSOR["grad"] or descriptor is _TENSOR["_grad"]:
            self.gradients.touch(tensor, is_read=not is_set)
        elif descriptor is _TENSOR["requires_grad"] and is_set:
            self.gradients.require_unchanged(tensor, "requires_grad")
        elif descriptor is _TENSOR["data"] and is_set:
            with unobserved():
                is_in_place = self.recorder.view(tensor) == self.recorder.view(arguments[1])  # as after .data += x
            if not is_in_place:
                raise Untraceable("assigns to a tensor's .data", "use .data.copy_()")
        return function(*arguments)

    def _item(self, tensor: Tensor) -> Any:
        with self.recorder.paused(), unobserved():
            value = tensor.item()
            reader = self.recorder.host_values.reader_of(self.recorder.view(tensor))
        if reader is None:
            wide = tensor.detach().reshape(()).to(torch.float64 if type(value) is float else torch.int64, copy=True)
            number = self.numbers.from_trace(wide, value)
        else:
            self.reads_tensors = True
            number = Number(self.numbers, value, "a tensor's value, which it reads in Python", reader)
        return number.pinned() if type(value) is bool else number

    def _is_for_the_host(self, arguments: Any) -> bool:
        return all(each.is_cpu for each in _leaves(arguments) if isinstance(each, Tensor))

    def _one_by_one(self, name: str, arguments: Any, keywords: dict[str, Any]) -> Any:
        """A `foreach` operation, as the same one on each tensor."""
        single = _FOREACH_AS.get(name) or getattr(Tensor, name, None)
        if single is None:
            return getattr(torch, f"_foreach_{name}")(*replaced(pinned, arguments), **replaced(pinned, keywords))
        count = next(len(each) for each in arguments if type(each) in (list, tuple))
        columns = [each if type(each) in (list, tuple) else itertools.repeat(each, count) for each in arguments]
        if name.startswith("addc") and len(columns) == 4 and isinstance(arguments[3], Tensor):
            columns[3] = arguments[3].unbind()
        results = []
        for row in zip(*columns, strict=True):
            options = keywords | ({"value": row[3]} if name.startswith("addc") and row[3:] else {})
            results.append(pow(*row) if single is pow else self._call(single, row[:3], options))
        return arguments[0] if name.endswith("_") else results

    def _with_arrays(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        if function in _CONVERSIONS and type(arguments[0]) is Array:
            dtype = arguments[1] if arguments[1:] else keywords.get("dtype")
            tensor = arguments[0].tensor.to(device=keywords.get("device"), dtype=dtype, copy=_CONVERSIONS[function])
            return tensor.requires_grad_() if keywords.get("requires_grad") else tensor
        is_operator = function.__name__.strip("_") in _TAKE_TENSORS and isinstance(arguments[0], Tensor)
        if is_operator or function in (Tensor.__getitem__, Tensor.__setitem__):  # these take arrays as they are
            indices = replaced(lambda each: each.tensor if type(each) is Array else each, arguments)
            return self._call(function, indices, keywords)
        array = next(each for each in _leaves((*arguments, *keywords.values())) if type(each) is Array)
        raise array.taken_for_a_tensor()

    def _with_numbers(self, function: Any, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        like = next((each for each in reversed(arguments) if isinstance(each, Tensor)), None)
        if name in ("tensor", "as_tensor", "scalar_tensor", "full", "full_like", "new_full", "new_tensor"):
            return self._filled(function, arguments, keywords)
        if name.startswith("fused_") and type(keywords.get("lr")) is Number:
            keywords["lr"] = self.numbers.slot(keywords["lr"], torch.float32, arguments[0][0].device)
        if like is not None and name in _FACTORS and _FACTORS[name] in keywords:
            factor, scaled = keywords.pop(_FACTORS[name]), arguments[1]
            arguments[1] = scaled * (factor.beside(like) if type(factor) is Number else factor)
        if like is not None and name in _CLAMPS:
            keywords |= dict(zip(_CLAMPS[name], arguments[1:], strict=False))
            arguments = arguments[:1]
            bounds = {end: bound for end, bound in keywords.items() if bound is not None}
            keywords = {end: self._as_tensor(bound, arguments[0]) for end, bound in bounds.items()}
        elif like is not None and name in _TAKE_TENSORS and not (name == "where" and like.dtype == torch.bool):
            like = arguments[0] if name in ("masked_fill", "lerp") else like
            arguments = [self._as_tensor(each, like) if type(each) is Number else each for each in arguments]
        return function(*replaced(pinned, arguments), **replaced(pinned, keywords))

    def _as_tensor(self, value: Any, like: Tensor) -> Tensor:
        if type(value) is Number:
            return value.beside(like)
        if isinstance(value, Tensor):
            return value
        return torch.full((), value, dtype=torch.result_type(like, value), device=like.device)

    def _filled(self, function: Callable[..., Tensor], arguments: list[Any], keywords: dict[str, Any]) -> Tensor:
        """A tensor that is made from numbers."""
        *others, values = arguments
        leaves = list(_leaves([values]))
        if any(type(each) is Number for each in _leaves((*others, *keywords.values()))):
            return function(*replaced(pinned, arguments), **replaced(pinned, keywords))
        with self.recorder.paused():
            like = function(*others, replaced(plain_value, values), **keywords)
        slot = functools.partial(self.numbers.slot, dtype=like.dtype, device=like.device)
        plain = functools.partial(torch.full, (), dtype=like.dtype, device=like.device)
        parts = [slot(each) if type(each) is Number else plain(each) for each in leaves]
        made = torch.stack(parts).view(like.shape) if type(values) in (list, tuple) else parts[0].expand(like.shape)
        return made.clone(memory_format=torch.contiguous_format).requires_grad_(like.requires_grad)
