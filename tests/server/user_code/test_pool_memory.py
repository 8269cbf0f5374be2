"""How often a pool looks at its processes' memory."""

from types import SimpleNamespace

from feedline_server.user_code.pool import pool


def test_a_look_that_waited_for_a_core_does_not_put_off_the_next(monkeypatch):
    def memory_of(pid):
        looks.append(clock.now)
        clock.now += 0.5
        return 0

    looks, clock = [], SimpleNamespace(now=0.0, monotonic=lambda: clock.now, thread_time=lambda: 0.0)
    monkeypatch.setattr(pool, "time", clock)
    monkeypatch.setattr(pool, "memory_of", memory_of)
    (measured := pool.Pool({}, 1))._template = SimpleNamespace(pid=1)
    for clock.now in (0.0, 0.75, 1.0):
        assert measured._still_fits()
    assert looks == [0.0, 1.0]
