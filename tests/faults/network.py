"""Hosts in separate network namespaces on one bridge, with partitions and packet loss."""

import os
import subprocess


def run_command(*command: str, stdin: str = "") -> str:
    return subprocess.run(command, input=stdin, stdout=subprocess.PIPE, text=True, check=True).stdout


class Network:
    """No interface is in the machine's own namespace, so no packet can leave the test network."""

    def __init__(self, hosts: list[str]) -> None:
        self.addresses = {host: f"10.77.0.{index}" for index, host in enumerate(hosts, 1)}
        self.created_hosts: list[str] = []

    def get_namespace(self, host: str) -> str:
        return f"kuntur-{os.getpid()}-{host}"

    def get_command_prefix(self, host: str) -> list[str]:
        """Returns the prefix that runs a command in the namespace of `host`."""
        return ["nsenter", f"--net=/run/netns/{self.get_namespace(host)}"]

    def build(self) -> None:
        for host in ["switch", *self.addresses]:
            run_command("ip", "netns", "add", self.get_namespace(host))
            self.created_hosts.append(host)
        self.run_ip("switch", "link add bridge type bridge", "link set bridge up")
        for host, address in self.addresses.items():
            add_link = f"link add to-{host} type veth peer name eth0 netns {self.get_namespace(host)}"
            self.run_ip("switch", add_link, f"link set to-{host} master bridge up")
            self.run_ip(host, "link set lo up", f"address add {address}/24 dev eth0", "link set eth0 up")

    def run_ip(self, host: str, *commands: str) -> None:
        run_command("ip", "-n", self.get_namespace(host), "-batch", "-", stdin="\n".join(commands))

    def drop_packets(self, host: str, peers: list[str], percent: int) -> None:
        """Drops `percent` of the packets between `host` and `peers`, until `heal` is called."""
        addresses = ", ".join(self.addresses[peer] for peer in peers)
        random_match = f"numgen random mod 100 < {percent}" if percent < 100 else ""
        # Packets are dropped at the receiver, so that the sender's kernel gets no error.
        self.add_drop_rule(host, host, f"ip saddr {{ {addresses} }} {random_match}")
        for peer in peers:
            self.add_drop_rule(peer, host, f"ip saddr {self.addresses[host]} {random_match}")

    def add_drop_rule(self, host: str, table: str, condition: str) -> None:
        rules = f"table ip {table} {{ chain input {{ type filter hook input priority 0; {condition} drop; }}; }}"
        run_command(*self.get_command_prefix(host), "nft", "-f", "-", stdin=rules)

    def heal(self, host: str) -> None:
        for other in self.addresses:
            run_command(*self.get_command_prefix(other), "nft", "-f", "-", stdin=f"add table ip {host}\ndelete table ip {host}")

    def list_processes(self) -> list[int]:
        return [int(pid) for host in self.created_hosts for pid in run_command("ip", "netns", "pids", self.get_namespace(host)).split()]

    def remove(self) -> None:
        for host in self.created_hosts:
            run_command("ip", "netns", "delete", self.get_namespace(host))
