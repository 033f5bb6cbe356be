from concurrent.futures import ThreadPoolExecutor

import pytest
from support import flat

import phdfs
from phdfs.torch import DataLoader


@pytest.fixture(scope="module")
def sources(store):
    images = store({f"{n:02}.jpg": b"image%02d" % n for n in range(41)})
    texts = store(
        {
            f"{n:02}.{kind}": b"%s%02d" % (kind.encode(), n)
            for n in range(40)
            for kind in ("en", "fr")
        }
    )
    return {
        "image": phdfs.Dataset(images, fields="jpg={}.jpg"),
        "text": phdfs.Dataset(texts, fields=["en={}.en", "fr={}.fr"]),
    }


@pytest.fixture
def pairs(sources):
    return phdfs.Join(sources, drop_incomplete=True)


def test_sources_are_joined_by_key_and_a_missing_one_is_named_or_counted(sources, pairs):
    assert (len(pairs), pairs.dropped_samples, pairs.sizes[0]) == (40, 1, 15)
    assert pairs[7] == {"key": "07", "image": b"image07", "text.en": b"en07", "text.fr": b"fr07"}
    with pytest.raises(ValueError, match=r'text \(/ds\d+\) has no sample "40"'):
        phdfs.Join(sources)
    with pytest.raises(ValueError, match="would bypass the `transform`"):
        phdfs.Join({"image": phdfs.Dataset(sources["image"].path, transform=len)})


def test_a_join_works_under_the_loader(pairs):
    samples = flat(DataLoader(pairs, 6, True, num_workers=2, collate_fn=list))
    assert sorted(samples, key=lambda sample: sample["key"]) == list(pairs)


def test_consumers_take_their_fields_in_one_order_from_one_fetch(pairs, fetched):
    consumers = pairs.consumers("image", ["image", "text.en"], batch_size=3, depth=2, shuffle=True)
    with ThreadPoolExecutor() as threads:
        images, both = threads.map(flat, consumers)
    assert fetched() == 40 * (7 + 4)
    keys = flat(batch["key"] for batch in DataLoader(pairs, 3, True, seed=0))
    assert images == [{"key": key, "image": b"image" + key.encode()} for key in keys]
    assert both == [sample | {"text.en": b"en" + sample["key"].encode()} for sample in images]


def test_a_slow_consumer_holds_back_the_rest_and_a_dropped_one_nobody(pairs, fetched):
    fast, slow, closed = pairs.consumers("text", "text", "text", batch_size=2, depth=3, timeout=1)
    closed.close()
    head = [next(fast) for _ in range(3)]
    with pytest.raises(TimeoutError, match="another consumer"):
        next(fast)
    assert fetched() == 3 * 2 * 8
    del slow
    assert [sample["key"] for sample in flat([*head, *fast])] == list(pairs.keys)
    with pytest.raises(ValueError, match='invalid field "sound"'):
        pairs.consumers("sound")
