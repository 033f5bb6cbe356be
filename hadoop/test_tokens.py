import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import hdfs
import pytest
import requests


def phdfs(*arguments):
    return subprocess.check_output(["phdfs", *arguments], text=True)


@pytest.fixture
def add_user(cluster, tmp_path):
    def add_user(name):
        phdfs("admin", "user", "add", name, "--dir", tmp_path / name)
        return (tmp_path / name / "token").read_text().strip()

    return add_user


def test_a_token_gives_its_users_rights_and_a_name_gives_none(
    secure_gateway, certificate, add_user, monkeypatch
):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    url = secure_gateway.replace("swebhdfs", "https")
    tokens = [add_user("alice"), add_user("bob")]
    alice, bob = (hdfs.TokenClient(url, token) for token in tokens)
    alice.write("/private/file", b"secret")
    assert alice.status("/private/file")["owner"] == "alice"

    def refusal(query, method="GET", **options):
        response = requests.request(method, f"{url}/webhdfs/v1/private/file?{query}", **options)
        return response.status_code, response.json()["RemoteException"]["exception"]

    denied = (403, "AccessControlException")
    as_bob = {"Authorization": f"Bearer {tokens[1]}"}
    assert refusal("op=OPEN&user.name=alice") == (401, "SecurityException")
    assert refusal(f"op=OPEN&delegation={tokens[0][:-1]}") == denied
    assert refusal("op=OPEN&data=true&user.name=alice&doas=alice", headers=as_bob) == denied
    assert "private" not in bob.list("/")

    phdfs("access", "allow", "/private", "bob")
    with bob.read("/private/file") as reader:
        assert reader.read() == b"secret"
    assert refusal("op=CREATE&overwrite=true&data=true", "PUT", headers=as_bob) == denied
    assert refusal("op=DELETE", "DELETE", headers=as_bob) == denied
    phdfs("admin", "user", "revoke", "bob")
    assert refusal("op=OPEN&data=true", headers=as_bob) == denied

    def create(number):
        try:
            alice.write(f"/private/{number}", b"x")
        except hdfs.HdfsError as error:
            return error.exception

    phdfs("access", "quota", "/private", "--files", "4")
    with ThreadPoolExecutor(8) as pool:
        outcomes = sorted(pool.map(create, range(8)), key=str)
    assert outcomes == [None] * 3 + ["QuotaExceededException"] * 5


def test_hadoop_fs_carries_a_token_from_a_token_file(
    secure_gateway, certificate, add_user, java, tmp_path
):
    address, tokens, trust = secure_gateway.split("/")[2], tmp_path / "tokens", tmp_path / "trust"
    url = f"https://{address}/webhdfs/v1/?op=GETDELEGATIONTOKEN&service={address}"
    bearer = f"Authorization: Bearer {add_user('carol')}"
    answer = subprocess.check_output(["curl", "-sS", "--cacert", certificate, "-H", bearer, url])
    wrapped = json.loads(answer)["Token"]["urlString"]
    dtutil = "org.apache.hadoop.security.token.DtUtilShell"
    assert java(dtutil, "import", wrapped, tokens).returncode == 0
    keytool = ["keytool", "-importcert", "-noprompt", "-storepass", "public"]
    subprocess.run([*keytool, "-file", certificate, "-keystore", trust], check=True)

    (tmp_path / "note").write_text("from Hadoop")
    put = [
        f"-Djavax.net.ssl.trustStore={trust}",
        "-Djavax.net.ssl.trustStorePassword=public",
        *["org.apache.hadoop.fs.FsShell", "-put", tmp_path / "note", f"{secure_gateway}/carols/"],
    ]
    phdfs("mkdir", "/carols")
    phdfs("access", "owner", "/carols", "carol")
    assert "Unauthorized" in java(*put).stderr
    said = java(*put, HADOOP_TOKEN_FILE_LOCATION=str(tokens))
    assert said.returncode == 0, said.stderr
    assert phdfs("cat", "/carols/note") == "from Hadoop"


def test_curl_follows_the_redirect_with_a_large_file(
    secure_gateway, certificate, add_user, tmp_path
):
    (tmp_path / "large").write_text("x" * 3_000_000)
    url = secure_gateway.replace("swebhdfs", "https") + "/webhdfs/v1/daves/large?op=CREATE"
    bearer = f"Authorization: Bearer {add_user('dave')}"
    curl = ["curl", "-fsSL", "--cacert", certificate, "-H", bearer, "-T", tmp_path / "large", url]
    subprocess.run(curl, check=True)
    assert phdfs("cat", "/daves/large") == "x" * 3_000_000


def test_hadoop_fs_carries_a_token_to_a_gateway_without_tls(gateway, add_user, java, tmp_path):
    address, tokens = gateway.split("/")[2], tmp_path / "tokens"
    url = f"http://{address}/webhdfs/v1/?op=GETDELEGATIONTOKEN&service={address}"
    answer = requests.get(url, headers={"Authorization": f"Bearer {add_user('erin')}"})
    dtutil = "org.apache.hadoop.security.token.DtUtilShell"
    assert java(dtutil, "import", answer.json()["Token"]["urlString"], tokens).returncode == 0

    mkdir = ["org.apache.hadoop.fs.FsShell", "-mkdir", f"{gateway}/erins"]
    said = java(*mkdir, HADOOP_TOKEN_FILE_LOCATION=str(tokens))
    assert said.returncode == 0, said.stderr
    assert hdfs.InsecureClient(f"http://{address}").status("/erins")["owner"] == "erin"
