"""Finds a function's `raise` statements, in numba's form of it, and strips them of what only makes their message."""

from typing import Any

from numba.core import ir

from reverie.envs.compiled.resolving import Resolver


def plain_raise_for(statement: Any, resolve: Resolver) -> Any:
    """numba can format few messages. The same step in plain Python gives the whole one, when it is needed."""
    made = resolve.definition(statement.exception) if statement.exception else None
    is_call = isinstance(made, ir.Expr) and made.op == "call"
    call: Any = made if is_call else None
    kind = resolve(call.func if call else made)
    if not (kind and isinstance(kind.value, type) and issubclass(kind.value, BaseException)):
        return None
    texts = [resolve.definition(argument) for argument in (call.args if call else ())]
    message = tuple(text.value for text in texts[:1] if isinstance(text, ir.Const))
    return ir.StaticRaise(kind.value, message, statement.loc)


def blocks_that_raise(blocks: Any) -> dict[int, Any]:
    """For each block that ends within a `raise` statement, that statement."""
    found = {label: block.terminator for label, block in blocks.items() if isinstance(block.terminator, ir.Raise)}
    for label in sorted(blocks, reverse=True):
        ends = [found.get(target) for target in blocks[label].terminator.get_targets()]
        if (
            ends
            and ends[0]
            and all(end is ends[0] for end in ends)
            and ends[0].loc.line <= blocks[label].terminator.loc.line
        ):
            found[label] = ends[0]
    return found


def statements_before(raised: Any, body: list[Any]) -> list[Any]:
    """The statements that come before a `raise`, and do not only make its exception."""
    kept = [
        place
        for place, statement in enumerate(body[:-1])
        if statement.loc.line < raised.loc.line
        or isinstance(statement, ir.SetAttr | ir.SetItem)
        or isinstance(getattr(statement, "value", None), ir.Arg)
    ]
    return body[: max(kept, default=-1) + 1]
