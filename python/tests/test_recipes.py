"""Follows the README and the manual as they stand, against real clusters, and checks their links.

A page's `sh` blocks run in one shell, and its `python` blocks in this process, in a directory that
has small files of the shapes that the manual expects. A comment before a block changes that:

    <!-- not run: WHY -->    leaves it out
    <!-- save as NAME -->    writes it to a file
"""

import contextlib
import gc
import gzip
import io
import itertools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import types
from pathlib import Path

import numpy
import pandas
import pytest
from PIL import Image
from support import cli, job_environment

import phdfs
from phdfs.filesystem import FileSystem

ROOT = Path(__file__).resolve().parents[2]
MANUAL = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))]
TRAINING, MOVING_IN = "docs/recipes/training.md", "docs/recipes/moving-in.md"
WITH_TESTS_OF_THEIR_OWN = {"README.md", "docs/tutorial.md", TRAINING, MOVING_IN}
# These need hosts or containers, and are run by other tests.
DEPLOYING = {"docs/recipes/operations.md", "docs/recipes/kubernetes.md"}
BUILDING = {"docs/recipes/installing.md"} | {
    f"docs/reference/{name}.md" for name in ["contributing", "testing", "performance"]
}
# Taken before the fixtures move the cache directory, in which scripts/hdfs finds Hadoop.
FIRST_ENVIRONMENT = dict(os.environ)

BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?```(\w*)[^\n]*\n(.*?)^```$", re.DOTALL | re.MULTILINE)
# scripts/test-python has done what these lines do.
INSTALLING = re.compile(
    r"^(scripts/demo|sudo apt-get|python3 -m venv|pip install) .*", re.MULTILINE
)
SHORTER_WAITS = [("sleep 1;", "sleep 0.1;"), ("phdfs doctor ", "phdfs doctor --rate-time 50ms ")]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextlib.contextmanager
def started(command, **options):
    """A process that ends with the block, as does all that it has started."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)


@pytest.fixture(scope="module")
def own_cluster(tmp_path_factory):
    """Pages revoke keys and retire datanodes, so they do not share the other tests' cluster."""
    folder = tmp_path_factory.mktemp("manual") / "dev"
    options = ["--dir", folder, "--datanodes", "6", "--s3-listen", "127.0.0.1:0", "--json"]
    with started(["phdfs", "dev", *options]) as dev, pytest.MonkeyPatch.context() as patch:
        said = json.loads(dev.stdout.readline())
        for name in list(os.environ):
            if name.startswith(("AWS_", "HADOOP_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("PHDFS_CONFIG", said["config"])
        patch.setenv("AWS_ENDPOINT_URL", said["s3_url"])
        patch.setenv("AWS_ACCESS_KEY_ID", said["access_key"])
        patch.setenv("AWS_SECRET_ACCESS_KEY", said["secret_key"])
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        yield FileSystem(config=said["config"])
        # A dataset that is still open would go on calling the cluster.
        gc.collect()


@pytest.fixture
def follow(own_cluster, tmp_path, monkeypatch):
    """Runs a page or one of its sections, and gives its variables. The cluster starts empty."""
    monkeypatch.chdir(tmp_path)
    for dataset in own_cluster.ls("/", detail=False, refresh=True):
        for name in phdfs.snapshots(dataset):
            phdfs.delete_snapshot(dataset, name)
        own_cluster.rm(dataset, recursive=True)

    def follow(page, title=None, replacing=()):
        text, variables = (ROOT / page).read_text(), {}
        if title:
            text = text.split(f"\n## {title}\n")[1].split("\n## ")[0]
        ports = [(f":{port}", f":{free_port()}") for port in [9000, 9870]]
        for old, new in [*ports, *replacing, *SHORTER_WAITS]:
            text = text.replace(old, new)
        environment = job_environment() | {"HOME": str(tmp_path)}
        with started(["bash", "-eo", "pipefail"], env=environment) as shell:
            for mark, language, code in BLOCK.findall(text):
                if mark.startswith("save as "):
                    type_into(shell, f"cat > {mark.split()[-1]} <<'END'\n{code}END\n")
                elif mark:
                    assert mark.startswith("not run: ")
                elif language == "sh":
                    type_into(shell, INSTALLING.sub("", code))
                elif language == "python":
                    exec(code, variables)
            # A mount must be gone before its directory is.
            type_into(shell, "kill $(jobs -p) 2> /dev/null || true; wait\n")
        return variables

    return follow


def type_into(shell, code):
    """Returns when the commands have ended. What they print goes to stderr."""
    print(f"{{\n{code}}} >&2 < /dev/null; echo done", file=shell.stdin, flush=True)
    assert shell.stdout.readline(), f"this failed:\n{code}"


def write(path, contents=None):
    """Writes a file, which is by default a photo."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if contents is None:
        Image.new("RGB", (8, 8)).save(path)
    else:
        Path(path).write_bytes(contents)


def write_corpus():
    write("tokens/0.bin", numpy.arange(50_000, dtype="uint16").tobytes())
    write("textbooks-0.jsonl.gz", gzip.compress(b'{"text": "Once"}\n' * 30))


def write_examples():
    """Writes all that pages take for the reader's own files."""
    photos = [f"photos/{kind}/{number:03}.jpg" for kind in ["cat", "dog"] for number in range(10)]
    for photo in photos:
        write(photo)
    shutil.make_archive("photos", "zip", "photos")
    write("reads.trace", "".join(f"/{photo}\n" for photo in photos * 2).encode())
    for number in range(6):
        write(f"scenes/images/{number}.jpg")
        write(f"scenes/labels/{number}.txt", b"a dark room")
        write(f"clips/run/{number}.jpg")
        write(f"code/{number}.py", b"print('hello')\n" * 100)
    Path("shards").mkdir()
    for shard in range(2):
        with tarfile.open(f"shards/train-{shard}.tar", "w") as tar:
            for number in range(6):
                tar.add(f"scenes/images/{number}.jpg", f"{shard}{number}.jpg")
                tar.add(f"scenes/labels/{number}.txt", f"{shard}{number}.txt")
    write("clinic/scans/0017.dcm", b"scan")
    write("clinic/notes/0291.txt", b"note")
    write_corpus()


def has_blocks_to_run(page):
    blocks = BLOCK.findall((ROOT / page).read_text())
    return any(language in ("sh", "python") and not mark for mark, language, _ in blocks)


@pytest.mark.parametrize(
    "page",
    sorted(filter(has_blocks_to_run, {*MANUAL} - WITH_TESTS_OF_THEIR_OWN - DEPLOYING - BUILDING)),
)
def test_a_page_runs_from_top_to_bottom(follow, page):
    write_examples()
    if page.endswith("security.md"):
        cli("admin", "certificate", "issue", "admin", "ops", "--dir", "old-tls").check_returncode()
    follow(page)


def losses(printed):
    return [
        (int(step), float(loss)) for step, loss in re.findall(r"step (\d+): loss (\S+)", printed)
    ]


def test_the_readme_trains_on_real_images(follow, capfd, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    shutil.copytree(ROOT / "python/examples", "python/examples")
    follow("README.md")
    steps = dict(losses(capfd.readouterr().err))
    assert steps[10] < steps[1]


def test_the_tutorial_resumes_two_ranks_exactly_and_lists_through_s3(follow, capfd):
    shutil.copytree(ROOT / "python/examples", "python/examples")
    follow("docs/tutorial.md")
    printed = capfd.readouterr().err
    first, second = map(losses, printed.split("resuming after step 15"))
    assert [step for step, _ in first + second] == [*range(5, 26, 5), *range(20, 41, 5)]
    assert first[-2:] == second[:2]
    assert re.findall(r"PRE (\d)/", printed) == list("0123456789")
    assert Image.open("phdfs-tutorial/boot.png").size == (28, 28)


class StreamingDataset:
    """Gives what mosaicml-streaming 0.13's does. That package would downgrade transformers."""

    num_samples = 20

    def __init__(self, local, batch_size):
        self.photo = Path("photos/cat/000.jpg").read_bytes()

    def __getitem__(self, index):
        return {"image": Image.open(io.BytesIO(self.photo)), "class": index}


def test_moving_in(follow, own_cluster, tmp_path, monkeypatch):
    write_examples()
    streaming = types.SimpleNamespace(StreamingDataset=StreamingDataset)
    monkeypatch.setitem(sys.modules, "streaming", streaming)
    phdfs.sync(Path("photos"), "/corpus/photos")
    hdfs, address = ROOT / "scripts/hdfs", f"127.0.0.1:{free_port()}"
    with started([hdfs, "serve", tmp_path / "hdfs", address], env=FIRST_ENVIRONMENT) as server:
        assert "ready\n" in server.stdout
        upload = [hdfs, "dfs", address, "-put", "photos", "/photos"]
        subprocess.run(upload, env=FIRST_ENVIRONMENT, check=True)
        variables = follow(MOVING_IN, replacing=[("namenode:8020/data", address)])
    assert len(variables["pairs"]) == len(phdfs.Dataset("/pairs-by-shard")) == 12
    assert [label for _, label in variables["converted"]] == list(range(20))
    assert own_cluster.cat("/converted/000000/000000007.jpg") == variables["source"].photo
    assert phdfs.diff("/photos", "/photos-from-hdfs") == []
    assert phdfs.diff("/photos", "/photos-from-s3") == []


def test_class_balancing(follow):
    for number in range(40):
        write(f"photos/{'cat' if number < 36 else 'emu'}/{number}.jpg")
    assert follow(TRAINING, "Balance classes")["seen"] == {0: 20, 1: 20}


def test_detection(follow):
    images = [{"id": number, "file_name": f"{number:012}.jpg"} for number in range(5)]
    boxes = [{"image_id": n // 2, "bbox": [1, 1, 2.5, 3], "category_id": n} for n in range(7)]
    for image in images:
        write(f"coco/train2017/{image['file_name']}")
    coco = json.dumps({"images": images, "annotations": boxes})
    write("coco/annotations/instances_train2017.json", coco.encode())
    variables = follow(TRAINING, "Detection from COCO's annotations")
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
    variables = follow(TRAINING, "A filtered image-text set")
    held_out = {key[-2:] for key in variables["val"].keys}
    assert set(variables["seen"]) == set(map(str, range(10, 30))) - {"20"} - held_out
    assert variables["loader"].skipped_samples >= 1


def test_pretraining(follow):
    write_corpus()
    assert follow(TRAINING, "Pretrain a language model")["seen"] == {"web": 320, "books": 80}
    assert follow(TRAINING, "Pretrain a language model")["seen"] == {"web": 50, "books": 50}


def test_relabelling(follow):
    for number in range(6):
        write(f"pets/{'cat' if number < 4 else 'dog'}/{number:03}.jpg")
    variables = follow(TRAINING, "Publish, relabel, compare and roll back")
    assert variables["changes"] == [("cat/003.jpg", "removed"), ("dog/003.jpg", "added")]
    assert variables["seen"] == {"v1": {0: 4, 1: 2}, "v2": {0: 3, 1: 3}}
    assert phdfs.diff("/animals@v1", "/animals") == []


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    """Those that GitHub gives to the headings."""
    found = set()
    for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE):
        name = re.sub(r"\]\(.*?\)|[^\w -]", "", heading.lower()).replace(" ", "-")
        numbered = (f"{name}-{number}" for number in itertools.count(1))
        found.add(next(one for one in itertools.chain([name], numbered) if one not in found))
    return found


def links(page):
    """The file and anchor of each relative link."""
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    for inline, defined in re.findall(r"\]\(([^)\s]+)\)|^\[.+\]: (\S+)", text, re.MULTILINE):
        path, _, anchor = (inline or defined).partition("#")
        if "://" not in path:
            yield (page.parent / path).resolve() if path else page, anchor


def test_every_relative_link_leads_to_a_file_and_a_heading():
    beside_the_code = [*ROOT.glob("*.md"), *ROOT.glob("*/README.md"), *ROOT.glob("deploy/**/*.md")]
    broken = [
        f"{page.relative_to(ROOT)}: {target}#{anchor}"
        for page in sorted({*beside_the_code, *(ROOT / page for page in MANUAL)})
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken, "\n".join(broken)


def test_the_index_names_every_page():
    index = ROOT / "docs/README.md"
    assert {target for target, _ in links(index)} == set(ROOT.glob("docs/**/*.md")) - {index}
