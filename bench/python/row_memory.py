"""The private memory of a spawned worker that has read so many shuffled rows, in MiB."""

import itertools
import re
import sys
from collections import deque
from pathlib import Path
from typing import Any

import phdfs.torch

BATCH_SIZE, BATCHES = 1000, 300


def private_mib(_: Any) -> int:
    """Stands in for `collate_fn`. It leaves out mapped files, which all processes share."""
    return int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]) >> 10


if __name__ == "__main__":
    options = dict(num_workers=1, multiprocessing_context="spawn", collate_fn=private_mib)
    loader = phdfs.torch.DataLoader(phdfs.Rows(sys.argv[1]), BATCH_SIZE, True, **options)
    print(deque(itertools.islice(loader, BATCHES), 1)[0])
