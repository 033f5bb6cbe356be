import itertools
import pickle
import random
import subprocess
import time

import numpy
import pytest
import torch
from support import flat, index_of, indexed, listed, wait_until, with_noise
from torch.utils.data import ConcatDataset, DistributedSampler, Subset, get_worker_info

import phdfs
from phdfs.torch import DataLoader


def test_batches_are_those_of_the_stock_loader(hundred):
    dataset = phdfs.Dataset(hundred)
    for options in [
        {},
        {"batch_size": 7},
        {"batch_size": 7, "drop_last": True},
        {"batch_size": None},
    ]:
        ours, stock = (
            DataLoader(dataset, **options),
            torch.utils.data.DataLoader(dataset, **options),
        )
        assert (len(ours), list(ours)) == (len(stock), list(stock))
    assert list(DataLoader(phdfs.Dataset(hundred, views=True), 9)) == list(DataLoader(dataset, 9))
    assert list(DataLoader(phdfs.Dataset(hundred, keys=[]), 9, True)) == []


@pytest.mark.parametrize("shuffle", ["global", "piles"])
def test_the_order_is_that_of_the_command_line(hundred, shuffle):
    loader = DataLoader(phdfs.Dataset(hundred), 8, shuffle, seed=5, rank=1, world_size=2)
    loader.set_epoch(3)
    options = f"--seed 5 --epoch 3 --shuffle {shuffle} --rank 1 --world-size 2 --list".split()
    paths = subprocess.check_output(["phdfs", "epoch", hundred, *options], text=True).split()
    assert flat(batch["key"] for batch in loader) == [path[-4:] for path in paths]


@pytest.mark.parametrize("world", [3, 7, 150])
def test_the_tail_is_padded_as_by_the_distributed_sampler(hundred, world):
    dataset = indexed(hundred)
    for rank in (0, world - 2, world - 1):
        loader = DataLoader(dataset, 4, rank=rank, world_size=world, tail="pad")
        expected = list(DistributedSampler(dataset, world, rank, shuffle=False))
        assert flat(listed(loader)) == list(loader.sampler) == expected


def test_orders_and_transforms_differ_by_epoch_and_not_by_workers_or_run(hundred):
    def epochs(**options):
        dataset = phdfs.Dataset(hundred, transform=with_noise)
        loader = DataLoader(dataset, 8, True, collate_fn=list, **{"seed": 0} | options)
        return [list(loader), list(loader)]

    alone = epochs()
    assert epochs(num_workers=3) == epochs(num_workers=2, persistent_workers=True) == alone
    assert epochs(seed=1) != alone
    first, second = map(flat, alone)
    assert [sample[0] for sample in first] != [sample[0] for sample in second]
    assert len({number for sample in first + second for number in sample[1:]}) == 600
    halves = [flat(epochs(rank=rank, world_size=2)[0]) for rank in range(2)]
    assert halves == [first[::2], first[1::2]]


@pytest.mark.parametrize("draw", [random.random, numpy.random.rand])
def test_a_generator_that_is_seldom_drawn_from_is_seeded_all_the_same(store, draw):
    def run(batch_size):
        made = []

        def transform(sample):
            made.append(int(sample["key"]))
            sample["parts"].pop()
            return len(sample["parts"]), draw() if made[-1] in (650, 651, 900) else None

        dataset = phdfs.Dataset(path, fields="parts={}/*", transform=transform)
        loader = DataLoader(dataset, batch_size, seed=3, collate_fn=lambda batch: (batch, draw()))
        batches, collated = zip(*loader, strict=True)
        return flat(batches), collated, made

    path = store({f"{index:04}/{part}": b"x" for index in range(1000) for part in "ab"})
    # Batches this small have every generator seeded for every sample.
    samples, collated, made = run(10)
    assert made == list(range(1000))
    assert len({number for _, number in samples}) == 4
    assert run(100) == (samples, collated[9::10], [*range(699), *range(600, 1000)])


def test_select_is_seeded_like_the_transforms(store):
    path = store({f"{video}/{frame}": b"%d" % frame for video in "ab" for frame in range(50)})
    dataset = phdfs.Dataset(
        path, fields="f={}/*", select=lambda _, names, rng: rng.sample(names, 5)
    )
    loader = DataLoader(dataset, collate_fn=list, seed=0)
    first = list(loader)
    assert (
        first == list(DataLoader(dataset, collate_fn=list, seed=0, num_workers=2)) != list(loader)
    )


@pytest.mark.parametrize("workers", [0, 1])
def test_the_generators_of_the_training_process_are_left_alone(hundred, workers):
    def draws(work):
        random.seed(1), numpy.random.seed(2), torch.manual_seed(3)
        work()
        return random.random(), numpy.random.rand(), torch.rand(()).item()

    loader = DataLoader(phdfs.Dataset(hundred, transform=with_noise), 50, True, num_workers=workers)
    assert draws(lambda: list(loader)) == draws(lambda: None)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_a_stray_look_at_one_batch_does_no_harm(hundred, options):
    quiet, loader = (
        DataLoader(indexed(hundred), 10, True, seed=0),
        DataLoader(indexed(hundred), 10, True, seed=0, **options),
    )
    for epoch in range(2):
        next(iter(loader))
        for expected, batch in zip(quiet, loader, strict=True):
            assert batch.equal(expected)
            if loader.epoch == epoch:
                next(iter(loader))
            assert loader.state_dict() == quiet.state_dict()
        assert loader.epoch == epoch + 1


@pytest.mark.parametrize("shuffle", [True, "piles"])
def test_subsets_and_concatenations_are_prefetched(hundred, numbered, fetched, shuffle):
    odd = Subset(indexed(hundred), torch.arange(99, 0, -2))
    # The piles of a list are unknown.
    rest = [[1000, 1001], indexed(numbered(4))] if shuffle is True else [indexed(numbered(6))]
    dataset = Subset(ConcatDataset([odd, *rest]), range(1, 55))
    expected = sorted(dataset[index] for index in range(len(dataset)))
    once = fetched()
    batches = iter(DataLoader(dataset, 9, shuffle))
    taken = [next(batches)]
    wait_until("the second batch is fetched unasked", lambda: fetched() > once + 9 * 200)
    assert sorted(flat(listed([*taken, *batches]))) == expected
    assert fetched() == 2 * once


def test_a_sampler_is_taken_as_given_even_if_it_never_ends(hundred):
    dataset = indexed(hundred)
    sampler = DistributedSampler(dataset, 2, 1)
    loader = DataLoader(dataset, 8, sampler=sampler, rank=1, world_size=2, num_workers=2)
    loader.set_epoch(4)
    assert (sampler.epoch, flat(listed(loader))) == (4, list(sampler))
    endless = DataLoader(phdfs.Dataset(hundred), batch_sampler=itertools.cycle([[5, -1], [2]]))
    assert [batch["key"] for batch in itertools.islice(endless, 3)] == [
        ["0005", "0099"],
        ["0002"],
        ["0005", "0099"],
    ]


def fetched_here(sample):
    return get_worker_info().id, phdfs.stats()["fetched_bytes"]


def test_the_memory_budget_is_for_all_workers_together(store):
    size, budget, workers = 20_000, 600_000, 3
    dataset = phdfs.Dataset(
        store({f"{n}": bytes(size) for n in range(240)}), transform=fetched_here
    )
    made, ahead = [0] * workers, [0] * workers
    for worker, fetched in DataLoader(dataset, None, num_workers=workers, memory_budget=budget):
        made[worker] += size
        ahead[worker] = max(ahead[worker], fetched - made[worker])
    assert workers * size <= sum(ahead) <= budget


def fail_on_13(sample):
    return 1 // (index_of(sample) - 13)


def test_an_error_comes_at_its_batch_and_the_next_follows(hundred):
    batches = iter(DataLoader(phdfs.Dataset(hundred, transform=fail_on_13), 10, num_workers=2))
    next(batches)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert len(list(batches)) == 8
    with pytest.raises(IndexError, match="no sample 100"):
        list(DataLoader(phdfs.Dataset(hundred), sampler=[100]))


def test_waits_tell_storage_from_transforms_and_from_training(hundred):
    slow = DataLoader(phdfs.Dataset(hundred, transform=lambda _: time.sleep(0.005) or 0), 10)
    quick = DataLoader(phdfs.Dataset(hundred), 10)
    list(slow)
    for _ in quick:
        time.sleep(0.05)
    assert 0 < slow.storage_share < slow.wait_share <= 1
    assert 0 < quick.wait_share < slow.wait_share


def test_workers_see_the_dataset_and_a_used_loader_can_be_pickled(hundred):
    def start(_):
        get_worker_info().dataset.transform = len

    assert listed(DataLoader(indexed(hundred), 100, num_workers=1, worker_init_fn=start)) == [
        [2] * 100
    ]
    loader = DataLoader(indexed(hundred), 10, True)
    list(loader), next(iter(loader))
    assert listed(pickle.loads(pickle.dumps(loader))) == listed(loader)


def test_a_layout_that_starves_batches_and_a_hidden_dataset_are_warned_of(store, tmp_path):
    for name in range(32):
        (tmp_path / f"{name // 8}").mkdir(exist_ok=True)
        (tmp_path / f"{name // 8}/{name}").write_bytes(bytes(500_000))
    subprocess.run(["phdfs", "put", tmp_path, "/by-class", "--pile-by", "dir"], check=True)
    dataset = phdfs.Dataset("/by-class")
    with pytest.warns(UserWarning, match="repile"):
        iter(DataLoader(dataset, 8, "piles:1"))

    class Wrapper(torch.utils.data.Dataset):
        def __init__(self):
            self.inner = dataset

    with pytest.warns(UserWarning, match="cannot be prefetched"):
        DataLoader(Wrapper(), sampler=[0])


def test_many_ranks_without_a_process_group_are_an_error(hundred, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    loader = DataLoader(indexed(hundred))
    with pytest.raises(RuntimeError, match="WORLD_SIZE is 2 and there is no process group"):
        iter(loader)
    assert len(DataLoader(indexed(hundred), rank=0, world_size=2)) == 50


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shuffle": "random"}, "use global, piles"),
        ({"shuffle": True, "sampler": [0]}, "mutually exclusive"),
        ({"tail": "keep"}, "use pad, drop or exact"),
        ({"tail": "exact", "drop_last": True}, "contradicts"),
        ({"tail": "exact", "sampler": [0]}, "taken as given"),
        ({"rank": 1}, "both"),
        ({"rank": 2, "world_size": 2}, "invalid rank 2"),
        ({"seed": -1}, "invalid seed"),
        ({"balance": "yes"}, "invalid balance"),
        ({"balance": "regroup", "sizes": [1]}, "there are 1 for 100 samples"),
        ({"balance": "regroup", "speeds": [1]}, "needs balance"),
        ({"balance": "nearest"}, "need the shuffle `global`"),
    ],
)
def test_bad_options_are_named(hundred, options, message):
    with pytest.raises(ValueError, match=message):
        list(DataLoader(indexed(hundred), **options))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_views_leave_a_worker_as_bytes(hundred, method):
    dataset = phdfs.Dataset(hundred, views=True)
    loader = DataLoader(dataset, 2, num_workers=1, multiprocessing_context=method, timeout=120)
    assert list(next(iter(loader))["data"]) == [dataset.read(key) for key in dataset.keys[:2]]


def test_an_absent_field_is_collated_wherever_it_comes_in_its_batch(store):
    path = store({"a.jpg": b"A", "b.jpg": b"B", "b.txt": b"b", "c.jpg": b"C", "c.txt": b"c"})
    for keys in (["a", "b", "c"], ["b", "a", "c"]):
        dataset = phdfs.Dataset(path, fields=["image={}.jpg", "label?={}.txt"], keys=keys)
        (batch,) = DataLoader(dataset, batch_size=3)
        assert list(batch["label"]) == [None if key == "a" else key.encode() for key in keys]


@pytest.mark.parametrize("labels", [[None, 3], [3, None]])
def test_an_absent_number_fails_wherever_it_comes_in_its_batch(labels):
    with pytest.raises((TypeError, RuntimeError), match="None"):
        list(DataLoader([{"label": label} for label in labels], 2))


def test_an_absent_sample_fails_and_torchs_own_loader_is_unchanged():
    with pytest.raises(TypeError, match="NoneType"):
        list(DataLoader([None, None], 2))
    with pytest.raises(TypeError, match="NoneType"):
        list(torch.utils.data.DataLoader([{"label": None}], 1))


def test_a_memory_budget_with_a_unit_is_refused_by_name(hundred):
    with pytest.raises(ValueError, match="memory_budget '256 MiB': it must be positive, in bytes"):
        DataLoader(phdfs.Dataset(hundred), memory_budget="256 MiB")


def test_arguments_of_the_wrong_type_are_named(hundred):
    for options in [{"seed": "1"}, {"rank": "0", "world_size": 2}, {"world_size": "2", "rank": 0}]:
        with pytest.raises(TypeError, match=f"`{next(iter(options))}` must be a whole number"):
            DataLoader(indexed(hundred), **options)
    with pytest.raises(TypeError, match="needs a dataset"):
        DataLoader(hundred)


def test_workers_may_not_change_the_order(hundred):
    error, message = ValueError, "change the order"
    if torch.__version__ < "2.6":
        error, message = TypeError, "unexpected keyword"
    with pytest.raises(error, match=message):
        DataLoader(indexed(hundred), in_order=False)
