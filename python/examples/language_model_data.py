"""Stores three sources of real text that any machine with Python has, below a dataset.

python language_model_data.py /text

Python's manual becomes rows from JSONL, the licences in /usr/share/common-licenses rows from CSV,
and the source of the standard library a file of tokens. A token is a byte.
"""

import argparse
import csv
import gzip
import json
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy


def paragraphs(texts: Iterable[tuple[str, str]]) -> Iterator[dict[str, str]]:
    for title, text in texts:
        yield from ({"title": title, "text": one} for one in text.split("\n\n") if len(one) > 100)


def store(dataset: str, scratch: Path) -> None:
    manual, licences, code = scratch / "manual.jsonl.gz", scratch / "all.csv", scratch / "lib.npy"
    with gzip.open(manual, "wt") as file:
        file.writelines(json.dumps(row) + "\n" for row in paragraphs(topics.items()))
    with licences.open("w", newline="") as file:
        paths = sorted(Path("/usr/share/common-licenses").iterdir())
        table = csv.DictWriter(file, ["title", "text"])
        table.writeheader()
        table.writerows(paragraphs((path.name, path.read_text()) for path in paths))
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    numpy.save(code, numpy.frombuffer(b"".join(map(Path.read_bytes, sources)), "uint8"))

    subprocess.run(["phdfs", "import", "--rows", manual, f"{dataset}/manual"], check=True)
    subprocess.run(["phdfs", "import", "--rows", licences, f"{dataset}/licences"], check=True)
    subprocess.run(["phdfs", "put", code, f"{dataset}/code/"], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    with tempfile.TemporaryDirectory() as folder:
        store(parser.parse_args().dataset, Path(folder))
