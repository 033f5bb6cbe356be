"""Unpacks Fashion-MNIST into one PNG file for each image, in one directory for each class.

python fashion_mnist_files.py fashion && phdfs put fashion /fashion
"""

import argparse
import gzip
from pathlib import Path

from PIL import Image

SIDE = 28


def unpack(source: Path, target: Path, limit: int | None) -> None:
    for split, prefix in [("train", "train"), ("test", "t10k")]:
        images = gzip.decompress((source / f"{prefix}-images-idx3-ubyte.gz").read_bytes())[16:]
        labels = gzip.decompress((source / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())[8:]
        for label in set(labels):
            (target / split / str(label)).mkdir(parents=True, exist_ok=True)
        for number, label in enumerate(labels[:limit]):
            pixels = images[number * SIDE**2 : (number + 1) * SIDE**2]
            image = Image.frombytes("L", (SIDE, SIDE), pixels)
            image.save(target / split / str(label) / f"{number:05}.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path)
    parser.add_argument(
        "--source",
        type=Path,
        default="/usr/share/datasets/fashion-mnist",
        help="the four .gz files; by default, those of Debian's dataset-fashion-mnist",
    )
    parser.add_argument("--limit", type=int, help="take only this many images of each split")
    arguments = parser.parse_args()
    unpack(arguments.source, arguments.target, arguments.limit)
