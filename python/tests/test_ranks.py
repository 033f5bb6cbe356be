"""Real jobs under torchrun. Importing torch is slow, so each launch checks many things."""

import json
import socket
import subprocess

import pytest
import torch
from support import JOBS, flat, indexed, job_environment, listed, steps

import phdfs
from phdfs.torch import DataLoader

# One more than 4, 3 and 2 ranks can take in batches of 4.
COUNT = 97


@pytest.fixture(scope="module")
def torchrun(tmp_path_factory):
    def torchrun(job, ranks, argument):
        out = tmp_path_factory.mktemp("job")
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        launch = f"--nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port}".split()
        command = ["timeout", "150", "torchrun", *launch, JOBS / job, out]
        subprocess.run([*command, json.dumps(argument)], env=job_environment(), cwd=out, check=True)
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


@pytest.mark.parametrize(
    "flaw",
    [
        "versions",
        "seeds",
        "states",
        "epochs",
        "extra loader",
        "sampler's seeds",
        "sampler's epochs",
    ],
)
def test_ranks_that_differ_are_noticed(jobs, flaw):
    first, *others = jobs[3][flaw]
    assert first is None
    assert all("The ranks' loaders differ" in error for error in others)


def test_rank_0_draws_the_seed_for_all(jobs):
    torch.manual_seed(100)
    expected = DataLoader(range(4), shuffle=True).seed
    for world, seen in jobs.items():
        assert seen["seed"] == [expected] * world


def test_an_unshuffled_loader_repeats_nothing_and_hangs_no_rank(jobs):
    for seen in jobs.values():
        for name, count in [("by 4", COUNT), ("by 1", COUNT), ("one sample", 1)]:
            assert flat(steps(seen[name])) == list(range(count))


def test_ranks_that_leave_epochs_early_stay_in_step_after_a_look(jobs, paths):
    for world, seen in jobs.items():
        alone = DataLoader(indexed(paths["many"]), 4 * world, True, seed=seen["early seed"][0])
        assert steps(seen["early"]) == steps([flat(listed(alone)[:2] for _ in range(3))])


@pytest.mark.parametrize(
    "name", ["weighted", "generated", "listed", "batched", "own list", "own subset"]
)
def test_a_sampler_is_shared_out_exactly_once(jobs, name):
    for seen in jobs.values():
        assert sorted(flat(steps(seen[name]))) == list(range(96))


def test_an_evaluation_on_one_rank_alone_is_an_error_and_no_metric_of_a_part(jobs):
    for world, seen in jobs.items():
        first, *others = seen["evaluations alone"]
        assert [f"one of {world} shares" in error for error in first] == [True, True]
        assert not any(others)


def test_a_shared_out_sampler_resumes(jobs):
    for seen in jobs.values():
        assert seen["weighted from 2"] == [batches[2:] for batches in seen["weighted"]]


def test_peers_with_no_data_parallelism_get_one_draw_of_a_sampler(jobs):
    first, *others = jobs[4]["weighted peers"]
    assert others == [first] * 3
    assert sorted(flat(first)) == list(range(96))


@pytest.mark.parametrize("name", ["group", "mesh", "own half"])
def test_only_the_ranks_of_a_group_share_out_the_data(jobs, name):
    first, peer_of_first, second, peer_of_second = jobs[4][name]
    assert (first, second) == (peer_of_first, peer_of_second)
    assert sorted(flat(first + second)) == list(range(96))
