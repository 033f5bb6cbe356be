"""A worker's private memory early and late in an epoch over a million stored files."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

from cluster import running

import phdfs.torch
from phdfs.filesystem import FileSystem

FILES, BATCH_SIZE = 1_000_000, 1000


def private_mib(_: Any) -> int:
    """Stands in for `collate_fn`, which runs in the worker."""
    found = re.findall(r"Private_Dirty:\s+(\d+)", Path("/proc/self/smaps_rollup").read_text())
    return int(found[0]) >> 10


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, running(Path(scratch) / "cluster"):
        names = (f"/names/n{n % 1000:08}/n{n % 1000:08}_{n:07}.JPEG" for n in range(FILES))
        FileSystem().pipe(dict.fromkeys(names, b"sixteen bytes..."))
        dataset = phdfs.Dataset("/names")
        for method in ["fork", "spawn"]:
            options = dict(num_workers=1, multiprocessing_context=method, collate_fn=private_mib)
            used = list(phdfs.torch.DataLoader(dataset, BATCH_SIZE, True, **options))
            at = {f"{percent}%": used[len(used) * percent // 100 - 1] for percent in (10, 50, 90)}
            print(json.dumps({"start": method, "private_mib": at}))
