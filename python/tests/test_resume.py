import io
import itertools
import subprocess

import pytest
import torch
from support import data_of, flat, indexed, key_of, listed, with_noise
from torch.utils.data import DistributedSampler, RandomSampler, StackDataset, Subset

import phdfs
from phdfs.torch import DataLoader


def saved(loader):
    file = io.BytesIO()
    torch.save(loader.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def after(steps, loader):
    """The first batches, and the state after them."""
    return list(itertools.islice(loader, steps)), saved(loader)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resumed_pass_is_the_rest_with_the_same_noise(hundred, workers):
    def new(**options):
        dataset = phdfs.Dataset(hundred, transform=with_noise)
        return DataLoader(dataset, 8, True, collate_fn=list, **options)

    whole = new(seed=9)
    whole.set_epoch(2)
    stopped, resumed = new(seed=9, num_workers=workers), new(num_workers=workers)
    stopped.set_epoch(2)
    head, state = after(5, stopped)
    resumed.load_state_dict(state)
    assert saved(resumed) == state
    next(iter(resumed))
    resumed.set_epoch(2)
    assert head + list(resumed) == list(whole)
    assert list(resumed) == list(whole)


def test_nothing_consumed_is_read_again(hundred, fetched):
    state = DataLoader(indexed(hundred), 10, True).state_dict() | {"position": 70}
    loader = DataLoader(indexed(hundred), 10, True)
    loader.load_state_dict(state)
    rest = flat(listed(loader))
    assert (len(rest), fetched()) == (30, sum(len(data_of(index)) for index in rest))


def test_saving_at_either_end_leaves_the_next_epoch_whole(hundred):
    def new(state=None):
        loader = DataLoader(indexed(hundred), 10, True, seed=0)
        if state:
            loader.load_state_dict(state)
        return loader

    whole = new()
    first, second = listed(whole), listed(whole)
    assert listed(new(saved(new()))) == first
    _, state = after(10, new())
    assert listed(new(state)) == second

    # A script that saved its own epoch number beside the state, and so enters that epoch again.
    loader = new(state)
    loader.set_epoch(0)
    assert (saved(loader), listed(loader)) == (state, [])
    loader.set_epoch(1)
    assert listed(loader) == second
    loader.set_epoch(0)
    assert listed(loader) == first


@pytest.mark.parametrize("shuffle", ["global", "piles"])
def test_a_job_resumes_on_its_version_after_writes_and_compaction(numbered, fs, shuffle):
    path = numbered(40)
    whole = listed(DataLoader(indexed(path), 4, shuffle, seed=0))
    head, state = after(3, DataLoader(indexed(path), 4, shuffle, seed=0))
    fs.pipe({f"{path}/{key_of(index)}": b"other" for index in range(10, 50)})
    fs.rm(f"{path}/{key_of(0)}")
    subprocess.run(["phdfs", "compact", path], check=True)

    loader = DataLoader(indexed(path), 4, shuffle, num_workers=1, persistent_workers=True)
    loader.dataset.transform = len
    next(iter(loader))
    loader.dataset.transform = indexed(path).transform
    loader.load_state_dict(state)
    assert (len(loader), listed(head) + listed(loader)) == (10, whole)


def test_state_from_other_data_or_another_order_is_refused(hundred, numbered, fs):
    path = numbered(20)
    _, state = after(1, DataLoader(Subset(indexed(path), range(10)), 2, True))
    fs.pipe(f"{path}/{key_of(20)}", data_of(20))
    dataset = indexed(path)
    others = [
        Subset(indexed(hundred), range(10)),
        Subset(dataset, range(1, 11)),
        Subset(indexed(path, exclude="0001"), range(10)),
        dataset,
    ]
    for other in others:
        with pytest.raises(ValueError, match="from other data"):
            DataLoader(other, 2, True).load_state_dict(state)
    assert len(dataset) == 21
    with pytest.raises(ValueError, match="saved in mid-epoch with"):
        DataLoader(Subset(dataset, range(10)), 2, False).load_state_dict(state)
    for no_state in [{"epoch": 1}, "run.pt", None]:
        with pytest.raises(ValueError, match="not a phdfs loader's state"):
            DataLoader(dataset).load_state_dict(no_state)


def test_a_sampler_resumes_at_its_batch(hundred):
    def new():
        dataset = indexed(hundred)
        return DataLoader(dataset, 8, sampler=DistributedSampler(dataset, 2, 1))

    stopped, resumed = new(), new()
    stopped.set_epoch(3)
    head, state = after(2, stopped)
    resumed.load_state_dict(state)
    assert flat(listed(head) + listed(resumed)) == list(stopped.sampler)


def test_nearest_size_steps_resume_with_their_speeds_and_on_other_ranks(hundred):
    def job(world, state=None, **options):
        options |= dict(balance="nearest", tail="exact", world_size=world, seed=0)
        loaders = [DataLoader(indexed(hundred), 4, True, rank=r, **options) for r in range(world)]
        for loader in loaders if state else []:
            loader.load_state_dict(state)
        return loaders

    whole = [listed(loader) for loader in job(2, speeds=[1, 1.2])]
    heads, states = zip(*(after(5, loader) for loader in job(2, speeds=[1, 1.2])), strict=True)
    assert states[0] == states[1]
    resumed = job(2, states[0])
    assert resumed[0].speeds == [1, 1.2]
    assert [listed(loader) for loader in resumed] == [batches[5:] for batches in whole]
    seen = flat(listed(flat([*heads, *job(3, states[0])])))
    assert sorted(seen) == list(range(100))


def test_a_sampler_resumes_in_its_own_epoch_and_a_random_one_is_warned_of(hundred):
    dataset = indexed(hundred)
    stopped, resumed = (
        DataLoader(dataset, 8, sampler=DistributedSampler(dataset, 1, 0)) for _ in range(2)
    )
    list(stopped)
    head, state = after(2, stopped)
    resumed.load_state_dict(state)
    assert flat(listed(head) + listed(resumed)) == list(stopped.sampler)

    loader = DataLoader(dataset, 8, sampler=RandomSampler(dataset, generator=torch.Generator()))
    with pytest.warns(UserWarning, match="draws anew"):
        loader.load_state_dict(after(2, loader)[1])


def test_a_concatenation_resumes_after_a_part_has_grown(numbered, fs):
    path = numbered(20)

    def new():
        return DataLoader(indexed(path) + indexed(path, keys="0003"), 4, True, seed=0)

    whole = listed(new())
    head, state = after(2, new())
    fs.pipe(f"{path}/{key_of(20)}", data_of(20))
    loader = new()
    loader.load_state_dict(state)
    assert listed(head) + listed(loader) == whole


class Labelled(phdfs.Dataset):
    def __init__(self, path, **options):
        super().__init__(path, **options)
        self.labels = list(self.keys)

    def __getitem__(self, index):
        return super().__getitem__(index)["key"] == self.labels[index]


def test_what_was_worked_out_from_newer_samples_is_not_used_on_older(numbered, fs):
    path = numbered(20)

    def sampled(**options):
        dataset = indexed(path, **options)
        return DataLoader(dataset, 4, sampler=DistributedSampler(dataset, 1, 0))

    makers = {
        "Labelled.labels": lambda **options: DataLoader(Labelled(path, **options), 4),
        "the sampler": sampled,
    }
    wholes = {name: listed(new()) for name, new in makers.items()}
    states = {name: after(2, new())[1] for name, new in makers.items()}
    fs.rm(f"{path}/{key_of(0)}")
    for name, new in makers.items():
        loader = new()
        with pytest.raises(ValueError, match=f"{name} would not match"):
            loader.load_state_dict(states[name])
        assert len(loader.dataset) == 19
        loader = new(version=states[name]["versions"][0][0][1])
        loader.load_state_dict(states[name])
        assert listed(loader) == wholes[name][2:]


def test_state_from_other_data_inside_a_wrapper_is_refused(hundred, numbered):
    def new(path, indices):
        with pytest.warns(UserWarning, match="inside a wrapper"):
            return DataLoader(StackDataset(Subset(indexed(path), indices)))

    state = saved(new(hundred, range(10)))
    new(hundred, range(10)).load_state_dict(state)
    for other in new(hundred, range(1, 11)), new(numbered(10), range(10)):
        with pytest.raises(ValueError, match="from other data"):
            other.load_state_dict(state)


def test_a_job_resumes_on_its_own_bytes_when_others_have_the_same_checksum(store, fs):
    old = bytes(8)
    # CRC32C's polynomial, which has the checksum of zeros.
    new = (0x1_05EC_76F1).to_bytes(8, "little")
    path = store({"a": old, "b": old})
    _, state = after(1, DataLoader(phdfs.Dataset(path), collate_fn=list))
    fs.pipe_file(f"{path}/b", new)
    assert fs.info(f"{path}/a")["crc32c"] == fs.info(f"{path}/b")["crc32c"]
    resumed = DataLoader(phdfs.Dataset(path), collate_fn=list)
    resumed.load_state_dict(state)
    assert list(resumed) == [[{"key": "b", "data": old}]]
