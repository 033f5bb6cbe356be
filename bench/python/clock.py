"""Timing a turn as the harness does, with what the whole machine did meanwhile."""

import contextlib
import mmap
import os
import time
from pathlib import Path


def _counters() -> dict[str, float]:
    ticks = map(int, Path("/proc/stat").read_text().split()[1:8])
    user, nice, system, _idle, _waiting, irq, soft_irq = ticks
    paging = Path("/proc/vmstat").read_text().split()
    return {
        "seconds": time.perf_counter(),
        "cpu_seconds": (user + nice + system + irq + soft_irq) / os.sysconf("SC_CLK_TCK"),
        "disk_bytes": int(paging[paging.index("pgpgin") + 1]) << 10,
    }


def drop_caches() -> None:
    """As the harness's function of this name does, which gives the reasons."""
    os.sync()
    start = time.perf_counter()
    with mmap.mmap(-1, 3 << 30, flags=mmap.MAP_PRIVATE) as memory:
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        memory[::4096] = bytes(len(memory) // 4096)
        time.sleep(max(0, start + 2.5 - time.perf_counter()))
        Path("/proc/sys/vm/drop_caches").write_text("3")


class Clock:
    def __init__(self) -> None:
        self._start = _counters()

    def read(self) -> dict[str, float]:
        """Fields of the harness's `Measured`."""
        return {name: now - self._start[name] for name, now in _counters().items()}
