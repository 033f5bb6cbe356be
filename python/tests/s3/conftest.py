import os
import subprocess

import pytest
from s3_support import client, gateway, rows


@pytest.fixture(scope="session", autouse=True)
def no_other_settings():
    """Keeps clients from this machine's own keys, proxies and metadata service."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("AWS_") or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        yield


@pytest.fixture(scope="session")
def admin_key(cluster):
    return rows("admin", "user", "key", "admin")[0]


@pytest.fixture(scope="session")
def url(cluster):
    with gateway() as running:
        yield running.url


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=gateway -keyout key.pem"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", "certificate.pem"]
    subprocess.run([*command.split(), *names], cwd=folder, check=True, capture_output=True)
    return folder / "certificate.pem"


@pytest.fixture(scope="session")
def other(cluster, certificate, admin_key):
    """A client of a second gateway. That has TLS, over which boto3 sends checksums as trailers."""
    tls = ["--tls-certificate", certificate, "--tls-key", certificate.with_name("key.pem")]
    with gateway(*tls) as running:
        yield client(running.url, admin_key, verify=str(certificate))


@pytest.fixture(scope="session")
def s3(url, admin_key):
    return client(url, admin_key)


@pytest.fixture
def bucket(s3, new_path):
    s3.create_bucket(Bucket=new_path[1:])
    return new_path[1:]
