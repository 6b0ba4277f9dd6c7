"""Counting the usable cores, from made-up copies of Linux's files."""

import os

import pytest

from jax_rnn._backends.cpu import cores

V1 = "5:cpuset:/other\n4:cpu,cpuacct:/pods/one\n0::/\n"
V2 = "0::/pods/one\n"


def v1(folder, quota):
    return {
        f"cpu/{folder}cpu.cfs_quota_us": f"{quota}\n",
        f"cpu/{folder}cpu.cfs_period_us": "100\n",
    }


@pytest.mark.parametrize(
    "groups, files, expected",
    [
        (None, {}, 16),
        (V2, {"pods/one/cpu.max": "max 100\n"}, 16),
        (V2, {"pods/one/cpu.max": "200 100\n"}, 2),
        (V2, {"pods/one/cpu.max": "250 100\n"}, 3),
        (V2, {"pods/one/cpu.max": "10 100\n"}, 1),
        (V2, {"pods/one/cpu.max": "6400 100\n"}, 16),
        (V2, {"pods/one/cpu.max": "800 100\n", "pods/cpu.max": "400 100\n"}, 4),
        (V2, {"pods/two/cpu.max": "100 100\n"}, 16),
        ("0::/\n", {"cpu.max": "300 100\n"}, 3),
        (V1, v1("pods/one/", -1), 16),
        (V1, v1("pods/one/", 200), 2),
        (V1, v1("", 500), 5),
        (V1, v1("other/", 100), 16),
        (f"nonsense\n{V2}", {"cpu.max": "100 0\n", "pods/cpu.max": "\n"}, 16),
    ],
)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, groups, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.usable(tmp_path) == expected
