import http.client
import json
import os
import subprocess
import urllib.error
import urllib.request
import zlib
from base64 import b64encode
from urllib.parse import urlsplit

import pytest
from s3_support import MIB, client, gateway, keys, phdfs, read, refused, rows, signed


@pytest.fixture
def user(new_path, tmp_path):
    name = f"user-{new_path[1:]}"
    phdfs("admin", "user", "add", name, "--dir", tmp_path / "user")
    return name


def new_key(user):
    return rows("admin", "user", "key", user)[0]


def fetch(url, method="GET", data=None, headers=()):
    try:
        with urllib.request.urlopen(
            urllib.request.Request(url, data, dict(headers), method=method)
        ) as answer:
            return answer.status, answer.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def test_a_key_has_just_its_users_rights_and_quota(s3, url, bucket, user, cluster):
    key = new_key(user)
    own = client(url, key)
    s3.put_object(Bucket=bucket, Key="a", Body=b"private")
    # The gateway has the bytes at hand from here on.
    assert read(s3, bucket, "a") == b"private"
    own.create_bucket(Bucket=user)
    assert [one["Name"] for one in own.list_buckets()["Buckets"]] == [user]
    for call in [
        lambda: read(own, bucket, "a"),
        lambda: keys(own, bucket),
        lambda: own.copy_object(Bucket=user, Key="a", CopySource=f"{bucket}/a"),
        lambda: own.list_multipart_uploads(Bucket=bucket),
    ]:
        with refused("AccessDenied", f"may not read /{bucket}"):
            call()
    with refused("BucketAlreadyExists"):
        own.create_bucket(Bucket=bucket)
    phdfs("access", "allow", f"/{bucket}", user)
    assert read(own, bucket, "a") == b"private"
    for call in [own.put_object, own.delete_object, own.create_multipart_upload]:
        with refused("AccessDenied", "may not write"):
            call(Bucket=bucket, Key="a")
    phdfs("access", "disallow", f"/{bucket}", user)
    with refused("AccessDenied"):
        read(own, bucket, "a")
    phdfs("access", "quota", f"/{user}", "--bytes", 10)
    for size in [11, 2 * MIB]:
        with refused("QuotaExceeded"):
            own.put_object(Bucket=user, Key="a", Body=bytes(size))

    audit = (cluster / "namenode-1/data/audit.log").read_text()
    lines = [line for line in map(json.loads, audit.splitlines()) if key["access_key"] in str(line)]
    assert lines[0]["action"] == f"add the access key {key['access_key']} for {user}"
    assert (lines[1]["name"], lines[1]["access_key"]) == (user, key["access_key"])
    assert key["secret_key"] not in audit


def test_a_revoked_key_ends_at_once_and_a_user_who_is_added_again_has_none(url, user, tmp_path):
    first, second = new_key(user), new_key(user)
    for key in [first, second]:
        client(url, key).list_buckets()
    phdfs("admin", "user", "key", user, "--revoke", first["access_key"])
    [left] = rows("admin", "user", "key", user, "--list")
    assert left["access_key"] == second["access_key"] and "secret_key" not in left
    with refused("InvalidAccessKeyId"):
        client(url, first).list_buckets()
    client(url, second).list_buckets()
    phdfs("admin", "user", "revoke", user)
    phdfs("admin", "user", "add", user, "--dir", tmp_path / "again")
    with refused("InvalidAccessKeyId"):
        client(url, second).list_buckets()


def test_only_version_4_signatures_are_taken(s3, url, admin_key, bucket):
    assert fetch(f"{url}/{bucket}")[0] == 403
    with refused("SignatureDoesNotMatch", "the secret key is wrong"):
        keys(client(url, admin_key | {"secret_key": "wrong"}), bucket)
    with refused("InvalidAccessKeyId"):
        keys(client(url, admin_key | {"access_key": "unknown"}), bucket)
    old = client(url, admin_key, signature_version="s3")
    with refused("InvalidRequest", "AWS4-HMAC-SHA256"):
        keys(old, bucket)
    status, said = fetch(old.generate_presigned_url("get_object", {"Bucket": bucket, "Key": "a"}))
    assert status == 400 and b"s3v4" in said


def test_a_presigned_url_does_only_what_was_signed_and_no_log_has_it(admin_key, bucket, tmp_path):
    verbose = os.environ | {"PHDFS_LOG": "trace"}
    with (tmp_path / "log").open("w") as log, gateway(env=verbose, stderr=log) as running:
        s3 = client(running.url, admin_key, signature_version="s3v4")
        s3.put_object(Bucket=bucket, Key="secret", Body=b"private")

        def presign(operation, seconds=60):
            return s3.generate_presigned_url(operation, {"Bucket": bucket, "Key": "é +"}, seconds)

        put, get = presign("put_object"), presign("get_object")
        assert fetch(put, "PUT", b"data")[0] == 200
        assert fetch(put, "PUT", b"", {"x-amz-copy-source": f"{bucket}/secret"})[0] == 403
        assert fetch(get, "DELETE")[0] == 403
        assert fetch(get) == (200, b"data")
        assert [fetch(presign("get_object", life))[0] for life in [0, 604801]] == [403, 403]
    logged = (tmp_path / "log").read_text()
    assert logged and admin_key["secret_key"] not in logged and get[-64:] not in logged


def test_metadata_that_is_not_ascii_comes_back_as_it_was_sent(s3, bucket, url, admin_key):
    def add(request, **_):
        request.headers["x-amz-meta-name"] = "café"

    sender = client(url, admin_key)
    sender.meta.events.register("before-sign.s3.PutObject", add)
    sender.put_object(Bucket=bucket, Key="a")
    assert (
        s3.get_object(Bucket=bucket, Key="a")["Metadata"]["name"].encode("latin-1")
        == "café".encode()
    )


def test_a_request_is_never_taken_for_a_plainer_one(s3, url, admin_key, bucket):
    s3.put_object(Bucket=bucket, Key="a", Body=b"kept")

    def send(method, query="", headers=()):
        target = f"{url}/{bucket}/a{query}"
        body = b"lost" if method == "PUT" else None
        return fetch(target, method, body, signed(method, target, admin_key, dict(headers)))

    for method in ["PUT", "DELETE"]:
        for query in ["?uploads", "?partNumber=2", "?partnumber=2&uploadid=1", "?Tagging"]:
            assert send(method, query)[0] == 501
        assert (
            send(method, headers={"If-Unmodified-Since": "Mon, 01 Jan 2001 00:00:00 GMT"})[0] == 501
        )
    assert send("PUT", headers={"Content-Range": "bytes 0-3/9"})[0] == 501
    assert b"BadDigest" in send("PUT", "?x-amz-checksum-crc32=AAAAAA%3D%3D")[1]
    etag = s3.head_object(Bucket=bucket, Key="a")["ETag"]
    assert send("GET", headers={"Range": "bytes=2-", "If-Range": etag}) == (206, b"pt")
    assert send("GET", headers={"Range": "bytes=2-", "If-Range": '"0"'}) == (200, b"kept")


def chunked(data, checksum):
    trailer = b"x-amz-checksum-crc32:" + b64encode(checksum.to_bytes(4))
    return b"%x\r\n%s\r\n0\r\n%s\r\n\r\n" % (len(data), data, trailer)


@pytest.mark.parametrize("size", [100, 2 * MIB])
def test_a_streamed_body_must_be_whole_and_match_its_trailer(s3, url, admin_key, bucket, size):
    data, target = b"x" * size, f"{url}/{bucket}/a"

    def put(body, declared=size):
        headers = {"x-amz-trailer": "x-amz-checksum-crc32"}
        headers["x-amz-decoded-content-length"] = str(declared)
        headers = signed("PUT", target, admin_key, headers, "STREAMING-UNSIGNED-PAYLOAD-TRAILER")
        return fetch(target, "PUT", body, headers)

    sound = chunked(data, zlib.crc32(data))
    for (status, said), code in [
        (put(chunked(data, 1)), b"BadDigest"),
        (put(sound, size + 1), b"IncompleteBody"),
        (put(sound[: sound.rindex(b"0\r\n")]), b"IncompleteBody"),
        (
            fetch(target, "PUT", data, signed("PUT", target, admin_key, {}, "0" * 64)),
            b"SHA256Mismatch",
        ),
    ]:
        assert status == 400 and code in said
    assert keys(s3, bucket) == []
    assert put(sound)[0] == 200


def test_an_upload_that_breaks_off_leaves_the_old_object(s3, url, admin_key, bucket):
    s3.put_object(Bucket=bucket, Key="a", Body=b"old")
    for declared, sent in [(100, 99), (40 * MIB, 39 * MIB)]:
        headers = signed("PUT", f"{url}/{bucket}/a", admin_key, {"content-length": str(declared)})
        connection = http.client.HTTPConnection(urlsplit(url).netloc)
        connection.request("PUT", f"/{bucket}/a", bytes(sent), headers)
        connection.sock.shutdown(1)
        assert b"200 OK" not in connection.sock.recv(100)
        connection.close()
    assert read(s3, bucket, "a") == b"old"


def test_a_gateway_needs_an_admins_config_and_tls_beyond_loopback(user, tmp_path):
    for args, cause in [
        (["--s3-listen", "0.0.0.0:0"], "needs a TLS certificate"),
        (
            ["--s3-listen", "127.0.0.1:0", "--config", tmp_path / "user/client.toml"],
            "admin's config",
        ),
    ]:
        done = subprocess.run(
            ["phdfs", "gateway", *args], capture_output=True, text=True, timeout=30
        )
        assert done.returncode == 1 and cause in done.stderr
