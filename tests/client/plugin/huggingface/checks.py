import numpy as np

from tests.client.plugin.huggingface.samples import COUNT


def rows(*ranks):
    """Each sample's number and draw, step by step. A second rank's padding repeats the first's last row."""
    joined = []
    for first, *others in zip(*(rank["seen"] for rank in ranks), strict=True):
        joined += first + [row for other in others if other != first[-1:] for row in other]
    return [tuple(row) for row in joined]


def assert_two_exact_epochs(seen):
    first, second = ([number for number, _ in epoch] for epoch in (seen[:COUNT], seen[COUNT:]))
    assert sorted(first) == sorted(second) == list(range(COUNT)) and first != second
    assert len({draw for _, draw in seen}) == 2 * COUNT


def assert_close(run, other, *names):
    for name in names:
        np.testing.assert_allclose(run[name], other[name], atol=1e-5)
