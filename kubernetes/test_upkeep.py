"""What an admin does to a running cluster, by the manual's commands."""

import socket
import ssl
import time

from conftest import DATANODES, NAMENODES, commands
from control_plane import Refusal
from kubelet import PODS


def test_a_drain_may_take_one_node_of_each_kind_at_a_time(cluster):
    def evict(name):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        try:
            cluster.api.call("POST", f"{PODS}/{name}/eviction", eviction)
        except Refusal as error:
            assert error.status == 429
            return False
        return True

    first = cluster.addresses([NAMENODES[0], DATANODES[0]])
    cluster.kubelet.held = set(first)
    try:
        for nodes in [NAMENODES, DATANODES]:
            cluster.wait_for(lambda nodes=nodes: evict(nodes[0]), "an eviction")
            assert not evict(nodes[1])
    finally:
        cluster.kubelet.held = set()
    cluster.await_return(first)


def test_new_settings_replace_every_node_under_running_epochs(cluster):
    old = cluster.addresses()
    cluster.sh(f"""
        until [ -e upgraded ]; do inside epoch /manual; sleep 0.3; done &
        {commands("Upgrade")[0]}
        touch upgraded
        wait $!
    """)
    cluster.await_return(old)
    cluster.read_epoch()


def test_renewed_certificates_are_served_with_no_restart(cluster):
    old, tls = cluster.addresses(), cluster.folder / "prod/tls"
    cluster.follow("Renew certificates")
    context = ssl.create_default_context(cafile=tls / "ca.pem")
    context.load_cert_chain(tls / "certificate.pem", tls / "key.pem")
    context.check_hostname = False
    context.verify_flags = ssl.VERIFY_DEFAULT

    def is_renewed():
        plain = socket.create_connection((old[DATANODES[0]], 7701), timeout=10)
        with context.wrap_socket(plain) as secured:
            expiry = ssl.cert_time_to_seconds(secured.getpeercert()["notAfter"])
        return expiry < time.time() + 366 * 86400

    cluster.wait_for(is_renewed, "the new certificate")
    cluster.read_epoch()
    assert cluster.addresses() == old


def test_a_datanode_is_added_while_the_others_run(cluster):
    old = cluster.addresses()
    cluster.follow("Add a datanode")
    live = [node["name"] for node in cluster.admin("status")["datanodes"] if node["live"]]
    assert sorted(live) == [f"datanode-{number}" for number in (1, 2, 3, 4)]
    assert cluster.addresses() == old


def test_a_namenode_gets_a_new_volume_and_id(cluster):
    old = cluster.addresses([NAMENODES[1]])
    cluster.follow("Replace a namenode's volume")
    cluster.await_return(old)
    members = cluster.admin("status")["namenodes"]
    assert sorted(node["id"] for node in members if node["voter"]) == [1, 3, 4]


def test_the_data_outlasts_an_uninstall(cluster):
    old = cluster.addresses()
    cluster.follow("Stop all nodes")
    cluster.await_return(old)
    cluster.read_epoch()


def test_a_backup_is_restored(cluster):
    back_up, restore = commands("Back up and restore")
    cluster.sh(f"{back_up}tar -c -C deploy/ alerts.yml | inside import - /later\n{restore}")
    assert "/later" not in cluster.sh("inside ls -C /").split()
    assert "alerts.yml" in cluster.sh("inside find /lost+found")
    cluster.read_epoch()
