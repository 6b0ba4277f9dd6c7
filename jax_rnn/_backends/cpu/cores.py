"""How many cores this process can keep busy, which in a container is fewer than it sees."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable(root: Path = Path("/")) -> int:
    """The least of the CPU affinity and the control groups' quotas, which are rounded up."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([visible or 1, *_quotas(root)])


def _quotas(root: Path) -> Iterator[int]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers:  # Version 2.
            mount, files = root / "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = root / "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # The groups above set limits too, and a container may see its own as the topmost.
        own = PurePosixPath(group.lstrip("/"))
        for folder in (own, *own.parents):
            words = " ".join(_read(mount / folder / file) for file in files).split()
            # No limit is written as "max" or -1.
            if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
                yield math.ceil(int(words[0]) / int(words[1]))


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
