"""Has compiled code raise where it uses a variable that was never assigned. numba would read a zero."""

from typing import Any

from numba import types
from numba.core import ir
from numba.core.analysis import compute_use_defs

from reverie.envs.compiled.memory import intrinsic


def guard_unbound(blocks: dict[int, Any]) -> None:
    """Keeps a flag beside each variable that some path uses before it assigns it."""
    names = _used_before_assigned(blocks)
    # A mere copy hands its flag on, since Python itself makes such copies around a comprehension.
    copies = [(each.target.name, each.value.name) for block in blocks.values() for each in block.body if _is_copy(each)]
    while more := {target for target, source in copies if source in names} - names:
        names |= more
    start = blocks[min(blocks)]
    scope = start.scope
    flags = {name: scope.make_temp(start.loc) for name in sorted(names)}
    for block in blocks.values():
        body = [ir.Assign(ir.Const(False, start.loc), flag, start.loc) for flag in flags.values() if block is start]
        for statement in block.body:
            where, target = statement.loc, statement.target if isinstance(statement, ir.Assign) else None
            used = [each.name for each in statement.list_vars() if each is not target and each.name in flags]
            for name in () if _is_copy(statement) else used:
                check = scope.make_temp(where)
                body.append(ir.Assign(ir.Global("check", _checker(where), where), check, where))
                body.append(ir.Assign(ir.Expr.call(check, [flags[name]], (), where), scope.make_temp(where), where))
            body.append(statement)
            if target and target.name in flags:
                value = flags[used[0]] if _is_copy(statement) and used else ir.Const(True, where)
                body.append(ir.Assign(value, flags[target.name], where))
        block.body = body


def _used_before_assigned(blocks: dict[int, Any]) -> set[str]:
    found: Any = compute_use_defs(blocks)
    needed = {label: set(names) for label, names in found.usemap.items()}  # on entering each block
    size = -1
    while size != (size := sum(map(len, needed.values()))):
        for label, block in sorted(blocks.items(), reverse=True):
            for target in block.terminator.get_targets():
                needed[label] |= needed[target] - found.defmap[label]
    return needed[min(blocks)]


def _is_copy(statement: Any) -> bool:
    return isinstance(statement, ir.Assign) and isinstance(statement.value, ir.Var)


def _checker(place: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        with builder.if_then(builder.not_(arguments[0]), likely=False):
            problem = "a variable is used, but has not been given a value"
            context.call_conv.return_user_exc(builder, UnboundLocalError, (problem,), loc=place, func_name="check")
        return context.get_dummy_value()

    return intrinsic(lambda typing, flag: (types.none(types.boolean), generate))
