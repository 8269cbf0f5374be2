import pytest

from feedline_server.engine.machine import cpu_limits, memory_limits


def process_in(folder, groups, root, kind, files):
    (folder / "cgroup").write_text(groups)
    (folder / "mountinfo").write_text(f"40 36 0:36 {root} {folder}/mount rw shared:9 - {kind}\n")
    for name, text in files.items():
        (file := folder / "mount" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    return folder


def quota(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": f"{microseconds}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "root", "kind", "files", "limits"),
    [
        ("0::/pod/box", "/", "cgroup2 x rw", {"pod/memory.max": "500", "pod/box/memory.max": "max"}, [500]),
        ("0::/", "/", "cgroup2 x rw,nsdelegate", {"memory.max": "300\n"}, [300]),
        ("4:memory:/docker/a\n0::/", "/docker/a", "cgroup x rw,memory", {"memory.limit_in_bytes": "200"}, [200]),
        ("4:cpu,memory:/job", "/", "cgroup x rw,cpu,memory", {"job/memory.limit_in_bytes": "100"}, [100]),
        ("4:cpu:/job", "/", "cgroup x rw,cpu", {"job/memory.limit_in_bytes": "100"}, []),
    ],
)
def test_the_memory_limits_of_control_groups(tmp_path, groups, root, kind, files, limits):
    assert list(memory_limits(process_in(tmp_path, groups, root, kind, files))) == limits


@pytest.mark.parametrize(
    ("groups", "root", "kind", "files", "limits"),
    [
        ("0::/pod/box", "/", "cgroup2 x rw", {"pod/cpu.max": "250000 100000", "pod/box/cpu.max": "max 100000"}, [2.5]),
        ("0::/job", "/", "cgroup2 x rw", {"job/cpu.max": "50000 100000\n", "cpu.max": "400 100\n"}, [0.5, 4]),
        ("3:cpu,cpuacct:/docker/a\n0::/", "/docker/a", "cgroup x rw,cpu,cpuacct", quota(".", 300000), [3]),
        ("3:cpu,cpuacct:/pod/box", "/", "cgroup x rw,cpu,cpuacct", quota("pod", 200000) | quota("pod/box", -1), [2]),
        ("3:cpuset:/job", "/", "cgroup x rw,cpuset", quota("job", 100000), []),
    ],
)
def test_the_cpu_limits_of_control_groups(tmp_path, groups, root, kind, files, limits):
    assert list(cpu_limits(process_in(tmp_path, groups, root, kind, files))) == limits
