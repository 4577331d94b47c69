"""Pools of 15,000 machines with gangs or affinities, each beside the same work without them."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import snapshot
from snapshot import Ad, quote

MACHINE_COUNT = 15_000
GANG_SIZE = 16


@dataclass
class Workload:
    """`clusters` clusters of `jobs` jobs each. In `attributes`, CLUSTER is replaced by the cluster id."""

    users: int
    clusters: int
    jobs: int
    attributes: Ad


def build_affinity_workload(users: int, clusters: int, label: str, rule: str, topology_key: str) -> Workload:
    return Workload(users, clusters, 10_000 // clusters, {"JobLabels": quote(label), rule: quote(f"{label}:{topology_key}")})


def build_gang_workload(rule: str) -> Workload:
    return Workload(50, 500, 1, {"JobUniverse": 11, "MinHosts": GANG_SIZE, "MaxHosts": GANG_SIZE, "AllocationRule": quote(rule)})


WORKLOADS = {
    "10,000 identical jobs, one to a host": build_affinity_workload(1, 1, "web", "AntiAffinity", "Machine"),
    "10,000 jobs of 500 shapes, one to a host": build_affinity_workload(1, 500, "web", "AntiAffinity", "Machine"),
    "1,000 sets of 10, one to a rack": build_affinity_workload(100, 1000, "setCLUSTER", "AntiAffinity", "Rack"),
    "100 sets of 100, spread over zones": build_affinity_workload(10, 100, "setCLUSTER", "Spread", "Zone"),
    "500 gangs of 16, `fill_up`": build_gang_workload("fill_up"),
    "500 gangs of 16, `round_robin`": build_gang_workload("round_robin"),
    "500 gangs of 16, 4 to a host": build_gang_workload("4"),
}


def generate_slots(rng: random.Random, is_partitionable: bool) -> Iterator[Ad]:
    for machine_index in range(MACHINE_COUNT):
        cpus = rng.choice([16, 32, 64]) if is_partitionable else rng.choice([1, 4, 8])
        host = snapshot.generate_machine(rng, "campus", machine_index) | {
            "Rack": machine_index // 40, "Zone": quote(f"zone{machine_index // 3000}"), "State": '"Unclaimed"', "Cpus": cpus,
            "Memory": cpus * rng.choice([2048, 4096, 8192]), "Disk": cpus * 10**8, "PartitionableSlot": is_partitionable,
        }
        for slot in range(1, 2 if is_partitionable else 5):
            yield host | {"Name": quote(f"slot{slot}@node{machine_index}.pool"), "SlotID": slot}


def generate_jobs(rng: random.Random, workload: Workload, is_baseline: bool) -> Iterator[Ad]:
    for cluster in range(1, workload.clusters + 1):
        shape = snapshot.generate_job_shape(rng, "campus", cluster % workload.users)
        attributes = {name: str(value).replace("CLUSTER", str(cluster)) for name, value in workload.attributes.items()}
        for proc in range(workload.jobs * (GANG_SIZE if is_baseline and "MinHosts" in attributes else 1)):
            yield shape | ({} if is_baseline else attributes) | {"ClusterId": cluster, "ProcId": proc, "QDate": cluster}


def write_slots(directory: Path, is_partitionable: bool) -> None:
    snapshot.write_ads(directory / "slots.ads", generate_slots(random.Random(1), is_partitionable))
    (directory / "pool.conf").write_text("UID_DOMAIN = pool\n")


def write_jobs(directory: Path, workload: Workload, is_baseline: bool) -> None:
    snapshot.write_ads(directory / "jobs.ads", generate_jobs(random.Random(4), workload, is_baseline))
