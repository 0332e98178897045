"""Pastes a function's comprehensions and generator expressions into it, as loops.

numba takes no generator, and it reworks a list comprehension in ways that the later rewriting could not follow.
"""

import dis
from types import CellType, FunctionType
from typing import Any

from numba.core import ir, ir_utils
from numba.core.compiler import run_frontend

from reverie.envs.compiled.bytecode import acceptable
from reverie.envs.compiled.refusal import Refusal

_STOP_AT = {any: True, all: False}  # the truth of the item at which each has its answer
_TAKE_ALL = (sum, min, max, list, sorted)


def paste_comprehensions(code: Any) -> None:
    """Changes numba's form of a function."""
    while found := _next_call(code):
        label, place, made = found
        block = code.blocks[label]
        call = block.body[place]
        inner = _blocks_of(made, code)
        if made.code.co_name == "<genexpr>":
            _replace_yields(inner, _stop_for(call, code), block.scope)
        closure = ir_utils.get_definition(code, made.closure) if made.closure else None
        rest = ir.Block(block.scope, block.loc)
        rest.body, block.body = block.body[place + 1 :], [*block.body[:place], ir.Jump(min(inner), call.loc)]
        after = max(inner) + 1
        for part in inner.values():
            for statement in part.find_insts(ir.Assign):
                if isinstance(statement.value, ir.Arg):
                    statement.value = call.value.args[0]
                elif isinstance(statement.value, ir.FreeVar) and closure:
                    statement.value = closure.items[statement.value.index]
                elif isinstance(statement.value, ir.Expr) and statement.value.op == "cast":
                    statement.value = statement.value.value
            if isinstance(end := part.terminator, ir.Return):
                part.body[-1:] = ir.Assign(end.value, call.target, call.loc), ir.Jump(after, call.loc)
        code.blocks |= inner | {after: rest}
        for part in code.blocks.values():
            part.body = [each for each in part.body if not _makes(each, made) and not _makes(each, closure)]
        code.blocks = ir_utils.rename_labels(code.blocks)
        code._definitions = ir_utils.build_definitions(code.blocks)


def _makes(statement: Any, value: Any) -> bool:
    return isinstance(statement, ir.Assign) and statement.value is value


def _calls(code: Any) -> list[tuple[int, int, Any, Any]]:
    """Each call's block and place in it, its statement, and what defines its function."""
    return [
        (label, place, each, ir_utils.guard(ir_utils.get_definition, code, each.value.func))
        for label, block in code.blocks.items()
        for place, each in enumerate(block.body)
        if isinstance(each, ir.Assign) and isinstance(each.value, ir.Expr) and each.value.op == "call"
    ]


def _next_call(code: Any) -> tuple[int, int, Any] | None:
    for label, place, _, made in _calls(code):
        if (
            isinstance(made, ir.Expr)
            and made.op == "make_function"
            and made.code.co_name in ("<listcomp>", "<genexpr>")
        ):
            stored = {each.argval for each in dis.get_instructions(made.code) if each.opname == "STORE_DEREF"}
            if stored & set(made.code.co_freevars):
                raise Refusal.at(made.loc, "':=' does not compile within a comprehension. Write a loop")
            return label, place, made
    return None


def _blocks_of(made: Any, outer: Any) -> dict[int, Any]:
    """With labels and variables that the outer function does not use."""
    cells = tuple(CellType(None) for _ in made.code.co_freevars)
    function = FunctionType(acceptable(made.code), outer.func_id.func.__globals__, None, None, cells)
    blocks = ir_utils.add_offset_to_labels(run_frontend(function).blocks, max(outer.blocks) + 1)
    scope = outer.blocks[min(outer.blocks)].scope
    names = ir_utils.get_name_var_table(blocks)
    ir_utils.replace_vars(blocks, {name: scope.make_temp(old.loc) for name, old in names.items()})
    for block in blocks.values():
        block.scope = scope
    return blocks


def _stop_for(call: Any, code: Any) -> bool | None:
    """Where the function that is given this generator stops. It is then left with nothing to do. None is nowhere."""
    for _, _, user, function in _calls(code):
        if isinstance(function, ir.Global) and [each.name for each in user.value.args[:1]] == [call.target.name]:
            if any(function.value is each for each in _STOP_AT):
                user.value = call.target
                return _STOP_AT[function.value]
            if any(function.value is each for each in _TAKE_ALL):
                return None
    raise Refusal.at(call.loc, "put the generator in square brackets, or write a loop")


def _replace_yields(blocks: dict[int, Any], stop_at: bool | None, scope: Any) -> None:
    """Has a generator return a list of its items, or whether it came to one whose truth is `stop_at`."""
    start = blocks[min(blocks)]
    where = start.loc
    result, method, answer = (scope.make_temp(where) for _ in range(3))
    first = ir.Expr.build_list([], where) if stop_at is None else ir.Const(not stop_at, where)
    start.body.insert(0, ir.Assign(first, result, where))
    for block in blocks.values():
        if isinstance(block.terminator, ir.Return):
            block.body[-1] = ir.Return(result, where)
    block, place = next(
        (block, place)
        for block in blocks.values()
        for place, each in enumerate(block.body)
        if isinstance(each, ir.Assign) and isinstance(each.value, ir.Yield)
    )
    item, where = block.body[place].value.value, block.body[place].loc
    function = ir.Expr.getattr(result, "append", where) if stop_at is None else ir.Global("bool", bool, where)
    taking = [ir.Assign(function, method, where), ir.Assign(ir.Expr.call(method, [item], (), where), answer, where)]
    if stop_at is None:
        block.body[place : place + 1] = taking
        return
    stop, go_on = max(blocks) + 1, max(blocks) + 2
    blocks[stop], blocks[go_on] = ir.Block(scope, where), ir.Block(scope, where)
    blocks[stop].body, blocks[go_on].body = [ir.Return(answer, where)], block.body[place + 1 :]
    block.body[place:] = [*taking, ir.Branch(answer, *((stop, go_on) if stop_at else (go_on, stop)), where)]
