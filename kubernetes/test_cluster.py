"""Using a cluster, before and after its nodes move."""

import base64
import json
import re

import pytest
from conftest import DATANODES, LOGS, MANUAL, NAMENODES
from control_plane import run
from network import DOMAIN

S3_URL = re.search(r"the endpoint `(.*?)`", MANUAL)[1]


@pytest.fixture(scope="module")
def alice(started_cluster):
    started_cluster.follow("Add a user")


@pytest.fixture(scope="module")
def s3(started_cluster, alice):
    """Asks a gateway, as Alice."""
    printed = started_cluster.follow("Serve S3")
    key = ":".join(re.search(r"KEY_ID=(\S+) AWS_SECRET_ACCESS_KEY=(\S+)", printed).groups())

    def ask(path, *options):
        address = started_cluster.kubelet.network.names[f"phdfs-gateway.{DOMAIN}"]
        return run(
            *("curl", "-sS", "--fail-with-body", "--cacert", started_cluster.folder / "s3.pem"),
            *("--connect-to", f"::{address}:", "--aws-sigv4", "aws:amz:any:s3", "--user", key),
            *("-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", *options, S3_URL + path),
        )

    yield ask
    started_cluster.sh("change --set gateway.enabled=false")


def test_six_nodes_run_unprivileged_from_the_image_and_serve_an_epoch(cluster, image):
    assert len(set(cluster.addresses().values())) == 6
    assert image.config["User"] == "10001:10001"
    assert (image.root / "etc/ssl/certs/ca-certificates.crt").read_text().count("BEGIN") > 100
    assert f"$IMAGE:{image.tag}" in MANUAL
    for pod in cluster.kubelet.pods().values():
        assert pod.container["image"] == f"example.test/phdfs:{image.tag}"
        assert pod.passes("livenessProbe")
        process = pod.exec("cat", "/proc/1/status", "/proc/1/mounts")
        for line in [r"Uid:\t10001", r"CapBnd:\t0+$", r"NoNewPrivs:\t1", r"\S+ / \S+ ro,"]:
            assert re.search(f"^{line}", process, re.MULTILINE), process
    assert [node["live"] for node in cluster.admin("status")["datanodes"]] == [True] * 3
    cluster.read_epoch()


def test_each_key_is_only_where_it_is_needed(cluster, s3):
    keys = {
        str(path.relative_to(cluster.folder / "prod")): path.read_bytes()
        for path in cluster.folder.glob("prod/**/*key.pem")
    }

    def among(contents):
        return {name for name, key in keys.items() if any(key in data for data in contents)}

    secrets = cluster.api.all("secrets").values()
    stored = among([base64.b64decode(text) for one in secrets for text in one["data"].values()])
    assert keys.keys() - stored == {"authority/ca-key.pem", "tls/key.pem"}
    for pod in cluster.kubelet.pods().values():
        mounted = among([data for files in pod.files.values() for data in files.contents.values()])
        kind = pod.container["name"]
        assert mounted and all(re.match(f"(clients/)?{kind}", name) for name in mounted)


def test_the_image_reads_from_s3_over_tls(cluster, s3):
    cluster.sh(f"""
        eval "$(inside admin user key alice)"
        kubectl exec -i deploy/phdfs-admin -- sh -c 'cat > s3.pem' < s3.pem
        kubectl exec deploy/phdfs-admin -- env SSL_CERT_FILE=s3.pem AWS_ENDPOINT_URL={S3_URL} \\
          AWS_ACCESS_KEY_ID=$AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY=$AWS_SECRET_ACCESS_KEY \\
          AWS_REGION=any phdfs put s3://manual /copy
    """)
    assert cluster.admin("du -s /copy")["files"] == cluster.read_epoch()


def test_the_example_job_shares_an_epoch_between_its_pods(cluster, alice):
    cluster.follow("Train")
    shares = [json.loads(log.read_text().splitlines()[-1]) for log in LOGS.glob("phdfs-trial-*")]
    assert len(shares) == 2
    assert sum(share["files"] for share in shares) == cluster.read_epoch()


def test_a_datanode_and_the_leader_crash_and_serve_from_new_addresses(cluster, s3):
    page = (cluster.folder / "docs/recipes/kubernetes.md").read_text()
    assert s3("/manual/recipes/kubernetes.md") == page
    leader = cluster.admin("status")["leader"].partition(".")[0]
    crashed = cluster.addresses([leader, DATANODES[0]])
    for name in crashed:
        cluster.kubelet.crash(name)
    cluster.await_return(crashed)

    # With these down, nothing can be read without both of those that came back.
    follower = next(name for name in NAMENODES if name != leader)
    others = cluster.addresses([follower, *DATANODES[1:]])
    cluster.kubelet.held = set(others)
    try:
        # kubectl's own wait can take a pod's successor for the pod, and then never ends.
        cluster.sh(f"kubectl delete --wait=false pod {' '.join(others)}")
        cluster.wait_for(lambda: not others.keys() & cluster.kubelet.pods(), "the others to stop")
        cluster.read_epoch()
        # The gateways have run throughout, and knew the old addresses.
        assert s3("/manual/recipes/s3.md").startswith("# ")
    finally:
        cluster.kubelet.held = set()
    cluster.await_return(others)
    s3("/written", "-X", "PUT")
    s3("/written/note", "-X", "PUT", "--data-binary", "at new addresses")
    assert cluster.sh("inside cat /written/note") == "at new addresses"
