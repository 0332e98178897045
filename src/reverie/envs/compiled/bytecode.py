"""Replaces the few instructions for which numba would refuse a whole function. No instruction moves."""

import dis
from types import CodeType

INHERITED = "super()."  # the start of a made-up global name, which stands for an attribute of `super()`
_NOTHING = bytes([dis.opmap["NOP"], 0])
_HAS_FORMAT = 4


def acceptable(code: CodeType) -> CodeType:
    """A copy without the formats of f-strings, as in the message of a `raise`, and without `LOAD_SUPER_ATTR`."""
    patched, names = bytearray(code.co_code), list(code.co_names)
    instructions = list(dis.get_instructions(code))
    for place, each in enumerate(instructions):
        argument = each.arg or 0
        if each.opname == "FORMAT_WITH_SPEC" or (each.opname == "FORMAT_VALUE" and argument & _HAS_FORMAT):
            patched[each.offset : each.offset + 2] = dis.opmap["POP_TOP"], 0
        elif each.opname == "CONVERT_VALUE" or (each.opname == "FORMAT_VALUE" and argument):
            patched[each.offset : each.offset + 2] = _NOTHING
        elif each.opname == "LOAD_SUPER_ATTR" and len(names) < 128:  # from Python 3.12
            first, second = instructions[place - 3 : place - 1]
            if first.argval == "super" and second.argval in ("__class__", *code.co_qualname.split(".")[-2:-1]):
                end = instructions[place + 1].offset
                patched[first.offset + 1] = 2 * len(names) + argument % 2  # its lowest bit says that a call follows
                patched[second.offset : end] = _NOTHING * ((end - second.offset) // 2)
                names.append(INHERITED + each.argval)
    return code.replace(co_code=bytes(patched), co_names=tuple(names))
