"""Mixes, weights for each sample, and runs of steps."""

import itertools
import json
import pickle
import random
from collections import Counter

import numpy
import pytest
import torch
from support import flat, indexed, listed

import phdfs
from phdfs.torch import DataLoader


class Named(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"index": range(self.count)[index]}


def pairs(samples):
    return [(sample["source"], sample["index"]) for sample in samples]


class Job:
    """The loaders of all ranks, which take steps together."""

    def __init__(self, lengths, weights, world, state=None, samples=50, **options):
        sources = {name: Named(length) for name, length in lengths.items()}
        self.mixes = [phdfs.Mix(sources, weights, samples) for _ in range(world)]
        options = dict(world_size=world, seed=5, collate_fn=pairs) | options
        self.loaders = [
            DataLoader(m, 12 // world, rank=r, **options) for r, m in enumerate(self.mixes)
        ]
        for loader in self.loaders if state else []:
            loader.load_state_dict(json.loads(json.dumps(state)))
        self._steps = (s for _ in itertools.count() for s in zip(*self.loaders, strict=True))

    def take(self, count):
        return [sorted(flat(step)) for step in itertools.islice(self._steps, count)]

    def set(self, weights):
        for mix in self.mixes:
            mix.weights = weights

    def state(self):
        first, *others = [loader.state_dict() for loader in self.loaders]
        assert all(state == first for state in others)
        return first


def assert_none_repeats_or_is_skipped(steps, lengths):
    """After each step, no sample of a source has come twice more often than another."""
    seen = Counter()
    for step in steps:
        seen.update(step)
        for name, length in lengths.items():
            counts = [seen[name, index] for index in range(length)]
            assert max(counts) - min(counts) <= 1, name


@pytest.mark.parametrize("seed", range(12))
def test_changes_restarts_and_world_sizes_leave_the_steps_as_they_were(seed):
    rng = random.Random(seed)
    lengths = {name: rng.randint(1, 40) for name in "abcd"[: rng.randint(2, 4)]}
    first, *later = [{name: rng.uniform(0.05, 1) for name in lengths} for _ in range(7)]
    options = dict(samples=rng.choice([12, 42, 48, 54]), drop_last=rng.random() < 0.3)
    whole, parts = Job(lengths, first, 1, **options), Job(lengths, first, 2, **options)
    steps, due, weights = [], Counter(), first
    for changed in later:
        for _ in range(2):
            count = rng.randint(0, 4)
            steps += (taken := whole.take(count))
            assert parts.take(count) == taken
            for name, weight in weights.items():
                due[name] += len(flat(taken)) * weight / sum(weights.values())
            if rng.random() < 0.6:
                weights = changed
                whole.set(weights), parts.set(weights)
            if rng.random() < 0.6:
                parts = Job(lengths, first, rng.choice([1, 2, 3, 6]), parts.state(), **options)
    assert_none_repeats_or_is_skipped(steps, lengths)
    counts = Counter(name for name, _ in flat(steps))
    assert all(abs(counts[name] - due[name]) < 2 for name in lengths)


def test_sources_can_be_added_dropped_and_brought_back_on_resuming():
    lengths, steps, state = {"a": 31, "b": 7, "c": 50}, [], None
    for names in "ab", "cab", "c", "bc", "abc":
        job = Job({n: lengths[n] for n in names}, dict.fromkeys(names, 1), 2, state)
        steps += (taken := job.take(7))
        state = job.state()
        assert {name for name, _ in flat(taken)} == set(names)
    assert_none_repeats_or_is_skipped(steps, lengths)
    with pytest.raises(ValueError, match="other data"):
        Job({"a": 30}, {"a": 1}, 1, state)
    with pytest.raises(ValueError, match="other data"):
        Job({"z": 30}, {"z": 1}, 1, state)


def test_a_resumed_script_that_gives_other_weights_gets_those():
    job = Job({"a": 30, "b": 30}, {"a": 1, "b": 1}, 1)
    steps = job.take(2)
    steps += Job({"a": 30, "b": 30}, {"a": 0, "b": 1}, 1, job.state()).take(2)
    assert {name for name, _ in flat(steps[2:])} == {"b"}
    assert_none_repeats_or_is_skipped(steps, {"a": 30, "b": 30})


def test_a_pass_that_is_left_early_or_only_looked_at_skips_nothing():
    loader = DataLoader(phdfs.Mix({"a": Named(90), "b": Named(40)}), 10, collate_fn=pairs)
    steps = []
    for _ in range(8):
        next(iter(loader))
        for number, batch in enumerate(loader):
            steps.append(batch)
            if number == 2:
                break
    assert_none_repeats_or_is_skipped(steps, {"a": 90, "b": 40})


def test_the_state_stays_small_and_a_far_position_is_reached_at_once():
    job = Job({"a": 30, "b": 7}, {"a": 1, "b": 1}, 1, samples=10**15)
    for weight in range(1, 40):
        job.set({"a": weight, "b": 1}), job.take(1)
    state = job.state()
    assert len(json.dumps(state)) < 1200
    state["position"] = state["mix"]["position"] = 10**14
    assert len(Job({"a": 30, "b": 7}, {"a": 1, "b": 1}, 1, state, 10**15).take(1)[0]) == 12


@pytest.mark.parametrize("options", [{}, {"transform": dict}], ids=["direct", "transformed"])
def test_workers_follow_a_change_of_weights_from_the_next_step(hundred, numbered, options):
    small = numbered(9)

    def run(**settings):
        sources = {"a": phdfs.Dataset(hundred), "b": phdfs.Dataset(small)}
        mix, seen = phdfs.Mix(sources, {"a": 1, "b": 0}, **options), []
        for batch in DataLoader(mix, 4, seed=1, steps=12, **settings):
            seen.append(batch)
            mix.weights = {"a": int(len(seen) < 5), "b": int(len(seen) >= 5)}
        return seen

    alone = run()
    assert flat(batch["source"] for batch in alone) == ["a"] * 20 + ["b"] * 28
    assert list(alone[0]) == ["key", "data", "source"]
    assert run(num_workers=2) == alone


def test_a_mix_resumes_on_the_versions_that_its_sources_had(fs, numbered):
    paths = {"a": numbered(20), "b": numbered(6)}

    def loader():
        train = phdfs.Dataset(paths["a"]).split([3, 1])[0]
        return DataLoader(phdfs.Mix({"a": train, "b": phdfs.Dataset(paths["b"])}, samples=40), 4)

    batches = iter(first := loader())
    next(batches), next(batches)
    state, rest = first.state_dict(), list(batches)
    fs.pipe({f"{path}/new {n}": b"" for path in paths.values() for n in range(9)})
    (second := loader()).load_state_dict(state)
    assert list(second) == rest


def test_indexing_and_torchs_own_loader_give_the_first_epoch_of_seed_0(hundred):
    mix = phdfs.Mix({"a": phdfs.Dataset(hundred), "b": phdfs.Dataset(hundred)[:5]}, samples=30)
    ours = DataLoader(mix, 30, seed=0, collate_fn=list)
    assert flat(ours) == list(mix) == flat(torch.utils.data.DataLoader(mix, 7, collate_fn=list))
    mix.set_epoch(1)
    assert flat(ours) == list(pickle.loads(pickle.dumps(mix)))


def test_what_would_mix_wrongly_is_refused(hundred):
    a = Named(5)
    for weights in {"a": 1}, {"a": 1, "b": -1}, {"a": 0, "b": 0}, {"a": 1, "b": float("nan")}:
        with pytest.raises(ValueError, match="weight"):
            phdfs.Mix({"a": a, "b": a}, weights)
    with pytest.raises(ValueError, match="no samples"):
        phdfs.Mix({"a": a, "b": Named(0)}, {"a": 1, "b": 1})
    with pytest.raises(ValueError, match="their own 'key'"):
        phdfs.Mix({"a": phdfs.Dataset(hundred)}, label="key")
    mix = phdfs.Mix({"a": a})
    with pytest.raises(ValueError, match="inside another"):
        DataLoader(torch.utils.data.Subset(mix, [0]))
    with pytest.raises(ValueError, match="sampler"):
        DataLoader(mix, sampler=[0])
    with pytest.raises(ValueError, match="piles"):
        list(DataLoader(phdfs.Dataset(hundred), shuffle="piles", steps=3))


def test_steps_go_round_a_dataset_and_on_into_the_next_pass(hundred):
    loader = DataLoader(indexed(hundred), 30, steps=5)
    assert len(loader) == 5
    assert flat(listed(loader) + listed(loader)) == list(range(100)) * 3
    shuffled = flat(listed(DataLoader(indexed(hundred), 50, True, steps=4)))
    assert sorted(shuffled[:100]) == sorted(shuffled[100:]) == list(range(100))
    assert shuffled[:100] != shuffled[100:]


@pytest.mark.parametrize("kind", [list, numpy.array, torch.tensor])
def test_weights_balance_classes_over_ranks_and_resume(hundred, kind):
    def loader(rank=0, world=1, weights=kind([9.0] * 10 + [1.0] * 89 + [0.0])):  # noqa: B008
        options = dict(seed=3, rank=rank, world_size=world, weights=weights)
        return DataLoader(indexed(hundred), 10 // world, **options)

    whole = listed(loader())
    assert sum(index < 10 for index in flat(whole)) in (50, 51) and 99 not in flat(whole)
    batches = iter(first := loader())
    for _ in range(3):
        next(batches)
    ranks = [loader(rank, 2) for rank in range(2)]
    for one in ranks:
        one.load_state_dict(first.state_dict())
    rest = [sorted(a + b) for a, b in zip(*map(listed, ranks), strict=True)]
    assert rest == list(map(sorted, whole[3:]))
    with pytest.raises(ValueError, match="mid-epoch"):
        loader(weights=[1] * 100).load_state_dict(first.state_dict())


@pytest.mark.parametrize("weights", [[1] * 99, [0] * 100, [-1] * 100, [[1]] * 100])
def test_weights_that_do_not_fit_are_refused(hundred, weights):
    with pytest.raises(ValueError, match="invalid weight"):
        DataLoader(indexed(hundred), weights=weights)


@pytest.mark.parametrize("taken", [1, 2, 3])
def test_epochs_that_are_never_run_out_resume_from_each_step(taken):
    def run(loader, first_epoch, first_step):
        for epoch in range(first_epoch, 4):
            loader.set_epoch(epoch)
            left = taken - (first_step if epoch == first_epoch else 0)
            for batch in itertools.islice(loader, left):
                yield batch.tolist(), loader.state_dict()

    def new():
        return DataLoader(list(range(100)), 2, steps=3)

    batches, states = zip(*run(new(), 0, 0), strict=True)
    assert flat(batches) == list(range(8 * taken))
    for done, state in enumerate(states, 1):
        (resumed := new()).load_state_dict(state)
        assert tuple(batch for batch, _ in run(resumed, *divmod(done, taken))) == batches[done:]


def test_weights_cannot_change_while_it_is_unknown_what_looks_have_consumed():
    mix = phdfs.Mix({"a": Named(40), "b": Named(40)})
    loader = DataLoader(mix, 4, collate_fn=pairs)
    next(iter(loader)), next(iter(loader))
    next(batches := iter(loader))
    mix.weights = {"a": 0, "b": 1}
    for iterator in batches, iter(loader):
        with pytest.raises(RuntimeError, match="one iterator"):
            next(iterator)
    del batches, iterator
    loader.set_epoch(loader.epoch)
    assert {name for name, _ in next(iter(loader))} == {"b"}


def test_sources_with_other_items_are_named(hundred):
    plain = phdfs.Dataset(hundred)
    more = plain.with_table({"key": plain.keys[:2], "label": [1, 2]})
    with pytest.raises(ValueError, match=r"'plain' have .* 'more' have .*label"):
        DataLoader(phdfs.Mix({"plain": plain, "more": more}), 2)
