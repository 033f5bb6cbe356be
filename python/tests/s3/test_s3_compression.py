"""The gateway writes to a compressing dataset, and reads the original from it."""

import hashlib
import random

from s3_support import MIB, phdfs, read, rows, upload_parts, used_bytes

TEXT = "".join(f"line {n}\n" for n in range(1_100_000)).encode()


def test_objects_parts_and_copies_are_compressed(s3, bucket, tmp_path, cluster):
    (tmp_path / "src").mkdir()
    phdfs("put", "--compress", tmp_path / "src", f"/{bucket}")
    parts = [TEXT[: 5 * MIB + 3], random.Random(1).randbytes(5 * MIB), TEXT[:70_000]]
    objects = {"small": TEXT[:5000], "large": TEXT}
    for key, body in objects.items():
        etag = s3.put_object(Bucket=bucket, Key=key, Body=body)["ETag"]
        assert etag == f'"{hashlib.md5(body).hexdigest()}"'
    s3.complete_multipart_upload(**upload_parts(s3, bucket, "joined", parts)[1])
    objects["joined"] = b"".join(parts)
    assert all(row["stored_size"] < row["size"] * 0.7 for row in rows("du", f"/{bucket}"))
    assert used_bytes(bucket) < 9 * MIB

    phdfs("block", "extract", cluster, tmp_path / "out", "--dataset", f"/{bucket}")
    assert {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()} == objects
    for key, body in objects.items():
        s3.copy_object(Bucket=bucket, Key="copy", CopySource=f"{bucket}/{key}")
        assert read(s3, bucket, key) == read(s3, bucket, "copy") == body
        assert s3.head_object(Bucket=bucket, Key=key)["ContentLength"] == len(body)
        for start, end in [(10, 4000), (len(body) // 3, len(body) - 2)]:
            assert read(s3, bucket, key, Range=f"bytes={start}-{end}") == body[start : end + 1]
    assert read(s3, bucket, "joined", PartNumber=3) == parts[2]
