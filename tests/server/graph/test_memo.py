import numpy as np

from feedline_server.graph.memo import PAGE_BYTES, MemoSpace

NOTE_BYTES = PAGE_BYTES // 11  # so ten fit a page


def note_of(key):
    return key * (NOTE_BYTES // len(key))


def epoch(memo, count, seed=0):
    """Visits shuffled samples, and returns how many were known."""
    known = 0
    for key in [b"%04d" % number for number in np.random.default_rng(seed).permutation(count)]:
        (note,) = memo.recall([key])
        assert note in (None, note_of(key))
        known += note is not None
        memo.keep({key: note_of(key)})
    return known


def test_a_third_of_a_shuffled_data_set_serves_a_third_of_every_epoch():
    memo = MemoSpace(3 * PAGE_BYTES).memo()
    assert [epoch(memo, 90, seed) for seed in range(4)] == [0, 30, 30, 30]


def test_memos_that_want_more_get_equal_parts_and_one_that_goes_frees_its_own():
    space = MemoSpace(7 * PAGE_BYTES)
    first, second, modest = space.memo(), space.memo(), space.memo()
    for seed in range(2):
        known = [epoch(first, 100, seed), epoch(second, 100, seed), epoch(modest, 5, seed)]
    assert known == [30, 30, 5]
    del first
    assert [epoch(second, 100, seed) for seed in range(2)] == [30, 60]


def test_pages_are_given_back_one_at_a_time_and_taken_again():
    space = MemoSpace(3 * PAGE_BYTES)
    epoch(memo := space.memo(), 30)
    assert [(space.give_back(), len(memo)) for _ in range(4)] == [(True, 20), (True, 10), (True, 0), (False, 0)]
    assert [epoch(memo, 30), epoch(memo, 30)] == [0, 30]


def test_tiny_notes_pay_for_their_index_and_a_huge_one_is_passed_over():
    memo = MemoSpace(PAGE_BYTES).memo()
    memo.keep({b"huge": bytes(PAGE_BYTES)} | {b"%d" % number: b"x" for number in range(10_000)})
    assert 0 < len(memo) < PAGE_BYTES / 200 and memo.recall([b"huge", b"0"]) == [None, b"x"]


def test_a_memo_does_without_memory_that_cannot_be_had():
    def fail(nbytes, make):
        raise OSError("cannot allocate memory")

    for lend in (fail, lambda nbytes, make: None):
        memo = MemoSpace(PAGE_BYTES, lend).memo()
        assert [epoch(memo, 3), epoch(memo, 3)] == [0, 0]
