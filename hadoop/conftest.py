import contextlib
import json
import os
import signal
import subprocess

import pytest


@contextlib.contextmanager
def running(*arguments):
    """Runs phdfs in the background, and gives the first line that it prints."""
    with subprocess.Popen(["phdfs", *arguments], stdout=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline()
            assert line, f"phdfs {arguments[0]} did not start"
            yield line
        finally:
            process.send_signal(signal.SIGINT)


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster") / "dev"
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    with running("dev", "--dir", folder, "--datanodes", "2"):
        os.environ["PHDFS_CONFIG"] = str(folder / "client.toml")
        yield folder


@pytest.fixture(scope="session")
def gateway(cluster):
    """The URL of a gateway, as in `webhdfs://127.0.0.1:9870`."""
    with running("gateway", "--listen", "127.0.0.1:0", "--json") as line:
        yield json.loads(line)["url"]


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """A self-signed certificate for 127.0.0.1, with `key.pem` beside it."""
    folder = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out certificate.pem"
        " -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1,DNS:localhost"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "certificate.pem"


@pytest.fixture(scope="session")
def secure_gateway(cluster, certificate):
    tls = ["--tls-certificate", certificate, "--tls-key", certificate.with_name("key.pem")]
    with running("gateway", "--listen", "127.0.0.1:0", "--json", *tls) as line:
        yield json.loads(line)["url"]


@pytest.fixture(scope="session")
def java():
    """Runs a Java class, and gives how it ended."""

    def java(*arguments, **environment):
        quick = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
        environment = os.environ | {"LC_ALL": "C.UTF-8"} | environment
        command = ["java", *quick, *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return java
