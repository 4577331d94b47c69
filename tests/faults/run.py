#!/usr/bin/env python3
"""Runs jobs through a shared pool while its daemons are killed or frozen, its disks fill and its network fails.

It then checks the invariants. It needs root, iproute2 and nftables, and creates three Unix users named kuntur-test-*. The
seed fixes the jobs and the order of the faults, but not their timing.
"""

import argparse
import itertools
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from network import Network
from pool import (
    CEILING,
    HOSTS,
    LEASE_SECONDS,
    LICENCES,
    MANAGER,
    QUOTA,
    SCHEDDS,
    USERS,
    WORKERS,
    Pool,
    wait_until,
)

# A round waits until no more than this many rounds' jobs are left, so that the faults last as long as the work.
BACKLOG_ROUNDS = 3
UNAVAILABLE_PATTERN = "did not respond|disk is (nearly )?full"
WORKFLOW_NODES = ["first", "left", "right", "last"]
WORKFLOW_EDGES = "PARENT first CHILD left right\nPARENT left right CHILD last\nSCRIPT POST left /bin/test $RETURN = 0\n"


class FaultTest:
    def __init__(self, pool: Pool, seed: int) -> None:
        self.pool = pool
        self.random = random.Random(seed)
        self.audit_directory = pool.directory / "audit"
        self.acknowledged: set[tuple[str, str]] = set()
        self.workflows: list[tuple[str, str]] = []
        self.recoveries: list[tuple[float, Callable[[], None]]] = []
        self.partitioned_hosts: set[str] = set()
        self.counts: Counter[str] = Counter()
        self.timers: list[threading.Timer] = []
        # Round-robin, so that a short run has each type of fault. Every second round has none.
        host_faults = [self.freeze_worker, self.fill_execute, self.freeze_schedd, self.fill_spool, self.freeze_manager]
        self.host_faults = itertools.cycle([entry for fault in host_faults for entry in (fault, None)])

    def get_home(self, schedd: str, user: str) -> Path:
        return self.pool.directory / "homes" / schedd / user

    def prepare(self) -> None:
        (self.audit_directory / "locks").mkdir(parents=True)
        for directory in self.audit_directory, self.audit_directory / "locks":
            directory.chmod(0o777)
        shutil.copy(Path(__file__).with_name("job.sh"), self.pool.directory)
        for schedd in SCHEDDS:
            for user in USERS:
                self.get_home(schedd, user).mkdir(parents=True, mode=0o700)
                shutil.chown(self.get_home(schedd, user), user, user)

    def run_round(self, job_count: int) -> None:
        host_fault = next(self.host_faults)
        # A few jobs outlast a lease, so they would still run if their machines did not kill them.
        self.submit(self.random.choices([0, 0.05, 1, LEASE_SECONDS * 1.3], weights=[600, 380, 17, 3], k=job_count))
        self.submit_workflow()
        if host_fault:
            host_fault()
        self.sleep_and_recover(self.random.uniform(0, 0.6))
        if self.random.random() < 0.4:
            self.break_network()
        self.kill_random_daemon()
        wait_until("the queues to shorten", lambda: self.sleep_and_recover(0.1) or self.count_queued_jobs() <= BACKLOG_ROUNDS * job_count)

    def submit(self, durations: list[float], priority: int = 0) -> tuple[str, str]:
        """Retries until acknowledged, and returns the schedd and the cluster. A failed attempt may still have been queued."""
        schedd, user = self.random.choice(SCHEDDS), self.random.choice(USERS)
        lines = [f"priority = {priority}"]
        caps = []
        clusters = []
        if user == USERS[2]:
            caps.append(f"ceiling:{CEILING}")
        elif self.random.random() < 0.5:
            lines.append("accounting_group = lab")
            caps.append(f"quota:{QUOTA}")
        if self.random.random() < 0.3:
            lines.append("concurrency_limits = licence")
            caps.append(f"licence:{LICENCES}")
        description = self.pool.directory / "job.sub"
        queue_statement = f"queue seconds in ({', '.join(map(str, durations))})"
        description.write_text(self.format_submit_file(schedd, user, caps, [*lines, queue_statement]))

        def is_acknowledged() -> bool:
            self.sleep_and_recover(0)
            result = self.pool.try_command(schedd, "submit", "-terse", str(description), user=user)
            if result.returncode != 0 and not re.search(UNAVAILABLE_PATTERN, result.stderr):
                raise RuntimeError(result.stderr)
            if result.returncode == 0:
                clusters.append(result.stdout.split(".")[0])
                self.acknowledged |= {(schedd, f"{clusters[0]}.{proc}") for proc in range(len(durations))}
            return result.returncode == 0

        wait_until("a submission to be acknowledged", is_acknowledged)
        return schedd, clusters[0]

    def format_submit_file(self, schedd: str, user: str, caps: list[str], lines: list[str]) -> str:
        return (
            f"executable = {self.pool.directory}/job.sh\ninitialdir = {self.get_home(schedd, user)}\n"
            f"arguments = {self.audit_directory} {schedd}-$(Cluster).$(Process) $(seconds) {' '.join(caps)}\n"
            "output = $(Cluster).$(Process).out\nlog = log\nshould_transfer_files = YES\n"
            'transfer_output_files = result\ntransfer_output_remaps = "result = $(Cluster).$(Process).result"\n'
            "request_memory = 128M\nrequest_disk = 10M\n" + "\n".join([*lines, ""])
        )

    def submit_workflow(self) -> None:
        """Submits a workflow unless its schedd is down, and kills the process of an earlier one if that still runs."""
        schedd, user = self.random.choice(SCHEDDS), self.random.choice(USERS[:2])
        description = self.format_submit_file(schedd, user, [], ["seconds = 0.2", "priority = 1"])
        nodes = "".join(f"JOB {node} job\n" for node in WORKFLOW_NODES)
        path = self.get_home(schedd, user) / f"{time.monotonic_ns()}.dag"
        path.write_text(f"SUBMIT-DESCRIPTION job {{\n{description}}}\n{nodes}{WORKFLOW_EDGES}")
        for earlier_schedd, cluster in self.workflows[-1:]:
            if self.pool.try_command(earlier_schedd, "vacate_job", "-fast", cluster).returncode == 0:
                self.counts["kills of DAG jobs"] += 1
        result = self.pool.try_command(schedd, "submit_dag", str(path), user=user)
        if match := re.search(r"submitted to cluster (\d+)", result.stdout):
            self.workflows.append((schedd, match[1]))
            self.counts["workflows"] += 1
        elif not re.search(UNAVAILABLE_PATTERN, result.stderr):
            raise RuntimeError(result.stderr)

    def start_timer(self, seconds: float, action: Callable[[], None]) -> None:
        """Ends a fault from another thread, since the main one may be waiting for the faulty daemon."""
        timer = threading.Timer(seconds, action)
        timer.daemon = True
        timer.start()
        self.timers.append(timer)

    def choose_duration(self) -> float:
        return self.random.uniform(1, LEASE_SECONDS * 1.6)

    def wait_until_started(self, host: str) -> None:
        wait_until(f"{host} to be back", lambda: self.sleep_and_recover(0) or host in self.pool.daemons)

    def freeze(self, host: str, seconds: float) -> None:
        self.wait_until_started(host)
        daemon = self.pool.daemons[host]
        daemon.send_signal(signal.SIGSTOP)
        self.counts[f"freezes of {get_role(host)}"] += 1
        self.start_timer(seconds, lambda: daemon.send_signal(signal.SIGCONT))

    def freeze_manager(self) -> None:
        self.freeze(MANAGER, self.choose_duration())

    def freeze_schedd(self) -> None:
        self.freeze(self.random.choice(SCHEDDS), self.choose_duration())

    def start_jobs(self, durations: list[float]) -> str:
        """Submits jobs ahead of their user's others, and returns a worker on which one of them runs."""
        schedd, cluster = self.submit(durations, priority=1)
        workers: list[str] = []

        def find_workers() -> bool:
            self.sleep_and_recover(0)
            jobs = self.pool.try_command(schedd, "q", cluster, "-af", "NumJobStarts > 0 ? RemoteHost : 0")
            history = self.pool.try_command(schedd, "history", cluster, "-af", "LastRemoteHost")
            # The history matters only if this thread was too slow to see the jobs running.
            workers.extend(re.findall(r"@(\w+)", jobs.stdout + history.stdout))
            return bool(workers)

        wait_until("a job to start", find_workers)
        return workers[0]

    def freeze_worker(self) -> None:
        """Freezes a worker while it has a job that would still be running when its rerun starts."""
        self.freeze(self.start_jobs([LEASE_SECONDS * 2]), LEASE_SECONDS * 2)

    def wait_until_disk_is_freed(self, host: str) -> None:
        wait_until(f"the disk of {host} to be freed", lambda: self.sleep_and_recover(0) or not self.pool.disks[host].is_full())

    def fill_disk(self, host: str) -> None:
        self.wait_until_disk_is_freed(host)
        disk = self.pool.disks[host]
        disk.fill()
        self.counts[f"full disks of {get_role(host)}"] += 1
        self.start_timer(self.choose_duration(), disk.free)

    def fill_execute(self) -> None:
        """Fills a worker's disk while it has jobs that have yet to write their results."""
        self.fill_disk(self.start_jobs([1] * 8))

    def fill_spool(self) -> None:
        host = self.random.choice(SCHEDDS)
        wait_until(f"{host} to serve", lambda: self.sleep_and_recover(0) or self.pool.try_command(host, "q", "-totals").returncode == 0)
        self.fill_disk(host)

    def kill_random_daemon(self) -> None:
        host = self.random.choice([MANAGER, self.random.choice(SCHEDDS), self.random.choice(WORKERS)])
        downtime = self.random.choices([0, 1, LEASE_SECONDS * 1.2], weights=[60, 35, 5])[0]
        self.wait_until_started(host)
        if host in SCHEDDS:
            # A schedd cannot start on a full disk.
            self.wait_until_disk_is_freed(host)
        self.pool.kill(host)
        self.counts[f"kills of {get_role(host)}"] += 1
        self.recoveries.append((time.monotonic() + downtime, lambda: self.pool.start(host)))

    def break_network(self) -> None:
        host = self.random.choice(HOSTS)
        percent = self.random.choice([100, 100, 10, 30])
        others = [other for other in HOSTS if other != host]
        peers = self.random.choice([others, self.random.sample(others, 2)])
        seconds = self.choose_duration()
        if host not in self.partitioned_hosts:
            self.partitioned_hosts.add(host)
            self.pool.network.drop_packets(host, peers, percent)
            self.counts["partitions" if percent == 100 else "periods of packet loss"] += 1
            self.recoveries.append((time.monotonic() + seconds, lambda: self.heal(host)))

    def heal(self, host: str) -> None:
        self.pool.network.heal(host)
        self.partitioned_hosts.remove(host)

    def sleep_and_recover(self, seconds: float) -> bool:
        """Sleeps, and runs the recoveries that are due. Returns False, so that `or` can chain a condition."""
        time.sleep(seconds)
        for entry in [entry for entry in self.recoveries if entry[0] <= time.monotonic()]:
            self.recoveries.remove(entry)
            entry[1]()
        return False

    def count_queued_jobs(self) -> float:
        results = [self.pool.try_command(schedd, "q", "-allusers", "-af", "JobStatus") for schedd in SCHEDDS]
        statuses = "".join(result.stdout for result in results).split()
        if "5" in statuses:
            raise RuntimeError("".join(self.pool.try_command(host, "q", "-allusers", "-hold").stdout for host in SCHEDDS))
        return float("inf") if any(result.returncode for result in results) else len(statuses)

    def wait_until_idle(self) -> None:
        wait_until("the last faults to end", lambda: self.sleep_and_recover(0) or not any(timer.is_alive() for timer in self.timers))
        wait_until("the queues to empty", lambda: self.sleep_and_recover(0.1) or (not self.recoveries and self.count_queued_jobs() == 0))
        wait_until("every daemon to be connected", self.pool.is_fully_connected)
        usage_query = ("userprio", "-allusers", "-af", "ResourcesUsed")
        wait_until("the negotiator to report no usage", lambda: set(self.pool.run_checked(MANAGER, *usage_query).split()) == {"0"})
        with suppress(TimeoutError):
            wait_until("the last directories to be removed", lambda: not self.list_leftover_paths(), timeout=10)

    def list_leftover_paths(self) -> list[Path]:
        patterns = ["*/execute/*/*", "*/spool/*/*", "homes/*/*/.kuntur-*"]
        return [path for pattern in patterns for path in self.pool.directory.glob(pattern)]

    def find_violations(self) -> Iterator[str]:
        ended: Counter[tuple[str, str]] = Counter()
        for schedd in SCHEDDS:
            logs = "".join(log.read_text() for log in self.pool.directory.glob(f"homes/{schedd}/*/log"))
            logged = Counter(f"{int(id[0])}.{int(id[1])}" for id in re.findall(r"(?m)^005 \((\d+)\.(\d+)", logs))
            history = self.pool.run_checked(schedd, "history", "-constraint", "JobUniverse != 7", "-af:j", "Owner", "JobStatus", "ExitCode", "NumShadowStarts")
            for job, owner, status, code, runs in map(str.split, history.splitlines()):
                ended[schedd, job] += 1
                self.counts["runs that were lost"] += int(runs) - 1
                files = [self.get_home(schedd, owner) / f"{job}.{kind}" for kind in ("out", "result")]
                texts = [file.read_text() if file.exists() and file.owner() == owner else None for file in files]
                if (status, code, logged[job], texts) != ("4", "0", 1, [f"{schedd}-{job} {runs}\n"] * 2):
                    yield f"{schedd}-{job}: status {status}, exit code {code}, {logged[job]} ends, run {runs}: {texts}"
        yield from (f"{job} is in the history {ended[job]} times" for job in {*ended, *self.acknowledged} if ended[job] != 1)
        yield from self.find_workflow_violations()
        yield from (line for path in self.audit_directory.glob("violations") for line in path.read_text().splitlines())
        yield from (f"{path} is left" for path in self.list_leftover_paths())
        yield from (f"process {pid} of a job is left" for pid in self.pool.network.list_processes() if is_job_process(pid))
        yield from (f"a daemon exited with {code} on SIGTERM" for code in self.pool.stop() if code != 0)
        with suppress(TimeoutError):
            wait_until("the starters to exit", lambda: not self.pool.network.list_processes(), timeout=10)
        yield from (f"process {pid} outlives the daemons" for pid in self.pool.network.list_processes())

    def find_workflow_violations(self) -> Iterator[str]:
        for schedd, cluster in self.workflows:
            exit_code = self.pool.run_checked(schedd, "history", cluster, "-af", "ExitCode").strip()
            query = ("history", "-constraint", f"DAGManJobId =?= {cluster}", "-af", "DAGNodeName")
            last, *middle, first = self.pool.run_checked(schedd, *query).split()
            if (exit_code, [first, *sorted(middle), last]) != ("0", WORKFLOW_NODES):
                yield f"DAG {schedd}-{cluster}: exit code {exit_code}, nodes {[first, *middle, last]}"


def get_role(host: str) -> str:
    return "the manager" if host == MANAGER else "schedds" if host in SCHEDDS else "workers"


def is_job_process(pid: int) -> bool:
    with suppress(OSError):
        return b"_CONDOR_SCRATCH_DIR=" in Path(f"/proc/{pid}/environ").read_bytes()
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kuntur", type=Path)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    directory = Path(tempfile.mkdtemp(prefix="kuntur-faults-"))
    network = Network(HOSTS)
    start_time = time.monotonic()
    directory.chmod(0o755)
    print(f"The logs are in {directory}, which is kept if the test fails.", flush=True)
    test = FaultTest(Pool(arguments.kuntur, directory, network), arguments.seed)
    try:
        network.build()
        test.pool.set_up()
        test.prepare()
        for _ in range(arguments.kills):
            test.run_round(-(-arguments.jobs // arguments.kills))
        test.wait_until_idle()
        violations = list(test.find_violations())
    finally:
        for pid in network.list_processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        network.remove()
        for disk in test.pool.disks.values():
            disk.unmount()

    counts = ", ".join(f"{count} {fault}" for fault, count in sorted(test.counts.items()))
    print(f"{len(test.acknowledged)} jobs in {time.monotonic() - start_time:.0f} s, with {counts}.")
    if violations:
        sys.exit("\n".join([*violations[:50], f"{len(violations)} invariants were violated."]))
    shutil.rmtree(directory)
    print("All invariants hold.")


if __name__ == "__main__":
    main()
