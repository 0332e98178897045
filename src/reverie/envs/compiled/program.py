"""An environment's machine code: from this process, from the disk, or compiled now."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from reverie.core.errors import InputError
from reverie.envs.compiled import store
from reverie.envs.compiled.assignments import explained
from reverie.envs.compiled.base import CompiledEnv
from reverie.envs.compiled.build import Build
from reverie.envs.compiled.exchange import Exchange
from reverie.envs.compiled.reads import Route, digest, follow, sharer_of
from reverie.envs.compiled.refusal import PLAIN_ADVICE, Refusal
from reverie.envs.compiled.rows import ARRAY, Kind, RowLayout, kinds_of


class Program(NamedTuple):
    """It is good for any environment with the same key, in which each of its `reads` finds the same."""

    code: store.Code
    layout: RowLayout
    reads: dict[Route, str]


_programs: dict[str, list[Program]] = {}


def program_for(
    envs: Sequence[CompiledEnv],
    late: Mapping[str, Kind],
    shared: Collection[str],
    exchange: Exchange,
    trouble: Exception | None = None,
    in_use: Program | None = None,
) -> Program:
    """One program for all these copies: the one `in_use`, if it still fits.

    It may not write into the arrays that are `shared` between them. See `Build` for `late` and `trouble`.
    """
    env = envs[0]
    kinds = kinds_of(envs, late)
    key = repr((type(env).__qualname__, kinds, sorted(late), sorted(shared), exchange.key))
    known = _programs.setdefault(key, [])
    candidates = [in_use, *known] if in_use and in_use.layout.holds(kinds) else known
    program = next((each for each in candidates if _fits(each.layout, each.reads, env)), None)
    if program is None:
        labelled = ((RowLayout(final), reads, code) for (final, reads), code in store.load(key))
        stored = (Program(code(), layout, reads) for layout, reads, code in labelled if _fits(layout, reads, env))
        program = next(stored, None) or _compiled(key, env, kinds, late, shared, exchange, trouble)
        known.append(program)
    own = {route: found for route, found in program.reads.items() if route[0][1] in vars(env)}
    for other in envs[1:]:
        if type(other) is not type(env) or not holds(own, other):
            names = [route[0][1] for route, found in own.items() if not holds({route: found}, other)]
            raise InputError(
                f"The copies of {type(env).__name__} differ in {f'self.{names[0]}' if names else 'their class'}, but "
                f"share one compiled program. Only numbers and NumPy arrays may differ. Or {PLAIN_ADVICE}."
            )
    return program


def holds(reads: dict[Route, str], env: CompiledEnv) -> bool:
    """Whether all that a program has read is still the same."""
    return all(digest(follow(env, route)) == found for route, found in reads.items())


def _fits(layout: RowLayout, reads: dict[Route, str], env: CompiledEnv) -> bool:
    """Not where a constant has come to share its memory with the state, which compiling then refuses by its line."""
    arrays = layout.arrays_of(env)
    return holds(reads, env) and not any(sharer_of(follow(env, route), arrays) for route in reads)


def _compiled(
    key: str,
    env: CompiledEnv,
    kinds: dict[str, Kind],
    late: Mapping[str, Kind],
    shared: Collection[str],
    exchange: Exchange,
    trouble: Exception | None,
) -> Program:
    """Starts again whenever an attribute turns out to need a wider type, or a table to be written.

    An attribute that is given a constant or a part of a table ends up with a copy. That is right only if nothing
    writes to it, so the next attempt has it read-only. A write then counts as one to the table, or is refused.
    """
    at_first: dict[str, set[str]] = {name: set() for name in shared}
    borrowers = at_first
    while True:
        build = Build(env, RowLayout(kinds), late, trouble, borrowers)
        try:
            code = build.code(exchange)
        except Refusal as refusal:
            tables = set(build.layout.tables)
            if not (tables or build.wider):
                raise explained(refusal, borrowers).as_error(type(env).__name__) from refusal.__cause__
            lent = {table for name in borrowers.keys() & set(refusal.names) for table in borrowers[name]}
            written = lent or tables & set(refusal.names) or tables
            kinds = kinds | (build.wider or {name: kinds[name]._replace(form=ARRAY) for name in written})
            borrowers = at_first
            continue
        if not build.wider and build.borrowers.keys() == borrowers.keys():
            break
        kinds, borrowers = kinds | build.wider, build.borrowers
    if build.objection:
        raise build.objection.as_error(type(env).__name__)
    if build.can_be_stored:
        store.save(key, (kinds, build.reads), code)
    return Program(code, build.layout, build.reads)
