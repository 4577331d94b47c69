#!/usr/bin/env python3
"""Writes more snapshots: the pools of snapshot.py under other policies."""

import argparse
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import snapshot
from snapshot import Ad

Rewrite = Callable[[random.Random, Ad], Ad]
MIRRORED = {">=": "<=", "<=": ">=", ">": "<", "==": "==", "!=": "!=", "=?=": "=?="}
COMPARISON = re.compile(r"""([\w.]+) (>=|<=|>|==|!=|=\?=) ("[^"]*"|[\w.]+)""")


def mirror_comparisons(text: object) -> str:
    return COMPARISON.sub(lambda match: f"{match[3]} {MIRRORED[match[2]]} {match[1]}", str(text))


def rewrite_reworded_slot(_: random.Random, slot: Ad) -> Ad:
    """The same policy as in `campus`, and so the same plan."""
    return slot | {
        "Start": f"ifThenElse(TARGET.JobUniverse == 7, false, {mirror_comparisons(slot['Start'])})",
        "MemoryFits": "memory > 0 && MEMORY >= requestmemory",
        "DiskFits": "isUndefined(RequestDisk) ? true : (0 < Disk && Disk >= RequestDisk)",
        "WithinResourceLimits": "0 < cpus && Cpus >= RequestCpus && MemoryFits && MY.DiskFits"
        " && (GPUs >= RequestGPUs || undefined =?= RequestGPUs)",
    }


def rewrite_reworded_job(_: random.Random, job: Ad) -> Ad:
    arch, system, disk, memory, *rest = mirror_comparisons(job["Requirements"]).split(" && ")
    return job | {
        "Platform": f"{arch} && {system}".replace("TARGET.", "").replace("OpSys", "OPSYS"),
        "Requirements": " && ".join([
            "Platform", f"(TARGET.HasBigScratch =?= true || {disk})",
            f"ifThenElse(TARGET.Elastic =?= true, TARGET.Memory * 2 >= RequestMemory, {memory})", *rest,
        ]),
    }  # fmt: skip


def rewrite_desktop_slot(rng: random.Random, slot: Ad) -> Ad:
    """Desktops that accept jobs when the keyboard is idle, or outside working hours."""
    return slot | {
        "KeyboardIdle": rng.randrange(20_000), "CondorLoadAvg": "0.0", "ClockMin": 400 + rng.randrange(60), "ClockDay": 3,
        "Quiet": "LoadAvg - CondorLoadAvg <= 0.9 && KeyboardIdle > 15 * 60",
        "OutOfHours": "ClockMin < 7 * 60 || ClockMin >= 19 * 60 || ClockDay == 0 || ClockDay == 6",
        "Start": f'({slot["Start"]}) && (Quiet || OutOfHours || TARGET.Owner == "user{rng.randrange(100)}")'
        " && (TARGET.ImageSize ?: 0) <= Memory * 1024",
    }  # fmt: skip


def rewrite_desktop_job(rng: random.Random, job: Ad) -> Ad:
    rank = rng.choice([job["Rank"], "KeyboardIdle", "Memory >= 4096 ? KFlops / 1000.0 : 0"])
    return job | {"ImageSize": rng.randrange(3_000_000), "Rank": rank}


def rewrite_cluster_slot(rng: random.Random, slot: Ad) -> Ad:
    """A cluster with owners' groups, banned users, retirement times and GPUs that have properties."""
    host = int(re.findall(r"\d+", str(slot["Machine"]))[0])
    gpu = {f"GPU_{host}": f"[ Capability = {slot.get('GPUs_Capability')}; GlobalMemoryMb = {rng.choice([16, 40, 80])}000 ]"}
    return slot | (gpu if slot["GPUs"] else {}) | {
        "AvailableGPUs": f"{{ GPU_{host} }}" if slot["GPUs"] else "{}",
        "BannedUsers": snapshot.quote(f"user{host % 50},guest"), "OwnerGroups": f'"{snapshot.DEPARTMENTS[host % 6]}, cs"',
        "NodeIsHealthy": str(host % 40 > 0).lower(), "MaxWallTime": "72 * 3600", "RetireTime": 4 * 10**9 + host,
        "Start": "NodeIsHealthy =?= true && !stringListMember(TARGET.Owner, BannedUsers)"
        " && (TARGET.MaxRuntime ?: 3600) <= MaxWallTime && time() + (TARGET.MaxRuntime ?: 86400) < RetireTime"
        " && (MY.GPUs == 0 || (TARGET.RequestGPUs ?: 0) > 0)",
        "Rank": '10 * stringListMember(TARGET.Department ?: "none", OwnerGroups) + (TARGET.RequestGPUs ?: 0)',
    }  # fmt: skip


def rewrite_cluster_job(rng: random.Random, job: Ad) -> Ad:
    gpus = " && countMatches(MY.RequireGPUs, TARGET.AvailableGPUs) >= RequestGPUs" if "RequestGPUs" in job else ""
    # A rank that differs with every autocluster and slot, so that no order of the slots can be shared.
    rank = "RequestDisk - TARGET.Disk" if "pow(" in str(job["Rank"]) else job["Rank"]
    return job | {
        "Rank": rank, "RequestMemory": f"ifThenElse(MemoryUsage isnt undefined, MemoryUsage * 3 / 2, {job['RequestMemory']})",
        "DiskUsage": job["RequestDisk"], "RequestDisk": "DiskUsage", "MaxRuntime": f"{rng.randrange(1, 80)} * 3600",
        "RequireGPUs": f"GlobalMemoryMb >= {rng.choice([10, 30, 60])}000", "Requirements": f"{job['Requirements']}{gpus}",
    }  # fmt: skip


def build_hash_expression(slot_scope: str, job_scope: str, modulus: int) -> str:
    """Returns an expression that combines a unique number of the slot with a unique number of the cluster."""
    return f"({slot_scope}.Pepper * {job_scope}.Salt % {modulus})"


def rewrite_tangled_slot(rng: random.Random, slot: Ad) -> Ad:
    """No clause and no rank reads one side only, compares with a constant, or is shared."""
    fits = [f"{name} - TARGET.Request{name} + {build_hash_expression('MY', 'TARGET', 1)} >= 0" for name in ("Cpus", "Memory", "Disk")]
    return slot | {
        "Pepper": rng.randrange(10**9), "Start": f"{build_hash_expression('MY', 'TARGET', 7)} != 3", "Rank": build_hash_expression("MY", "TARGET", 3),
        "WithinResourceLimits": " && ".join(fits),
    }  # fmt: skip


def rewrite_tangled_job(rng: random.Random, job: Ad) -> Ad:
    requirements = f"{build_hash_expression('TARGET', 'MY', 11)} != 5 && {build_hash_expression('TARGET', 'MY', 13)} != 2"
    return job | {"Salt": rng.randrange(10**9), "Requirements": requirements, "Rank": build_hash_expression("TARGET", "MY", 1009)}


def rewrite_owner_list_slot(_: random.Random, slot: Ad) -> Ad:
    """Each machine ranks its own list of owners first."""
    owners = random.Random(str(slot["Machine"])).sample(range(100), 3)
    return slot | {"Rank": " || ".join(f'TARGET.Owner == "user{owner}"' for owner in owners)}


def rewrite_pilot_slot(rng: random.Random, slot: Ad) -> Ad:
    """Pilots with a long START: lifetime, sites, projects, operating systems and container support."""
    machine = random.Random(str(slot["Machine"]))
    clauses = [
        "time() + (TARGET.MaxWallTimeMins ?: 1440) * 60 < GLIDEIN_ToDie",
        "IsValidated =?= true && (IsBlackHole =!= true)",
        "isUndefined(TARGET.UNDESIRED_Sites) || !stringListIMember(GLIDEIN_Site, TARGET.UNDESIRED_Sites)",
        'isUndefined(TARGET.REQUIRED_OS) || TARGET.REQUIRED_OS == "any" || HasSingularity || TARGET.REQUIRED_OS == GLIDEIN_OS',
        'GLIDEIN_Projects == "any" || stringListMember(TARGET.Department, GLIDEIN_Projects)',
        "!regexp(BannedOwners, TARGET.Owner)",
        "TARGET.RequestMemory <= GLIDEIN_MaxMemMBs",
    ]
    return slot | {
        "GLIDEIN_ToDie": 4 * 10**9 + rng.randrange(10**5), "GLIDEIN_OS": snapshot.quote(f"rhel{slot['OpSysMajorVer']}"),
        "GLIDEIN_Projects": snapshot.quote(machine.choice(["any", "any", "physics,cs", "biology,math,chemistry"])),
        "IsValidated": str(machine.random() < 0.97).lower(), "BannedOwners": snapshot.quote(f"^user{machine.randrange(20)}$"),
        "GLIDEIN_MaxMemMBs": slot["Memory"], "Start": " && ".join(f"({clause})" for clause in [slot["Start"], *clauses]),
    } | ({} if "GLIDEIN_Site" in slot else {"GLIDEIN_Site": snapshot.quote(machine.choice(snapshot.SITES))})  # fmt: skip


def rewrite_pilot_job(rng: random.Random, job: Ad) -> Ad:
    undesired_sites = snapshot.quote(",".join(rng.sample(snapshot.SITES, 2)))
    return job | {"REQUIRED_OS": snapshot.quote(rng.choice(["any", "rhel8", "rhel9"])), "UNDESIRED_Sites": undesired_sites}


@dataclass
class Variant:
    """A kind of snapshot.py, with rewritten ads and additional configuration."""

    base_kind: str
    rewrite_slot: Rewrite = lambda _, slot: slot
    rewrite_job: Rewrite = lambda _, job: job
    config: str = ""


BEST_FIT = """NEGOTIATOR_PRE_JOB_RANK = MY.Rank
NEGOTIATOR_POST_JOB_RANK = -pow(real(MY.Memory) / MY.Cpus - real(TARGET.RequestMemory) / TARGET.RequestCpus, 2)
"""
TANGLED_RANK = f"NEGOTIATOR_POST_JOB_RANK = {build_hash_expression('MY', 'TARGET', 1_000_003)}\n"
KINDS = {
    "reworded": Variant("campus", rewrite_reworded_slot, rewrite_reworded_job),
    "desktop": Variant("campus", rewrite_desktop_slot, rewrite_desktop_job),
    "cluster": Variant("campus", rewrite_cluster_slot, rewrite_cluster_job),
    "pilots": Variant("grid", rewrite_pilot_slot, rewrite_pilot_job),
    "best_fit": Variant("pslots", config=BEST_FIT),
    "owner_lists": Variant("full_rank", rewrite_owner_list_slot),
    "static_owner_lists": Variant("busy", rewrite_owner_list_slot, config="PREEMPTION_REQUIREMENTS = false\n"),
    "tangled": Variant("campus", rewrite_tangled_slot, rewrite_tangled_job, TANGLED_RANK),
}


def write_snapshot(variant: Variant, directory: Path, size: int, seed: int) -> None:
    kind = variant.base_kind
    rng = random.Random(f"{kind} {seed}")
    user_count = max(5, size // 100)
    directory.mkdir(parents=True, exist_ok=True)
    slots = snapshot.generate_slots(rng, kind, snapshot.count_slots(kind, size), user_count)
    slots = (variant.rewrite_slot(random.Random(f"{seed} {ad['Name']}"), ad) for ad in slots)
    snapshot.write_ads(directory / "slots.ads", slots)
    jobs = snapshot.generate_jobs(rng, kind, 5 * size, user_count, max(10, size // 5))
    jobs = (variant.rewrite_job(random.Random(f"{seed} {ad['ClusterId']}"), ad) for ad in jobs)
    snapshot.write_ads(directory / "jobs.ads", jobs)
    snapshot.write_ads(directory / "users.ads", snapshot.generate_user_records(rng, kind, user_count))
    (directory / "pool.conf").write_text(snapshot.build_config(kind) + variant.config)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--size", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    write_snapshot(KINDS[args.kind], args.directory, args.size, args.seed)
