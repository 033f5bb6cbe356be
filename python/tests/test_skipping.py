"""`on_error="skip"`."""

import functools

import pytest
from support import flat, index_of, listed, steps

import phdfs
from phdfs.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:skipped the sample")


def decode(bad, error, sample):
    if index_of(sample) in bad:
        raise error("cannot decode")
    return index_of(sample)


def flawed(path, bad, error=OSError):
    return phdfs.Dataset(path, transform=functools.partial(decode, bad, error))


def test_a_bad_sample_is_named_counted_and_replaced_alike_on_any_ranks_and_workers(hundred):
    def loader(size, **options):
        return DataLoader(flawed(hundred, {7, 50}), size, True, seed=1, on_error="skip", **options)

    with pytest.warns(UserWarning, match=f"'0007' of Dataset.'{hundred}'.*cannot decode"):
        whole = listed(alone := loader(10))
    assert alone.skipped_samples == 2 and list(map(len, whole)) == [10] * 10
    assert set(flat(whole)) == set(range(100)) - {7, 50}
    ranks = [loader(5, rank=rank, world_size=2, num_workers=rank) for rank in range(2)]
    assert steps(map(listed, ranks)) == steps([whole])
    with pytest.raises(OSError, match="cannot decode"):
        list(DataLoader(flawed(hundred, {7}), 10))


def test_the_job_fails_past_the_share_and_on_trouble_that_is_not_the_samples(hundred):
    often = flawed(hundred, range(0, 100, 5))
    with pytest.raises(ValueError, match="11 samples have failed"):
        list(DataLoader(often, 50, on_error="skip"))
    assert len(flat(DataLoader(often, 50, on_error="skip", max_error_share=0.5))) == 100
    for dataset in flawed(hundred, range(100)), flawed(hundred, {3}, ConnectionError):
        with pytest.raises(OSError, match="cannot decode"):
            list(DataLoader(dataset, 10, on_error="skip", max_error_share=1))


def test_a_replacement_is_one_that_the_loader_could_have_given(hundred):
    def taken(dataset, **options):
        return set(
            flat(listed(DataLoader(dataset, 5, on_error="skip", max_error_share=1, **options)))
        )

    dataset = flawed(hundred, {1, 2, 6})
    assert taken(dataset, sampler=range(10)) == {0, 3, 4, 5, 7, 8, 9}
    assert taken(dataset, weights=[1] * 10 + [0] * 90) == {0, 3, 4, 5, 7, 8, 9}
    assert taken(phdfs.Mix({"a": dataset[:5], "b": dataset[5:]}, {"a": 1, "b": 0})) == {0, 3, 4}
