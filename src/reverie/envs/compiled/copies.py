"""The plain objects behind a compiled pool's rows. Constructors and a curriculum's calls run on these."""

import contextlib
import dis
import inspect
from collections.abc import Callable

import gymnasium as gym
import numpy as np

from reverie.core.errors import InputError, suggest
from reverie.core.masks import MASK
from reverie.core.spaces import leaves
from reverie.envs import masks
from reverie.envs.checked import CheckedEnv, Misbehaviour
from reverie.envs.compiled import loop, reads, rows, saving
from reverie.envs.compiled.assignments import shared_arrays
from reverie.envs.compiled.base import SUCCESS_NAMES, CompiledEnv, reported_names, require_complete
from reverie.envs.compiled.exchange import Exchange
from reverie.envs.compiled.native import Native
from reverie.envs.compiled.program import Program, holds, program_for
from reverie.envs.compiled.refusal import Refusal
from reverie.envs.compiled.rng import ALL_BITS
from reverie.envs.compiled.rows import Kind
from reverie.envs.snapshot import layers_of
from reverie.envs.source import EnvSource

Watching = Callable[[int, str], contextlib.AbstractContextManager[None]]
_NO_LIMIT = 2**62
_TRIED_STEPS = 3


class Copies:
    """Makes `native` for some environments, and moves their attributes to and from its rows."""

    def __init__(self, source: EnvSource, checked: list[CheckedEnv], watching: Watching) -> None:
        self.source, self.checked = source, checked
        self.envs: list[CompiledEnv] = [layers_of(each.env)[-1] for each in checked]
        first = checked[0]
        _require_filling(self.envs[0])
        _require_mask(source, first)
        self.late: dict[str, Kind] = {}
        self._program: Program | None = None
        self._trouble: Exception | None = None
        with watching(0, "its constructor"):
            self._shared = self._find_shared_arrays(source)
        with watching(0, "a first step in plain Python"):
            self._find_late_attributes(source)
        self.offered = (*reported_names(self.envs[0]), *(name for name in SUCCESS_NAMES if name in self.late))
        for key in (key for key in source.info_keys if key not in self.offered):
            raise InputError(
                f"The agent needs info['{key}'], which {source.name} does not report. Keep it in an attribute of that "
                f"name, and list it: info_keys = ('{key}',).{suggest(key, self.offered)}"
            )
        wanted = dict.fromkeys([*source.info_keys, *source.logged_keys, *SUCCESS_NAMES])
        reported = tuple(key for key in wanted if key in self.offered)
        self.exchange = Exchange(first.observation_layout, first.action_layout, reported)
        self.native = Native(
            first.observation_layout,
            first.action_layout,
            self.exchange,
            len(checked),
            [*dict.fromkeys(source.info_keys)],
        )

    def _find_shared_arrays(self, source: EnvSource) -> frozenset[str]:
        """Where there is only one copy, a spare one shows them."""
        env, *others = self.envs
        names = [name for name, kind in rows.kinds_of([env], {}).items() if kind.form in (rows.ARRAY, rows.TABLE)]
        if others or not names:
            return shared_arrays(env, self.envs[-1], names)
        with contextlib.closing(CheckedEnv(source)) as spare:
            return shared_arrays(env, layers_of(spare.env)[-1], names)

    def _find_late_attributes(self, source: EnvSource) -> None:
        """The constructor may leave an attribute to `start`. Then a spare copy shows what it will hold."""
        env = self.envs[0]
        unset = [name for name in rows.assigned_names(type(env)) if inspect.getattr_static(env, name, None) is None]
        if not unset:
            return
        with contextlib.closing(CheckedEnv(source)) as spare, np.errstate(all="ignore"):
            out, generator = spare.observation_layout.zeros(), np.random.default_rng(0)
            values = vars(layers_of(spare.env)[-1])
            for step in range(_TRIED_STEPS + 1):
                try:
                    mask = out[MASK][None] if MASK in out and step else None
                    result = spare.step(spare.action_layout.random(generator, 1, mask)[0], out) if step else None
                    if result is None:
                        spare.reset(0, out)
                except Misbehaviour as error:  # the run's own steps report it, with their seed
                    self._trouble = error.__cause__ if isinstance(error.__cause__, Exception) else None
                    result = 0.0, True, False, None
                found = {name: kind for name in unset if (kind := rows.kind_of(values.get(name)))}
                self.late = found | self.late
                if len(self.late) == len(unset) or (result and (result[1] or result[2])):
                    return

    def load(self, headers: np.ndarray) -> None:
        """Fills the rows from the objects, with the program that fits what those now hold."""
        native = self.native
        program = program_for(self.envs, self.late, self._shared, self.exchange, self._trouble, self._program)
        self._program, self.layout = program, program.layout
        native.install(program.code, program.layout)
        native.cells[:, : rows.HEADER] = headers
        tables: dict[str, np.ndarray] = {}
        self._arrays = [self.layout.point_at(*pair, tables) for pair in zip(self.envs, native.rows, strict=True)]
        native.call(native.handles[loop.SETTLE])
        native.cells[:, rows.LIMIT] = [_limit_of(each) for each in self.checked]
        native.make_room_for(int(native.cells[:, rows.LIMIT].max()))
        self._inherited = saving.inherited_by(self.envs[0], self.layout.kinds)
        routes = [*program.reads, *((("member", name),) for name in self._inherited)]
        self.have_changed = reads.watcher(self.envs[0], routes)
        self._seen = {index: dict(vars(env)) for index, env in enumerate(self.envs)}

    def as_made(self) -> saving.Made:
        """Call it after the first `load`."""
        assert self._program
        names = {*self.layout.kinds, *(route[0][1] for route in self._program.reads if route[0][0] == "member")}
        return saving.Made.of(self.envs, self.layout, self.native.rows, names - self.late.keys())

    def follow_python(self) -> None:
        """Takes on what Python has assigned to the objects, or changed among the constants. It looks at everything."""
        assert self._program
        assigned = {
            index: {name: value for name, value in vars(self.envs[index]).items() if value is not seen.get(name)}
            for index, seen in self._seen.items()
        }
        if any(assigned.values()) or self.have_changed() or not holds(self._program.reads, self.envs[0]):
            headers = self.unload_all()
            for index, values in assigned.items():
                vars(self.envs[index]).update(values)
            self.load(headers)
        elif len(self._seen) < len(self.envs):
            self._seen = {index: dict(vars(env)) for index, env in enumerate(self.envs)}

    def unload(self, index: int, row: np.ndarray) -> CheckedEnv:
        """Puts an object where this row stands."""
        saving.place(self.checked[index], row.view(np.int64), self.layout.values(row), self._inherited)
        self._seen.pop(index, None)
        return self.checked[index]

    def unload_all(self) -> np.ndarray:
        """Returns the rows' headers, for `load`."""
        for index, row in enumerate(self.native.rows):
            self.unload(index, row)
        return self.native.cells[:, : rows.HEADER].copy()

    def generator_states(self) -> np.ndarray:
        """Those of the objects, as cells."""
        return np.array([(env._rng_state or 0) & ALL_BITS for env in self.envs], np.uint64).view(np.int64)


def _limit_of(checked: CheckedEnv) -> int:
    *wrappers, env = layers_of(checked.env)
    require_complete(env)
    limits = [wrapper._max_episode_steps for wrapper in wrappers if isinstance(wrapper, gym.wrappers.TimeLimit)]
    return int(min([env.max_episode_steps or _NO_LIMIT, *limits]))


def _require_mask(source: EnvSource, first: CheckedEnv) -> None:
    if not (mask := first.observation_layout.mask):
        return
    if not first.mask_convention():
        raise InputError(f"action_mask is on, but {source.name} offers none. Give it a method {masks.BY_METHOD}.")
    space = first.info.observation_space
    sizes = [leaf.size for path, leaf in leaves(space) if path[:1] == (MASK,)]
    if mask.is_in_observation and sum(sizes) != mask.size:
        raise InputError(f"{masks.IN_OBSERVATION} has {sum(sizes)} entries, but must have {mask.size}: one an option.")


def _require_filling(env: CompiledEnv) -> None:
    """`out = ...` would leave every observation at zero."""
    code = getattr(type(env).observe, "__code__", None)
    if code is None or code.co_argcount < 2:
        return
    name = code.co_varnames[1]
    uses = [each for each in dis.get_instructions(code) if "FAST" in each.opname and each.argval == name]
    is_returned = any(
        each.opname == "RETURN_VALUE" and any(use.offset == each.offset - 2 for use in uses)
        for each in dis.get_instructions(code)
    )
    if uses and uses[0].opname == "STORE_FAST" and uses[0].positions and not is_returned:
        advice = f"To fill the observation, write {name}[:] = and then the value"
        reason = f"this only gives the name '{name}' to another array. {advice}"
        raise Refusal(reason, code.co_filename, uses[0].positions.lineno or 0).as_error(type(env).__name__)
