"""How passes become epochs, and where the seed comes from."""

import itertools
import random
import subprocess
from functools import partial

import pytest
import torch
from support import flat, indexed, listed, steps, with_noise
from torch.utils.data import RandomSampler, WeightedRandomSampler, get_worker_info

import phdfs
from phdfs.torch import DataLoader

BOTH_LOADERS = pytest.mark.parametrize("kind", [DataLoader, torch.utils.data.DataLoader])


def new(**options):
    return DataLoader(range(100), 10, True, seed=1, **options)


def look(loader):
    return next(iter(loader)).tolist()


def test_a_pass_that_is_left_early_ends_its_epoch():
    whole, loader, heads = new(), new(), []
    while loader.epoch < 4:
        heads.append(listed(itertools.islice(loader, 2)))
    assert heads == [listed(whole)[:2] for _ in range(4)]

    kept = [iter(loader), iter(whole)]
    assert listed(itertools.islice(kept[0], 3)) == listed(kept[1])[:3]
    assert listed(loader) == listed(whole)


def test_set_epoch_repeats_an_epoch_that_was_left():
    loader = new()
    head = listed(itertools.islice(loader, 3))
    loader.set_epoch(0)
    assert (loader.state_dict()["position"], listed(loader)[:3]) == (0, head)


@pytest.mark.parametrize("keeps_an_iterator", [False, True])
def test_a_new_iterator_for_each_step_goes_through_the_epochs(keeps_an_iterator):
    whole, loader = new(), new()
    expected = listed(whole) + listed(whole)
    kept = iter(loader)
    assert next(kept).tolist() == expected[0]
    if not keeps_an_iterator:
        del kept
    assert [look(loader) for _ in range(15)] == expected[:15]
    resumed = new()
    resumed.load_state_dict(loader.state_dict())
    assert [look(resumed) for _ in range(5)] == expected[15:]


@BOTH_LOADERS
def test_a_new_iterator_for_each_step_gets_new_draws_and_crops(kind, hundred):
    weighted = kind(range(100), 10, sampler=WeightedRandomSampler([1] * 100, 100))
    assert len({tuple(look(weighted)) for _ in range(10)}) >= 9
    ordered = kind(phdfs.Dataset(hundred, transform=with_noise), collate_fn=list)
    indices, noise, *_ = zip(*(next(iter(ordered))[0] for _ in range(10)), strict=True)
    assert (set(indices), len(set(noise)) >= 9) == ({0}, True)


@BOTH_LOADERS
def test_passes_beside_and_inside_one_another_have_orders_of_their_own(kind):
    loader = kind(range(100), 10, True)
    first, second = (
        flat(listed(side)) for side in zip(*zip(loader, loader, strict=True), strict=True)
    )
    assert first != second
    assert sorted(first) == sorted(second)
    assert len({tuple(look(loader)) for _ in loader}) >= 8


@pytest.mark.parametrize("looks", [1, 2, 5])
def test_looks_on_one_rank_cost_no_epoch_and_no_sample(looks):
    quiet, loader = new(rank=0, world_size=2), new(rank=0, world_size=2)
    for _ in range(looks):
        look(loader)
    assert loader.epoch == 0
    taken, expected = listed(loader), listed(quiet)
    assert taken == expected if looks == 1 else sorted(taken) == sorted(expected)
    assert listed(loader) == listed(quiet)


@pytest.mark.parametrize("looks", [1, 2, 5])
def test_looks_leave_a_random_sampler_the_draw_of_the_other_ranks_and_of_a_resumed_job(looks):
    def sampled(rank):
        return DataLoader(
            range(100), 5, sampler=RandomSampler(range(100)), seed=1, rank=rank, world_size=2
        )

    loader, resumed = sampled(0), sampled(0)
    for _ in range(looks):
        look(loader)
    batches = iter(loader)
    head = listed(itertools.islice(batches, 6))
    resumed.load_state_dict(loader.state_dict())
    rest = listed(batches)
    assert listed(resumed) == rest
    assert sorted(flat(head + rest + listed(sampled(1)))) == list(range(100))


@pytest.mark.parametrize("batches", [1, 3, None])
def test_evaluating_on_the_training_loader_costs_no_epoch_and_leaves_the_state(batches):
    quiet, loader, evaluated = new(), new(), []
    for epoch in range(2):
        for step, (expected, batch) in enumerate(zip(quiet, loader, strict=True)):
            assert batch.equal(expected)
            if epoch or step:
                with torch.no_grad():
                    evaluated.append(flat(listed(itertools.islice(loader, batches))))
            assert (loader.epoch, loader.state_dict()) == (quiet.epoch, quiet.state_dict())
    assert {len(set(samples)) for samples in evaluated} == {10 * (batches or 10)}
    assert len(set(map(tuple, evaluated))) == len(evaluated)


def test_ranks_share_out_an_evaluation_after_looks_on_one_of_them():
    loaders = [new(rank=rank, world_size=2) for rank in range(2)]
    for loader in loaders:
        list(loader)
    with torch.no_grad():
        assert len({tuple(look(loaders[0])) for _ in range(3)}) == 3
        assert sorted(flat(flat(map(listed, loaders)))) == list(range(100))


def test_other_passes_without_gradients_are_epochs():
    whole, inferring, trained = new(), new(), new()
    expected = [listed(whole), listed(whole)]
    look(inferring), list(trained)
    trained.set_epoch(0)
    with torch.no_grad():
        assert [listed(inferring), listed(inferring)] == expected
        assert listed(trained) == expected[0]


def test_a_look_at_the_last_batch_left_does_not_end_the_epoch():
    stopped, resumed = new(), new()
    batches = iter(stopped)
    list(itertools.islice(batches, 9))
    resumed.load_state_dict(stopped.state_dict())
    assert [look(resumed)] == listed(resumed) == listed(batches)
    assert resumed.epoch == 1


@BOTH_LOADERS
def test_torchs_seed_decides_the_order_and_the_crops(kind, hundred):
    dataset = phdfs.Dataset(hundred, transform=lambda _: torch.rand(()))

    def epoch(seed, shuffle):
        torch.manual_seed(seed)
        return listed(kind(range(100) if shuffle else dataset, 10, shuffle))

    for shuffle in (True, False):
        assert epoch(1, shuffle) == epoch(1, shuffle) != epoch(2, shuffle)
    first, second = (kind(range(100), 10, True) for _ in range(2))
    assert listed(first) != listed(second)

    def generated(seed):
        return listed(kind(range(100), 10, True, generator=torch.Generator().manual_seed(seed)))

    assert generated(1) == generated(1) != generated(2)


def test_a_seed_that_is_set_after_the_loader_was_made_decides():
    loader = DataLoader(range(100), 10, True)
    drawn = loader._schedule.seed._value
    torch.manual_seed(torch.initial_seed() ^ 1)
    assert loader.seed != drawn
    assert listed(loader) == listed(DataLoader(range(100), 10, True, seed=loader.seed))


def test_ranks_that_cannot_talk_share_one_order_and_are_told_to_give_a_seed():
    with pytest.warns(UserWarning, match="the same `seed`"):
        halves = [listed(DataLoader(range(100), 10, True, rank=r, world_size=2)) for r in (0, 1)]
    assert sorted(flat(flat(halves))) == list(range(100))


def test_workers_seeds_differ_by_epoch_and_rank_and_follow_the_seed():
    def seeds(rank):
        options = dict(num_workers=1, rank=rank, world_size=2, seed=1)
        loader = DataLoader(range(4), collate_fn=lambda _: get_worker_info().seed, **options)
        return [min(loader) for _ in range(2)]

    first = seeds(0)
    assert first == seeds(0)
    assert len({*first, *seeds(1)}) == 4


class Shuffling:
    def __iter__(self):
        return iter(random.sample(range(100), 100))


@pytest.mark.parametrize("sampler", [WeightedRandomSampler([1] * 100, 100), Shuffling()])
def test_a_random_sampler_resumes_exactly(sampler):
    stopped, resumed = (DataLoader(range(100), 10, sampler=sampler) for _ in range(2))
    first, batches = listed(stopped), iter(stopped)
    head = listed(itertools.islice(batches, 3))
    resumed.load_state_dict(stopped.state_dict())
    assert listed(resumed) == listed(batches)
    assert head != first[:3]


@pytest.mark.parametrize("count", [1, 2, 7, 9, 13])
@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("is_sampled", [False, True])
def test_an_unshuffled_loader_repeats_nothing_and_all_ranks_take_its_steps(count, size, is_sampled):
    sampler = torch.utils.data.SequentialSampler(range(count)) if is_sampled else None
    loaders = [
        DataLoader(range(count), size, sampler=sampler, rank=r, world_size=3) for r in range(3)
    ]
    ranks = list(map(listed, loaders))
    assert sorted(flat(flat(ranks))) == list(range(count))
    assert len({*map(len, ranks), *map(len, loaders)}) == 1


def test_samples_that_cannot_share_the_last_batch_are_told_the_remedy():
    with pytest.raises(RuntimeError, match='tail="exact"'):
        list(DataLoader([torch.ones(size) for size in (1, 2, 3)], rank=0, world_size=2))


def test_an_old_state_finishes_its_epoch_with_the_sampler_unsplit():
    def sampled():
        sampler = torch.utils.data.SequentialSampler(range(8))
        return DataLoader(range(8), 2, sampler=sampler, rank=1, world_size=2)

    state = sampled().state_dict() | {"position": 1}
    assert state.pop("is_sampler_split")
    (resumed := sampled()).load_state_dict(state)
    assert listed(resumed) == [[2, 3], [4, 5], [6, 7]]


def test_a_rank_without_a_sample_gets_an_empty_batch_of_the_same_form():
    def batch(sample, **options):
        (only,) = DataLoader([sample], 4, rank=1, world_size=2, **options)
        return only

    empty = batch({"key": "a", "pair": (torch.ones(3, 2), b"b")})
    assert (empty["key"], empty["pair"][0].shape, empty["pair"][1]) == ([], (0, 3, 2), ())
    assert batch({"key": "a"}, collate_fn=list) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(batch_size=2**31, rank=0, world_size=2**31), "at most 1048576 ranks"),
        (dict(rank=0, world_size=2**70), "at most 1048576 ranks"),
        (dict(batch_size=2**70), "invalid batch_size"),
        (dict(batch_size=2**40), "1 to 16777216 samples"),
        (dict(num_workers=2**31), "invalid num_workers"),
        (dict(num_workers=1, prefetch_factor=2**31), "invalid prefetch_factor"),
        (dict(memory_budget=float("inf")), "invalid memory_budget"),
        (dict(balance="regroup", sizes=range(2**40)), "invalid sizes"),
        (dict(balance="nearest", speeds=itertools.count(1)), "invalid speeds"),
        (dict(batch_size=None, tail="even"), "needs a `batch_size`"),
    ],
)
def test_absurd_sizes_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        look(DataLoader(range(2**50), shuffle=True, seed=0, **options))


def test_consumers_and_schedulers_refuse_absurd_sizes(hundred):
    dataset = phdfs.Dataset(hundred)
    for message, call in {
        "at most 1048576 ranks": lambda: dataset.consumers(
            "data", batch_size=2**31, world_size=2**31
        ),
        "invalid depth": lambda: dataset.consumers("data", depth=2**40),
        "the limit is 1024": lambda: dataset.consumers(*["data"] * 1025),
        "invalid version": lambda: phdfs.Dataset(hundred, version=2**64),
        "invalid groups": lambda: phdfs.PartitionedDataset([1], range(2**40)),
        "invalid sizes": lambda: phdfs.ShardedDataset(range(2**31)),
        "invalid epoch": lambda: DataLoader(indexed(hundred)).set_epoch(2**64),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("name", ["tail", "balance", "memory_budget", "config"])
def test_an_absurd_text_is_not_echoed_whole(hundred, name):
    make = partial(phdfs.Dataset, hundred) if name == "config" else partial(DataLoader, range(4))
    with pytest.raises(ValueError, match="invalid") as refused:
        make(**{name: "x" * 10**6})
    assert len(str(refused.value)) < 1000


def test_unshuffled_partitions_repeat_nothing_in_equal_steps(hundred, tmp_path):
    ranks = []
    for node in range(3):
        layout = ["--node", f"{node}", "--rank-nodes", "0,1,2"]
        subprocess.run(["phdfs", "stage", hundred, tmp_path / f"{node}", *layout], check=True)
        dataset = indexed(f"file://{tmp_path}/{node}")
        ranks.append(listed(DataLoader(dataset, 11, rank=node, world_size=3)))
        sampler = torch.utils.data.RandomSampler(dataset)
        assert len(DataLoader(dataset, sampler=sampler, rank=node, world_size=3)) == len(dataset)
    assert sorted(flat(steps(ranks))) == list(range(100))
