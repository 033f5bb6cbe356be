"""Listings against a model: a sorted set of keys."""

import random

import pytest
from s3_support import keys, phdfs

NAMES = ["a", "a-", "a0", "b b", "b+%41", "é", "\U0010ffff", "\x01&<"]


def expected(stored, prefix, delimiter, after):
    def listed_as(key):
        start, found, _ = key[len(prefix) :].partition(delimiter or "\0")
        return prefix + start + found

    return sorted(
        name
        for name in {listed_as(key) for key in stored if key.startswith(prefix)}
        if name > after
    )


def version_1(s3, bucket, prefix, delimiter, after, size):
    found, asked = [], {"Bucket": bucket, "Prefix": prefix, "Delimiter": delimiter, "MaxKeys": size}
    while True:
        page = s3.list_objects(**asked, Marker=after)
        names = [one["Key"] for one in page.get("Contents", [])]
        found += sorted(names + [one["Prefix"] for one in page.get("CommonPrefixes", [])])
        if not page["IsTruncated"]:
            return found
        after = page["NextMarker"]


def clashes(key, stored):
    return any(
        f"{one}/" == two[: len(one) + 1] for old in stored for one, two in [(key, old), (old, key)]
    )


@pytest.mark.parametrize("seed", range(3))
def test_listings_agree_with_the_model_as_objects_and_markers_come_and_go(s3, bucket, seed):
    draw, stored = random.Random(seed), set()

    def any_key():
        return "/".join(draw.choices(NAMES, k=draw.randint(1, 4))) + draw.choice(["", "", "", "/"])

    for _ in range(4):
        for key in [any_key() for _ in range(25)]:
            if not clashes(key, stored):
                s3.put_object(Bucket=bucket, Key=key)
                stored.add(key)
        gone = draw.sample(sorted(stored), len(stored) // 3)
        # XML cannot carry a control character.
        many = [{"Key": key} for key in gone[3:] if "\x01" not in key]
        s3.delete_objects(Bucket=bucket, Delete={"Objects": [*many, {"Key": "absent"}]})
        for key in gone:
            if {"Key": key} not in many:
                s3.delete_object(Bucket=bucket, Key=key)
        stored -= set(gone)
        assert keys(s3, bucket) == sorted(stored)
        for _ in range(25):
            prefix = draw.choice(sorted(stored))[: draw.choice([0, 0, 1, 2, 3, 5, 99])]
            after = draw.choice(["", "", any_key()[: draw.randint(1, 6)], prefix])
            delimiter, size = (
                draw.choice(["", "/", "/", "a", "-/", "b b"]),
                draw.choice([2, 5, 999]),
            )
            asked = {"Prefix": prefix, "Delimiter": delimiter, "StartAfter": after, "MaxKeys": size}
            wanted = expected(stored, prefix, delimiter, after)
            assert keys(s3, bucket, **asked) == wanted, asked
            assert version_1(s3, bucket, prefix, delimiter, after, size) == wanted, asked
    for key in draw.sample(sorted(stored), len(stored)):
        s3.delete_object(Bucket=bucket, Key=key)
    assert phdfs("ls", f"/{bucket}") == b""


def test_an_empty_directory_is_a_folder_marker(s3, store):
    bucket = store({"full/file": b""})[1:]
    phdfs("mkdir", f"/{bucket}/empty")
    assert keys(s3, bucket) == ["empty/", "full/file"]
    assert s3.head_object(Bucket=bucket, Key="empty/")["ContentLength"] == 0
    for key in keys(s3, bucket):
        s3.delete_object(Bucket=bucket, Key=key)
    s3.delete_bucket(Bucket=bucket)
