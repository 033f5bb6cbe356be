"""Timing a turn as the harness does, with what the whole machine did meanwhile."""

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
    """As the harness's function of this name does, which gives the reason for the pause."""
    os.sync()
    time.sleep(2.5)
    Path("/proc/sys/vm/drop_caches").write_text("3")


class Clock:
    def __init__(self) -> None:
        self._start = _counters()

    def read(self) -> dict[str, float]:
        """Fields of the harness's `Measured`."""
        return {name: now - self._start[name] for name, now in _counters().items()}
