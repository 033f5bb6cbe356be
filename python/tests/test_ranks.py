"""Real jobs under torchrun. Importing torch is slow, so each launch checks many things."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support import flat, indexed, listed

import phdfs
from phdfs.torch import DataLoader

HERE = Path(__file__).parent
# One more than 4, 3 and 2 ranks can take in batches of 4.
COUNT = 97


@pytest.fixture(scope="module")
def torchrun(tmp_path_factory):
    def torchrun(job, ranks, argument):
        out = tmp_path_factory.mktemp("job")
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        launch = f"--nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port}".split()
        env = os.environ | {
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join([str(HERE), *sys.path]),
        }
        command = ["timeout", "150", "torchrun", *launch, HERE / "jobs" / job, out]
        subprocess.run([*command, json.dumps(argument)], env=env, cwd=out, check=True)
        seen = [json.loads((out / f"{rank}.json").read_text()) for rank in range(ranks)]
        return {name: [own[name] for own in seen] for name in seen[0]}

    return torchrun


@pytest.fixture(scope="module")
def paths(numbered, fs, tmp_path_factory):
    changed = numbered(4)
    versions = [phdfs.Dataset(changed).version]
    fs.pipe(f"{changed}/0001", b"other")
    versions.append(phdfs.Dataset(changed).version)
    state = str(tmp_path_factory.mktemp("state") / "state.pt")
    many, eight = numbered(COUNT), numbered(8)
    return dict(many=many, eight=eight, changed=changed, versions=versions, state=state)


@pytest.fixture(scope="module")
def jobs(torchrun, paths):
    """What each rank saw, by world size. The first job stops, and the others resume it."""
    return {world: torchrun("ranks.py", world, paths) for world in (4, 3, 2)}


def steps(ranks):
    return [sorted(flat(step)) for step in zip(*ranks, strict=True)]


def test_each_sample_comes_once_whatever_the_ranks_and_workers(jobs):
    assert sorted(flat(steps(jobs[4]["eight"]))) == list(range(8))
    for world, seen in jobs.items():
        padded, dropped = flat(steps(seen["pad"])), flat(steps(seen["drop"]))
        assert (set(padded), len(padded)) == (set(range(COUNT)), COUNT - 1 + world)
        assert len(set(dropped)) == len(dropped) == COUNT - 1
        assert {len(batch) for batches in seen["pad"] for batch in batches[:-1]} == {4}


def test_an_exact_tail_gives_the_same_metrics_on_any_ranks(jobs, paths):
    alone = flat(listed(DataLoader(indexed(paths["many"]), 4, tail="exact")))
    for seen in jobs.values():
        assert flat(steps(seen["exact"])) == alone == list(range(COUNT))


@pytest.mark.parametrize("world", [2, 3])
def test_a_job_stopped_on_four_ranks_goes_on_with_the_same_steps(jobs, paths, world):
    assert all(state == jobs[4]["state"][0] for state in jobs[4]["state"])
    whole = steps([listed(DataLoader(indexed(paths["many"]), 12, True, seed=3))])
    taken = steps(jobs[4]["head"]) + steps(jobs[world]["rest"])
    # The last step has one sample, and borrows from the one before so that no rank goes without.
    assert taken[:-2] == whole[:-2]
    assert sorted(flat(taken[-2:])) == sorted(flat(whole[-2:]))


@pytest.mark.parametrize("flaw", ["versions", "seeds", "states"])
def test_ranks_that_differ_are_noticed(jobs, flaw):
    first, *others = jobs[3][flaw]
    assert first is None
    assert all("The ranks' loaders differ" in error for error in others)


@pytest.fixture(scope="module")
def frameworks(torchrun, hundred):
    return torchrun("frameworks.py", 2, hundred)


@pytest.mark.parametrize("name", ["lightning", "accelerate"])
def test_a_framework_trains_on_the_loaders_own_steps(frameworks, hundred, name):
    loader = DataLoader(indexed(hundred), 20, True)
    assert steps(frameworks[name]) == steps([listed(loader) + listed(loader)])


@pytest.mark.parametrize("name", ["validated", "predicted", "own", "split"])
def test_no_framework_splits_twice(frameworks, name):
    assert sorted(flat(steps(frameworks[name]))) == list(range(100))


@pytest.mark.parametrize(
    ("name", "step"), [("lightning", 3), ("lightning", 5), ("lightning", 7), ("accelerate", 7)]
)
def test_a_frameworks_checkpoint_resumes_the_loader(frameworks, name, step):
    assert steps(frameworks[f"{name} from {step}"]) == steps(frameworks[name])[step:]


def test_accelerate_still_knows_the_last_batch_and_its_padding(frameworks):
    assert frameworks["synced"][0] == [False, False, False, True, True] * 2
    assert sorted(flat(frameworks["gathered"][0])) == list(range(25))
    assert "one rank's share already" in frameworks["wrapped"][0]
