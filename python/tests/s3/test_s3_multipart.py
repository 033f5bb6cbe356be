import base64
import hashlib
import random
import zlib

import numpy
import pytest
from s3_support import MIB, keys, phdfs, read, refused, upload_parts, used_bytes
from support import wait_until

import phdfs as library

PARTS = [random.Random(size).randbytes(size) for size in [5 * MIB + 1, 5 * MIB + 6, 1001]]
WHOLE = b"".join(PARTS)


def test_completing_copies_nothing_and_every_reader_gets_the_whole(s3, other, bucket, tmp_path):
    s3.put_object(Bucket=bucket, Key="z", Body=bytes(8))
    upload, completion = upload_parts(s3, bucket, "d/big", PARTS, Metadata={"n": "1"})
    assert keys(s3, bucket) == ["z"]
    pages = other.get_paginator("list_parts").paginate(**upload, MaxParts=2)
    assert [part["Size"] for page in pages for part in page["Parts"]] == list(map(len, PARTS))
    digests = b"".join(hashlib.md5(part).digest() for part in PARTS)
    etag = f'"{hashlib.md5(digests).hexdigest()}-3"'
    # The second is a retry.
    for gateway in [other, s3]:
        assert gateway.complete_multipart_upload(**completion)["ETag"] == etag
    assert used_bytes(bucket) == len(WHOLE) + 8
    assert "Uploads" not in s3.list_multipart_uploads(Bucket=bucket)

    for step in range(2):
        assert read(s3, bucket, "d/big", IfMatch=etag) == WHOLE
        assert read(s3, bucket, "d/big", PartNumber=2) == PARTS[1]
        assert s3.head_object(Bucket=bucket, Key="d/big")["Metadata"] == {"n": "1"}
        phdfs("get", f"/{bucket}", tmp_path / f"got{step}")
        assert (tmp_path / f"got{step}/d/big").read_bytes() == WHOLE
        phdfs("stage", f"/{bucket}", tmp_path / f"staged{step}")
        for path in [f"/{bucket}", f"file://{tmp_path}/staged{step}"]:
            assert [sample["data"] for sample in library.Dataset(path)] == [WHOLE, bytes(8)]
        windows = library.Windows(f"/{bucket}/d", 4096, numpy.uint8)
        assert windows[1280]["data"].tobytes() == WHOLE[5 * MIB :][:4096]
        phdfs("repile", f"/{bucket}")


@pytest.mark.parametrize("parts", [[b""], [b"small"], [PARTS[0], b""]])
def test_a_last_part_may_be_small_or_empty(s3, bucket, parts):
    s3.complete_multipart_upload(**upload_parts(s3, bucket, "a", parts)[1])
    assert read(s3, bucket, "a") == library.Dataset(f"/{bucket}")[0]["data"] == b"".join(parts)


def test_a_completion_that_is_refused_leaves_the_old_object_and_the_upload(s3, bucket):
    s3.put_object(Bucket=bucket, Key="a", Body=b"old")
    upload, completion = upload_parts(s3, bucket, "a", [b"1", b"2"])
    first, second = completion["MultipartUpload"]["Parts"]
    for code, parts, options in [
        ("EntityTooSmall", [first, second], {}),
        ("InvalidPartOrder", [second, first], {}),
        ("InvalidPart", [first | {"ETag": second["ETag"]}], {}),
        ("InvalidPart", [first | {"PartNumber": 3}], {}),
        ("PreconditionFailed", [second], {"IfNoneMatch": "*"}),
    ]:
        with refused(code):
            s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts}, **options)
        assert read(s3, bucket, "a") == b"old"
    s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": [second]})
    assert read(s3, bucket, "a") == b"2"


def test_uploads_are_listed_and_aborting_frees_their_parts(s3, bucket):
    uploads = [upload_parts(s3, bucket, key, [b"part"])[0] for key in ["a/1", "a/2", "b", "b"]]
    pages = s3.get_paginator("list_multipart_uploads").paginate(Bucket=bucket, MaxUploads=1)
    listed = [(one["Key"], one["UploadId"]) for page in pages for one in page["Uploads"]]
    assert listed == sorted((one["Key"], one["UploadId"]) for one in uploads)
    folders = s3.list_multipart_uploads(Bucket=bucket, Delimiter="/")
    assert (folders["CommonPrefixes"], len(folders["Uploads"])) == ([{"Prefix": "a/"}], 2)
    assert used_bytes(bucket) == 16
    for upload in uploads:
        s3.abort_multipart_upload(**upload)
        with refused("NoSuchUpload"):
            s3.upload_part(**upload, PartNumber=1, Body=b"late")
    wait_until("the parts are freed", lambda: used_bytes(bucket) == 0)


def test_parts_are_copied_and_checksums_joined(s3, bucket):
    s3.put_object(Bucket=bucket, Key="source", Body=WHOLE)
    crcs = b"".join(zlib.crc32(part).to_bytes(4) for part in [WHOLE[: 6 * MIB], WHOLE[6 * MIB :]])
    for kind, crc, suffix in [
        ("FULL_OBJECT", zlib.crc32(WHOLE), ""),
        ("COMPOSITE", zlib.crc32(crcs), "-2"),
    ]:
        upload, _ = upload_parts(s3, bucket, kind, [], ChecksumAlgorithm="CRC32", ChecksumType=kind)
        parts = []
        for number, span in enumerate([f"0-{6 * MIB - 1}", f"{6 * MIB}-{len(WHOLE) - 1}"], 1):
            source = {"CopySource": f"{bucket}/source", "CopySourceRange": f"bytes={span}"}
            copied = s3.upload_part_copy(**upload, PartNumber=number, **source)["CopyPartResult"]
            parts.append({"PartNumber": number, "ETag": copied["ETag"]})
        upload["MultipartUpload"] = {"Parts": parts}
        with refused("BadDigest"):
            s3.complete_multipart_upload(**upload, ChecksumCRC32="AAAAAA==")
        joined = s3.complete_multipart_upload(**upload)["ChecksumCRC32"]
        assert joined == base64.b64encode(crc.to_bytes(4)).decode() + suffix
        assert read(s3, bucket, kind) == WHOLE


def test_parts_count_towards_a_quota_but_not_beside_their_own_object(s3, bucket):
    phdfs("access", "quota", f"/{bucket}", "--files", 1, "--bytes", len(WHOLE))
    s3.complete_multipart_upload(**upload_parts(s3, bucket, "a", PARTS)[1])
    with refused("QuotaExceeded"):
        upload_parts(s3, bucket, "b", [b"more"])
