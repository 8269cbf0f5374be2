"""A pytest plugin that hands out the longest files first, and with `--durations` says which they were."""

import collections
from pathlib import PurePath

import pytest

# These share the container image, which takes a minute to build, so one process runs them all.
_WITH_THE_IMAGE = ["test_compose", "test_dockerfile", "test_namespaces"]
# A long file that starts late keeps one process busy after the others have finished.
# Files that mostly compute alternate with files that mostly wait.
_FIRST = [
    _WITH_THE_IMAGE[0],
    "test_failover",
    "test_conformance",
    "test_chart_processes",
    "test_install",
    "test_leaks",
    "test_bare_host",
    "test_postgres",
    "test_decoding_on_cpu",
    "test_memory_limits",
    "test_fuzz",
    "test_monitoring",
    "test_openapi",
    "test_wire_benchmarks",
    "test_tf_service",
    "test_durability",
    "test_benchmarks",
    "test_chart_api_server",
    "test_worker_benchmarks",
    "test_poison",
    "test_pytorch_torchrun",
    "test_kernels_compile",
    "test_shard_parsers",
]


def _name(test):
    name = PurePath(test.partition("::")[0]).stem
    return _WITH_THE_IMAGE[0] if name in _WITH_THE_IMAGE else name


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadFileScheduling

    class LongestFirst(LoadFileScheduling):
        def _split_scope(self, nodeid):
            return name if (name := _name(nodeid)) in _FIRST else super()._split_scope(nodeid)

        def _assign_work_unit(self, node):
            for name in reversed(_FIRST):
                if name in self.workqueue:
                    self.workqueue.move_to_end(name, last=False)
            super()._assign_work_unit(node)

    return LongestFirst(config, log) if config.option.dist == "loadfile" else None


def pytest_terminal_summary(terminalreporter, config):
    if config.option.durations is None:
        return
    seconds = collections.Counter()
    for reports in terminalreporter.stats.values():
        for report in reports:
            if isinstance(report, pytest.TestReport):
                seconds[report.fspath] += report.duration
    terminalreporter.section(f"slowest files, of {seconds.total():.0f}s in all")
    for file, total in seconds.most_common(config.option.durations or None):
        terminalreporter.line(f"{total:.0f}s {file}")
