import numpy as np
import pytest
import torch

import reverie
from reverie.agents.components.value_support import EdgeWatch
from reverie.core.state import Stateful, StateMismatch, keys
from reverie.storage.checkpoints import CheckpointStore


class Mine(Stateful):
    def __init__(self, **attributes):
        vars(self).update(attributes)


def through_a_file(state, tmp_path):
    store = CheckpointStore(tmp_path / "store")
    store.save(0, state)
    return store.load_latest(pytest.fail)


def test_our_own_parts_refuse_a_missing_or_unknown_key():
    state = EdgeWatch().get_state()
    for changed, words in [(state | {"extra": 1}, "extra is not known"), ({"updates": 0}, "total_share was not saved")]:
        with pytest.raises(StateMismatch, match=words):
            EdgeWatch().set_state(changed)


def test_a_renamed_attribute_keeps_its_key():
    class Renamed(Mine):
        stored_keys = keys(count="total")

    restored = Renamed(total=0)
    restored.set_state(Mine(count=7).get_state())
    assert (restored.total, restored.get_state()) == (7, {"count": 7})


def test_a_users_values_come_back_with_their_types_even_where_init_had_none(tmp_path):
    values = {
        "table": {1: [0.5], (2, "a"): {"$array": None, "x/y": np.arange(2)}},
        "seen": {3, 4},
        "number": np.float32(0.1),
        "tensor": torch.arange(3),
        "grown": [np.ones(2), 2],
    }
    restored = Mine(table={}, grown=[], number=0)
    restored.set_state(through_a_file(Mine(**values).get_state(), tmp_path))
    assert repr({name: getattr(restored, name) for name in values}) == repr(values)


def test_a_scheduler_and_whole_number_keys_come_back_from_format_1():
    schedule = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.zeros(1)], 0.1), 3)
    restored = Mine(schedule=schedule, table={1: 0})
    restored.set_state({"schedule": schedule.state_dict() | {"last_epoch": 5}, "table": {"1": 9}})
    assert (schedule.last_epoch, restored.table) == (5, {1: 9})


def test_what_cannot_come_back_is_refused_by_name(tmp_path):
    with pytest.raises(reverie.InputError, match=r"Cannot save Mine\.hook, a function"):
        Mine(hook=lambda: 0).get_state()
    state = through_a_file(Mine(late=torch.nn.Linear(1, 1), rows=np.zeros(3)).get_state(), tmp_path)
    for fresh, words in [
        (Mine(late=None), "late was made during the run"),
        (Mine(late=torch.nn.Linear(1, 1), rows=np.zeros(2)), "rows was saved with shape"),
        (Mine(newer=1), "newer was not saved"),
    ]:
        with pytest.raises(StateMismatch, match=words):
            fresh.set_state(state)
