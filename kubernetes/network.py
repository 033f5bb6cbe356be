"""Stands in for a network plugin, CoreDNS and kube-proxy, from the real Services' endpoints."""

import itertools
import select
import socket
import struct
import threading

from control_plane import HOST, NAMESPACE, run

DOMAIN = f"{NAMESPACE}.svc.cluster.local"
RESOLV_CONF = (
    f"nameserver {HOST}\nsearch {DOMAIN} svc.cluster.local cluster.local\noptions ndots:5\n"
)


def udp_socket(port=0):
    bound = socket.socket(type=socket.SOCK_DGRAM)
    bound.bind((HOST, port))
    return bound


class Network:
    def __init__(self):
        run("ip", "link", "set", "lo", "up")
        # Otherwise a bridge takes its address from its ports, which come and go.
        run("ip", "link", "add", "pods", "address", "02:00:00:00:00:01", "up", "type", "bridge")
        run("ip", "address", "add", f"{HOST}/24", "dev", "pods")
        self.numbers = itertools.count(2)
        self.names, self.node_ports = {}, {}
        threading.Thread(target=self._serve_names, daemon=True).start()

    def attach(self, name):
        """Makes a network namespace, and gives its address, which no other has had."""
        number = next(self.numbers)
        address, link = f"10.244.0.{number}", f"pod{number}"
        outside = (
            f"netns add {name}\nlink add {link} master pods up type veth peer eth0 netns {name}\n"
        )
        inside = f"link set lo up\nlink set eth0 up\naddress add {address}/24 dev eth0\n"
        run("ip", "-batch", "-", stdin=outside)
        run("nsenter", f"--net=/run/netns/{name}", "ip", "-batch", "-", stdin=inside)
        return address

    def unplug(self, address):
        run("ip", "link", "set", f"pod{address.rpartition('.')[2]}", "down")

    def detach(self, name):
        run("ip", "netns", "delete", name)

    def publish(self, services, slices):
        names = {}
        for endpoints in slices.values():
            service = endpoints["metadata"]["labels"]["kubernetes.io/service-name"]
            for endpoint in endpoints.get("endpoints") or []:
                if endpoint["conditions"]["ready"]:
                    names[f"{service}.{DOMAIN}"] = endpoint["addresses"][0]
                    if "hostname" in endpoint:
                        host = f"{endpoint['hostname']}.{service}.{DOMAIN}"
                        names[host] = endpoint["addresses"][0]
        self.names = names
        for name, service in services.items():
            for port in service["spec"].get("ports", []):
                if (number := port.get("nodePort")) and port["protocol"] == "UDP":
                    is_new = number not in self.node_ports
                    self.node_ports[number] = (f"{name}.{DOMAIN}", port["targetPort"])
                    if is_new:
                        threading.Thread(target=self._relay, args=[number], daemon=True).start()

    def _serve_names(self):
        server = udp_socket(53)
        while True:
            query, caller = server.recvfrom(512)
            labels, at = [], 12
            while length := query[at]:
                labels.append(query[at + 1 : at + 1 + length].decode())
                at += 1 + length
            address = self.names.get(".".join(labels))
            answer = b""
            if address and query[at + 1 : at + 3] == b"\0\1":  # It asks for IPv4.
                answer = struct.pack("!HHHIH", 0xC00C, 1, 1, 5, 4) + socket.inet_aton(address)
            flags = 0x8580 if address else 0x8583  # An answer, or "no such name".
            header = query[:2] + struct.pack("!5H", flags, 1, bool(answer), 0, 0)
            server.sendto(header + query[12 : at + 5] + answer, caller)

    def _relay(self, node_port):
        outer, inner, callers = udp_socket(node_port), {}, {}
        while True:
            for readable in select.select([outer, *callers], [], [])[0]:
                packet, sender = readable.recvfrom(65536)
                if readable is not outer:
                    outer.sendto(packet, callers[readable])
                    continue
                if sender not in inner:
                    inner[sender] = udp_socket()
                    callers[inner[sender]] = sender
                service, port = self.node_ports[node_port]
                if address := self.names.get(service):
                    inner[sender].sendto(packet, (address, port))
