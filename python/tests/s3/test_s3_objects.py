import base64
import hashlib
import os
import random
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from botocore.exceptions import ClientError
from s3_support import MIB, client, keys, phdfs, read, refused, rows, used_bytes

SIZES = [0, 10, MIB + 1, 9 * MIB]


def encoded(digest):
    return base64.b64encode(digest).decode()


@pytest.mark.parametrize("size", SIZES)
def test_an_object_keeps_its_bytes_etag_and_headers_across_gateways(s3, other, bucket, size):
    data = random.Random(size).randbytes(size)
    headers = {"ContentType": "image/png", "ContentEncoding": "gzip", "Metadata": {"label": "cat"}}
    for writer, reader, key in [(s3, other, "plain"), (other, s3, "with/trailer")]:
        etag = writer.put_object(Bucket=bucket, Key=key, Body=data, **headers)["ETag"]
        assert etag == f'"{hashlib.md5(data).hexdigest()}"'
        found = reader.head_object(Bucket=bucket, Key=key, ChecksumMode="ENABLED")
        assert {name: found[name] for name in headers} == headers
        assert (found["ETag"], found["ContentLength"]) == (etag, size)
        assert found["ChecksumCRC32"] == encoded(zlib.crc32(data).to_bytes(4))
        assert read(reader, bucket, key) == phdfs("cat", f"/{bucket}/{key}") == data


def test_ranges_and_conditions_of_reads(s3, bucket):
    data = random.Random(1).randbytes(9 * MIB)
    etag = s3.put_object(Bucket=bucket, Key="a", Body=data)["ETag"]
    for asked, part in [("3-5", data[3:6]), ("-7", data[-7:]), ("4194300-", data[4194300:])]:
        assert read(s3, bucket, "a", Range=f"bytes={asked}") == part
    with refused("InvalidRange"):
        read(s3, bucket, "a", Range=f"bytes={len(data)}-")
    modified = s3.head_object(Bucket=bucket, Key="a", IfMatch=f'"0", {etag}')["LastModified"]
    for code, condition in [
        ("304", {"IfNoneMatch": etag}),
        ("304", {"IfModifiedSince": modified}),
        ("PreconditionFailed", {"IfMatch": '"0"'}),
        ("PreconditionFailed", {"IfUnmodifiedSince": "2001-01-01"}),
    ]:
        with refused(code):
            read(s3, bucket, "a", **condition)
    with refused("NoSuchKey"):
        read(s3, bucket, "a/")
    with refused("NoSuchBucket"):
        read(s3, "absent", "a")


@pytest.mark.parametrize("size", [10, 2 * MIB])
def test_of_many_conditional_writers_exactly_one_wins(s3, other, bucket, size):
    def wins(turn, **condition):
        try:
            # Some send the same bytes as others, which must not count as a success.
            body = bytes([turn % 3]) * size + str(condition).encode()
            [s3, other][turn % 2].put_object(Bucket=bucket, Key="lock", Body=body, **condition)
        except ClientError as error:
            assert error.response["Error"]["Code"] == "PreconditionFailed"
            return False
        return True

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(lambda turn: wins(turn, IfNoneMatch="*"), range(8))) == 1
        etag = s3.head_object(Bucket=bucket, Key="lock")["ETag"]
        assert sum(pool.map(lambda turn: wins(turn, IfMatch=etag), range(8))) == 1
    with refused("NoSuchKey"):
        s3.put_object(Bucket=bucket, Key="absent/key", IfMatch=etag)
    assert keys(s3, bucket) == ["lock"]


@pytest.mark.parametrize("size", [10, 2 * MIB])
def test_a_wrong_checksum_leaves_the_old_object(s3, url, admin_key, bucket, size):
    s3.put_object(Bucket=bucket, Key="a", Body=b"old")
    once = client(url, admin_key, retries={"max_attempts": 0})
    lengths = {"CRC32": 4, "CRC32C": 4, "CRC64NVME": 8, "SHA1": 20, "SHA256": 32}
    declared = {f"Checksum{name}": encoded(bytes(length)) for name, length in lengths.items()}
    for name, value in (declared | {"ContentMD5": encoded(bytes(16))}).items():
        with refused("BadDigest"):
            once.put_object(Bucket=bucket, Key="a", Body=b"1" * size, **{name: value})
    assert read(s3, bucket, "a") == b"old"


def test_a_key_that_cannot_be_a_path_is_refused_and_stored_nowhere(s3, bucket):
    for key in ["file", "dir/file"]:
        s3.put_object(Bucket=bucket, Key=key, Body=b"kept")
    for body in [b"", bytes(2 * MIB)]:
        for key in ["dir//file", "/file", "./file", "dir/../file", "x" * 256, "a\0b", "dir//"]:
            with refused("InvalidArgument", "cannot be a path"):
                s3.put_object(Bucket=bucket, Key=key, Body=body)
            with refused("NoSuchKey"):
                read(s3, bucket, key)
            s3.delete_object(Bucket=bucket, Key=key)
        for key in ["dir", "file/below", "file/far/below"]:
            with refused("InvalidArgument", "cannot be stored beside"):
                s3.put_object(Bucket=bucket, Key=key, Body=body)
    with refused("InvalidArgument", "must be empty"):
        s3.put_object(Bucket=bucket, Key="marker/", Body=b"lost")
    s3.delete_objects(Bucket=bucket, Delete={"Objects": [{"Key": "dir"}, {"Key": "file/"}]})
    assert keys(s3, bucket) == ["dir/file", "file"]


def test_what_is_not_offered_is_never_a_success(s3, bucket):
    s3.put_object(Bucket=bucket, Key="a", Body=b"kept")
    for options in [
        {"ACL": "public-read"},
        {"Tagging": "a=b"},
        {"ServerSideEncryption": "AES256"},
        {"StorageClass": "GLACIER"},
        {"ObjectLockLegalHoldStatus": "ON"},
        {"WriteOffsetBytes": 4},
    ]:
        with refused("NotImplemented"):
            s3.put_object(Bucket=bucket, Key="a", Body=b"lost", **options)
    for call in [
        lambda: s3.put_object_tagging(Bucket=bucket, Key="a", Tagging={"TagSet": []}),
        lambda: s3.delete_object_tagging(Bucket=bucket, Key="a"),
        lambda: s3.delete_object(Bucket=bucket, Key="a", VersionId="1"),
        lambda: s3.delete_object(Bucket=bucket, Key="a", IfMatch='"0"'),
        lambda: s3.rename_object(Bucket=bucket, Key="a", RenameSource="b"),
        lambda: s3.delete_bucket_metadata_configuration(Bucket=bucket),
    ]:
        with refused("NotImplemented"):
            call()
    assert read(s3, bucket, "a") == b"kept"


def test_files_stored_another_way_are_objects_and_snapshots_are_buckets(s3, fs, store):
    bucket = store({"a/b": b"first"})[1:]
    etag = s3.head_object(Bucket=bucket, Key="a/b")["ETag"]
    assert etag.endswith('-1"'), "it must not pass for an MD5"
    phdfs("snapshot", "create", f"/{bucket}", "v1")
    fs.pipe(f"/{bucket}/a/b", b"other")
    assert read(s3, bucket, "a/b") == b"other"
    assert s3.list_objects(Bucket=bucket)["Contents"][0]["ETag"] != etag
    snapshot = f"{bucket}--at--v1"
    assert read(s3, snapshot, "a/b", IfMatch=etag) == b"first"
    for call in [s3.put_object, s3.delete_object, s3.create_multipart_upload]:
        with refused("AccessDenied", "is a snapshot"):
            call(Bucket=snapshot, Key="a/b")
    s3.copy_object(Bucket=bucket, Key="a/b", CopySource=f"{snapshot}/a/b")
    assert phdfs("cat", f"/{bucket}/a/b") == b"first"


def test_a_copy_keeps_or_replaces_metadata_and_within_a_bucket_takes_no_space(s3, bucket):
    etag = s3.put_object(Bucket=bucket, Key="a b+", Body=bytes(MIB), Metadata={"n": "1"})["ETag"]
    source, far = {"Bucket": bucket, "Key": "a b+"}, f"{bucket}-far"
    s3.create_bucket(Bucket=far)
    for to, key, options, expected in [
        (bucket, "near", {}, "1"),
        (far, "far", {}, "1"),
        (bucket, "a b+", {"MetadataDirective": "REPLACE", "Metadata": {"n": "2"}}, "2"),
    ]:
        s3.copy_object(Bucket=to, Key=key, CopySource=source, CopySourceIfMatch=etag, **options)
        found = s3.get_object(Bucket=to, Key=key, IfMatch=etag)
        assert (found["Body"].read(), found["Metadata"]) == (bytes(MIB), {"n": expected})
    assert used_bytes(bucket) == MIB
    with refused("PreconditionFailed"):
        s3.copy_object(Bucket=bucket, Key="near", CopySource=source, IfNoneMatch="*")


def test_small_puts_share_piles_and_keep_their_metadata_when_they_move(url, admin_key, bucket):
    s3 = client(url, admin_key, max_pool_connections=32)

    def put(number):
        options = {"Body": bytes([number]), "Metadata": {"n": str(number)}}
        return s3.put_object(Bucket=bucket, Key=f"d/{number:03}", **options)["ETag"]

    with ThreadPoolExecutor(32) as pool:
        etags = list(pool.map(put, range(200)))
    assert rows("dataset", "info", f"/{bucket}")[0]["piles"] < 150
    phdfs("repile", f"/{bucket}")
    phdfs("cp", "-r", f"/{bucket}", f"/{bucket}-copy")
    for name in [bucket, f"{bucket}-copy"]:
        assert [one["ETag"] for one in s3.list_objects(Bucket=name)["Contents"]] == etags
        assert s3.head_object(Bucket=name, Key="d/007")["Metadata"] == {"n": "7"}


def test_native_commands_restore_metadata_and_leave_markers(s3, bucket, tmp_path):
    s3.put_object(Bucket=bucket, Key="d/")
    for label in ["cat", "dog"]:
        s3.put_object(Bucket=bucket, Key="d/a", Body=b"same", Metadata={"label": label})
    latest, before, *_ = rows("log", f"/{bucket}")
    assert latest["summary"] == f"S3 put /{bucket}/d/a"
    phdfs("restore", f"/{bucket}", "--version", before["version"])
    phdfs("get", f"/{bucket}", tmp_path / "got")
    phdfs("sync", tmp_path / "got", f"/{bucket}")
    phdfs("put", tmp_path / "got", f"/{bucket}")
    assert s3.head_object(Bucket=bucket, Key="d/a")["Metadata"] == {"label": "cat"}
    assert keys(s3, bucket) == ["d/", "d/a"]

    (tmp_path / "got/d/a").write_bytes(b"from an old file")
    os.utime(tmp_path / "got/d/a", (0, 0))
    phdfs("sync", tmp_path / "got", f"/{bucket}")
    assert read(s3, bucket, "d/a", IfModifiedSince="2001-01-01") == b"from an old file"


def test_buckets_are_datasets_and_a_delete_can_be_undone(s3, bucket):
    assert bucket in [one["Name"] for one in s3.list_buckets()["Buckets"]]
    assert s3.get_bucket_location(Bucket=bucket)["LocationConstraint"] is None
    s3.put_object(Bucket=bucket, Key="a/b", Body=b"1", ContentType="text/x")
    with refused("BucketNotEmpty"):
        s3.delete_bucket(Bucket=bucket)
    s3.delete_object(Bucket=bucket, Key="a/b")
    phdfs("undelete", f"/{bucket}/a")
    assert s3.head_object(Bucket=bucket, Key="a/b")["ContentType"] == "text/x"
    s3.delete_object(Bucket=bucket, Key="a/b")
    s3.delete_bucket(Bucket=bucket)
    for call in [s3.put_object, s3.delete_object, s3.create_multipart_upload]:
        with refused("NoSuchBucket"):
            call(Bucket=bucket, Key="a")
    with refused("InvalidBucketName"):
        s3.create_bucket(Bucket="Not_S3")
