import numpy
import pytest
import torch
from support import flat, indexed, listed

import phdfs
from phdfs.torch import DataLoader


def test_the_nearest_size_comes_first_and_the_larger_wins_a_tie():
    samples = phdfs.scheduler([10, 20, 40, 7], [0, 1], seed=1, partition=False)
    assert isinstance(samples, phdfs.ShardedDataset)
    drawn = [samples.getitem(rank, 30) for rank in range(5)]
    assert repr(drawn) == "[(2, 40), (1, 20), (0, 10), (3, 7), None]"
    samples.on_epoch_end(0)
    assert sorted(iter(lambda: samples.rand(0), None)) == [(0, 10), (1, 20), (2, 40), (3, 7)]
    samples.on_epoch_end(1)
    samples.on_train_end()
    assert samples.rand(0) is None
    assert phdfs.ShardedDataset(numpy.array([0.5, 2.5])).getitem(0, 2) == (1, 2.5)


def test_a_rank_draws_only_from_its_nodes_share_of_a_dataset(hundred):
    samples = phdfs.scheduler(phdfs.Dataset(hundred), [0, 1, 1, 1], seed=1, partition=True)
    assert (samples.share(0), samples.share(2)) == (range(25), range(25, 100))
    assert (samples.getitem(0, 1e9), samples.getitem(3, 0)) == ((24, 124), (25, 125))
    assert samples.remaining(1) == 74
    with pytest.raises(ValueError, match="invalid rank 4"):
        samples.rand(4)
    with pytest.raises(ValueError, match="size -1 of sample 1"):
        phdfs.ShardedDataset([1, -1])


def steps(dataset, world, **options):
    loaders = [
        DataLoader(dataset, 5, True, seed=0, rank=r, world_size=world, **options)
        for r in range(world)
    ]
    return list(zip(*map(listed, loaders), strict=True))


def test_regrouping_keeps_each_steps_samples_and_evens_out_their_bytes(hundred):
    dataset = indexed(hundred)
    plain, even = steps(dataset, 4), steps(dataset, 4, balance="regroup")
    assert [sorted(flat(step)) for step in even] == [sorted(flat(step)) for step in plain]
    assert {len(batch) for batch in flat(even)} == {5}
    assert all(max(map(sum, step)) - min(map(sum, step)) <= 10 for step in even)


def test_nearest_size_steps_give_a_faster_rank_more_of_the_callers_sizes():
    sizes = numpy.random.default_rng(0).lognormal(size=1000)
    job = steps(range(1000), 2, balance="nearest", sizes=sizes, speeds=[1, 2])
    assert sorted(flat(flat(job))) == list(range(1000))
    ratios = [sizes[fast].sum() / sizes[slow].sum() for slow, fast in job]
    assert numpy.median(ratios) == pytest.approx(2, rel=0.01)


def test_sizes_may_be_a_tensor(hundred):
    def batches(sizes):
        options = dict(balance="nearest", sizes=sizes, seed=0, rank=0, world_size=2)
        return listed(DataLoader(indexed(hundred), 4, True, **options))

    assert batches(torch.arange(100)) == batches(range(100))
