"""The slowest rank's time in a step over a perfect split's, on log-normal sizes."""

import json

import numpy

from phdfs.torch import DataLoader

SAMPLES, RANKS, BATCH_SIZE = 128_000, 8, 16
UNEQUAL = [1, 1, 1, 1, 1.5, 1.5, 2, 2]


def imbalance(sizes: numpy.ndarray, balance: str | None, speeds: list[float]) -> float:
    options = {"balance": balance, "sizes": sizes} if balance else {}
    if balance == "nearest":
        options["speeds"] = speeds
    loaders = [
        DataLoader(range(SAMPLES), BATCH_SIZE, True, rank=rank, world_size=RANKS, **options)
        for rank in range(RANKS)
    ]
    # By rank, step and place in the batch.
    taken = numpy.array([list(loader.sampler) for loader in loaders]).reshape(RANKS, -1, BATCH_SIZE)
    if len(numpy.unique(taken)) != SAMPLES:
        raise RuntimeError("samples were lost")
    loads = sizes[taken].sum(2)
    slowest = (loads / numpy.array(speeds)[:, None]).max(0)
    return float((slowest / (loads.sum(0) / sum(speeds))).mean())


if __name__ == "__main__":
    sizes = numpy.random.default_rng(0).lognormal(sigma=1, size=SAMPLES)
    alike = [1.0] * RANKS
    cases = [
        (None, alike),
        ("regroup", alike),
        ("nearest", alike),
        (None, UNEQUAL),
        ("nearest", UNEQUAL),
    ]
    for balance, speeds in cases:
        found = round(imbalance(sizes, balance, speeds), 4)
        print(json.dumps(dict(balance=balance, speeds=speeds, slowest_over_mean=found)))
