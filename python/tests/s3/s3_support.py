"""Gateways, and clients that can reach nothing else."""

import contextlib
import json
import subprocess

import boto3
import botocore.config
import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.exceptions import ClientError

MIB = 1 << 20


def phdfs(*args):
    done = subprocess.run(["phdfs", *map(str, args)], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def rows(*args):
    return [json.loads(line) for line in phdfs(*args, "--json").splitlines()]


def used_bytes(bucket):
    return rows("access", "show", f"/{bucket}")[0]["used_bytes"]


@contextlib.contextmanager
def gateway(*args, **options):
    """A running gateway, whose `url` is set."""
    command = ["phdfs", "gateway", "--s3-listen", "127.0.0.1:0", "--json", *args]
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as process:
        try:
            process.url = json.loads(process.stdout.readline())["s3_url"]
            yield process
        finally:
            process.kill()


def client(url, key, verify=None, **config):
    return boto3.client(
        "s3",
        endpoint_url=url,
        aws_access_key_id=key["access_key"],
        aws_secret_access_key=key["secret_key"],
        verify=verify,
        config=botocore.config.Config(**config) if config else None,
    )


def signed(method, url, key, headers, payload_hash="UNSIGNED-PAYLOAD"):
    """The headers of a request that no SDK would send."""
    request = AWSRequest(method, url, headers=headers)
    signer = S3SigV4Auth(Credentials(key["access_key"], key["secret_key"]), "s3", "us-east-1")
    signer.payload = lambda _: payload_hash
    signer.add_auth(request)
    return dict(request.headers)


@contextlib.contextmanager
def refused(code, message=""):
    with pytest.raises(ClientError) as caught:
        yield
    assert caught.value.response["Error"]["Code"] == code
    assert message in caught.value.response["Error"].get("Message", "")


def read(s3, bucket, key, **options):
    return s3.get_object(Bucket=bucket, Key=key, **options)["Body"].read()


def keys(s3, bucket, **options):
    """The keys and common prefixes of all pages."""
    found = []
    for page in s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, **options):
        names = [one["Key"] for one in page.get("Contents", [])]
        found += sorted(names + [one["Prefix"] for one in page.get("CommonPrefixes", [])])
    return found


def upload_parts(s3, bucket, key, parts, **options):
    """Gives the arguments that name the upload, and those that complete it."""
    upload = {"Bucket": bucket, "Key": key}
    upload["UploadId"] = s3.create_multipart_upload(**upload, **options)["UploadId"]
    algorithm = {name: options[name] for name in options.keys() & {"ChecksumAlgorithm"}}
    listed = []
    for number, part in enumerate(parts, 1):
        etag = s3.upload_part(**upload, PartNumber=number, Body=part, **algorithm)["ETag"]
        listed.append({"PartNumber": number, "ETag": etag})
    return upload, upload | {"MultipartUpload": {"Parts": listed}}
