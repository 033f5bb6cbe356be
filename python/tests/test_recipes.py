"""Runs each recipe of the manual as it stands there, on a small dataset of the shape it expects."""

import gzip
import json
import re
import subprocess
from pathlib import Path

import numpy
import pandas
import pytest
from PIL import Image

import phdfs

MANUAL = (Path(__file__).parents[2] / "docs/recipes/training.md").read_text()
RECIPES = {text.partition("\n")[0]: text for text in MANUAL.split("\n## ")[1:]}


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Runs a recipe's blocks in an empty directory, and gives its variables."""
    monkeypatch.chdir(tmp_path)

    def follow(title):
        variables = {}
        for language, code in re.findall(r"```(\w+)\n(.*?)```", RECIPES[title], re.DOTALL):
            if language == "sh":
                subprocess.run(["bash", "-ec", code], check=True)
            else:
                exec(code, variables)
        return variables

    return follow


def write(path, contents=None):
    """Writes a file, which is by default a photo."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if contents is None:
        Image.new("RGB", (8, 8)).save(path)
    else:
        Path(path).write_bytes(contents)


def test_class_balancing(follow):
    for number in range(40):
        write(f"photos/{'cat' if number < 36 else 'emu'}/{number}.jpg")
    assert follow("Balance classes")["seen"] == {0: 20, 1: 20}


def test_detection(follow):
    images = [{"id": number, "file_name": f"{number:012}.jpg"} for number in range(5)]
    boxes = [{"image_id": n // 2, "bbox": [1, 1, 2.5, 3], "category_id": n} for n in range(7)]
    for image in images:
        write(f"coco/train2017/{image['file_name']}")
    coco = json.dumps({"images": images, "annotations": boxes})
    write("coco/annotations/instances_train2017.json", coco.encode())
    variables = follow("Detection from COCO's annotations")
    assert variables["seen"] == 7
    assert variables["train"][3][1]["boxes"].tolist() == [[1, 1, 3.5, 4]]


@pytest.mark.filterwarnings("ignore:skipped the sample")
def test_filtered_pairs(follow):
    keys = [f"00000/{number:09}" for number in range(30)]
    for key in keys:
        write(f"web/{key}.jpg", b"<html>" if key == keys[20] else None)
    columns = {
        "key": keys,
        "caption": list(map(str, range(30))),
        "similarity": numpy.arange(30) / 30,
    }
    pandas.DataFrame(columns).to_parquet("metadata.parquet")
    variables = follow("A filtered image-text set")
    held_out = {key[-2:] for key in variables["val"].keys}
    assert set(variables["seen"]) == set(map(str, range(10, 30))) - {"20"} - held_out
    assert variables["loader"].skipped_samples >= 1


def test_pretraining(follow):
    write("tokens/0.bin", numpy.arange(50_000, dtype="uint16").tobytes())
    write("textbooks-0.jsonl.gz", gzip.compress(b'{"text": "Once"}\n' * 30))
    assert follow("Pretrain a language model")["seen"] == {"web": 320, "books": 80}
    assert follow("Pretrain a language model")["seen"] == {"web": 50, "books": 50}


def test_relabelling(follow):
    for number in range(6):
        write(f"pets/{'cat' if number < 4 else 'dog'}/{number:03}.jpg")
    variables = follow("Publish, relabel, compare and roll back")
    assert variables["changes"] == [("cat/003.jpg", "removed"), ("dog/003.jpg", "added")]
    assert variables["seen"] == {"v1": {0: 4, 1: 2}, "v2": {0: 3, 1: 3}}
    assert phdfs.diff("/animals@v1", "/animals") == []
