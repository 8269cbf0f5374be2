"""What ranks tell each other of their epochs. Nothing here needs a service."""

from hypothesis import given, settings
from hypothesis import strategies as st

from feedline._core.order import Place, Schedule, Sharding
from feedline._loader.progress import Progress

STEPS = 40


def finishes(loops, is_read_ahead=True, steps=STEPS):
    """For loops that each take so many batches: the epoch that is reported for each count of finished ones."""
    schedule, progress = Schedule(2 * steps, Sharding(), 1, 0, 2), Progress("it", is_read_ahead)
    notes = (
        progress.note(schedule, Place(e, 0), step, False) for e, taken in enumerate(loops) for step in range(taken)
    )
    return {facts["finished"]: facts["settings"] for note in notes for stage, facts in note if stage == "finish"}


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(1, STEPS), st.integers(0, 16), st.integers(0, 16)), max_size=8))
def test_ranks_that_only_prefetch_differently_never_contradict_each_other(loops):
    one, other = (finishes([min(STEPS, taken + ahead[rank]) for taken, *ahead in loops]) for rank in range(2))
    assert all(one[count] == other[count] for count in one.keys() & other.keys())


def test_a_look_that_only_one_rank_takes_shows_however_late():
    one, other = finishes([STEPS] * 51 + [3] + [STEPS] * 4), finishes([STEPS] * 55)
    assert [count for count in one if one[count] != other[count]] == [55]


def test_short_epochs_are_seldom_reported():
    assert list(finishes([2] * 300, is_read_ahead=False, steps=2)) == [1, 2, 100, 200, 300]
