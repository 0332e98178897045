"""Fills a compiled pool's rows from a checkpoint, by way of its plain objects."""

from collections.abc import Callable

from reverie.core.observations import rows_of
from reverie.core.state import State
from reverie.envs.calls import MethodCall
from reverie.envs.compiled import rows, saving
from reverie.envs.compiled.copies import Copies, Watching
from reverie.envs.compiled.draws import drawn_names
from reverie.envs.episode import Episode, SavedEnv
from reverie.envs.replaying import replay_all


def restore_copies(
    copies: Copies, state: State, watching: Watching, on_progress: Callable[[int, int], None], *, replay: bool
) -> tuple[list[Episode], list[int]]:
    """Returns the saved episodes, and the rows that lost theirs.

    Where the saved attributes do not fit, or a plain pool saved them, the episode is replayed as any environment's is.
    """
    count = len(copies.checked)
    headers = copies.native.cells[:, : rows.HEADER].copy()
    if saving.KEY in state:
        episodes = [saving.episode_of(state, index) for index in range(count)]
        snapshots, ended = [None] * count, saving.ended_rows(state)
        headers[:, rows.BEGUN] = saving.episodes_begun(state)
    else:
        episodes = [Episode.from_state(saved) for saved in state["envs"]]
        snapshots, ended = [saved["snapshot"] for saved in state["envs"]], list(state.get("ended", ()))
        headers[:, rows.BEGUN] = [saved["episodes_begun"] for saved in state["envs"]]
    calls = [MethodCall(*call) for call in state["calls"]]
    observations = rows_of(state["observations"], count)
    are_older = state.get("snapshots_are_older", False)
    restored, wanted = set(), {}
    with watching(0, "its constructor"):
        drawn = drawn_names(copies.source, copies.envs, state[saving.KEY]["digests"] if saving.KEY in state else {})
    for index, (checked, episode) in enumerate(zip(copies.checked, episodes, strict=True)):
        saving.write_episode(episode, headers[index])
        with watching(index, "a curriculum's calls"):
            if not replay:
                saving.make_calls(checked, state, episode.seed)
            elif saving.KEY in state and saving.bring_back(checked, state, index, drawn, copies.late):
                restored.add(index)
            else:
                wanted[index] = SavedEnv(episode, observations[index], snapshots[index], are_older, calls)
    if wanted:
        order = list(wanted)
        envs = [copies.checked[index] for index in order]
        restored |= {order[n] for n in replay_all(envs, dict(enumerate(wanted.values())), watching, on_progress)}
    lost = [index for index in range(count) if index not in restored and index not in ended]
    headers[:, rows.RNG] = copies.generator_states()
    headers[:, rows.IS_OVER] = 0
    headers[[*lost, *ended], rows.IS_OVER] = 1
    copies.load(headers)
    return episodes, lost
