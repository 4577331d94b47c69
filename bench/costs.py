#!/usr/bin/env python3
"""Measures how the cost of everyday work on a live pool depends on its size and shape, and prints a Markdown table.

Each row compares a case with a baseline from the same run. The pools are created in TMPDIR, which should be on a real disk.
"""

import argparse
import os
import resource
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from live import EventLog, Pool, start_pool

ROUND_COUNT = 3
UNMATCHABLE = "requirements = TARGET.Nowhere"
TRANSFER = "should_transfer_files = YES\ntransfer_executable = false\noutput = out.$(Process)\nerror = err.$(Process)"


class Row(NamedTuple):
    title: str
    unit: str
    value: float
    baseline: float


def time_command(pool: Pool, *arguments: str) -> float:
    """Returns the milliseconds that `kuntur ARGUMENTS` takes. Only `doctor` may fail, as it does on any finding."""
    started = time.perf_counter()
    process = pool.start_command("kuntur", *arguments, stderr=subprocess.PIPE)
    _, errors = process.communicate()
    if process.returncode and arguments[0] != "doctor":
        raise SystemExit(f"kuntur {arguments[0]} failed: {errors}")
    return (time.perf_counter() - started) * 1000


def time_median(pool: Pool, *arguments: str) -> float:
    return statistics.median(time_command(pool, *arguments) for _ in range(9))


def measure_bare_starts(count: int) -> float:
    started = time.perf_counter()
    subprocess.run(["xargs", "-n1", f"-P{os.cpu_count()}", "/bin/true"], input=b"x\n" * count, check=True)
    return count / (time.perf_counter() - started)


def measure_short_jobs(options: argparse.Namespace, user: str | None, *lines: str) -> tuple[float, float]:
    """Returns the jobs per second, and the daemons' CPU microseconds per job."""
    with start_pool(options.binary, user) as pool:
        cpu_seconds = pool.get_cpu_seconds()
        seconds = pool.run_jobs(options.jobs, *lines)
        return options.jobs / seconds, (pool.get_cpu_seconds() - cpu_seconds) * 1e6 / options.jobs


def measure_rate(options: argparse.Namespace) -> Iterator[Row]:
    rounds = []
    for _ in range(ROUND_COUNT):
        rates = [measure_short_jobs(options, user)[0] for user in [None, *options.shared]]
        rounds.append([measure_bare_starts(options.jobs), *rates])
    bare, personal, *shared = map(statistics.median, zip(*rounds))
    yield Row("`/bin/true` jobs, to bare process starts", "a second", personal, bare)
    for user, rate in zip(options.shared, shared):
        yield Row(f"The same as {user} in a shared pool, to a personal pool", "a second", rate, personal)


def measure_transfer(options: argparse.Namespace) -> Iterator[Row]:
    echo = f"{TRANSFER}\nexecutable = /bin/echo\ntransfer_executable = true"
    cases = {"empty stdout and stderr": TRANSFER, "its executable, a line of stdout and an empty stderr": echo}
    rounds = [[measure_short_jobs(options, None, lines)[1] for lines in ["", *cases.values()]] for _ in range(ROUND_COUNT)]
    baseline, *values = map(statistics.median, zip(*rounds))
    for title, value in zip(cases, values):
        yield Row(f"The daemons' CPU time for a job that transfers {title}, to one without transfer", "µs", value, baseline)


def measure_mixed_rate(options: argparse.Namespace, idle_count: int) -> float:
    with start_pool(options.binary, NUM_CPUS=4, MEMORY=100_000) as pool:
        pool.submit(idle_count, "log = log\nsize = 128 * (1 + $(Process) % 7)\nrequest_memory = $INT(size)")
        log = EventLog(pool.directory / "log")
        pool.wait_until("the first jobs", lambda: log.count_ended_jobs() >= 20)
        first_count, started = log.ended_count, time.perf_counter()
        pool.wait_until("the timed jobs", lambda: log.count_ended_jobs() >= min(first_count + 800, idle_count))
        return (log.ended_count - first_count) / (time.perf_counter() - started)


def measure_mixed_sizes(options: argparse.Namespace) -> Iterator[Row]:
    large, small = (measure_mixed_rate(options, idle_count) for idle_count in (100_000, 1000))
    yield Row("Jobs of seven memory sizes, with 100,000 idle to 1,000", "a second", large, small)


def measure_clusters(options: argparse.Namespace) -> Iterator[Row]:
    submit_costs, why_costs, cluster_count = [], [], 0
    with start_pool(options.binary, NUM_CPUS=1, MAX_JOBS_PER_OWNER=2_000_000) as pool:
        pool.submit(1, "executable = /bin/sleep\narguments = 3600")
        # Each change of the executable starts a cluster.
        (pool.directory / "clusters.sub").write_text("executable = /bin/false\nqueue\nexecutable = /bin/true\nqueue\n" * 500)
        for size in (1000, options.clusters):
            while cluster_count < size:
                time_command(pool, "submit", "clusters.sub")
                cluster_count += 1000
            time.sleep(1)
            cpu_seconds = pool.get_cpu_seconds()
            for _ in range(100):
                pool.submit(1, "")
            submit_costs.append((pool.get_cpu_seconds() - cpu_seconds) * 1e4)
            cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            time_command(pool, "why")
            why_costs.append((sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_seconds) * 1e6 / size)
    sizes = f"with {options.clusters:,} idle clusters to 1,000"
    yield Row(f"The daemons' CPU time for a single-job submission, {sizes}", "µs", *reversed(submit_costs))
    yield Row(f"The CPU time of `why` for each cluster, {sizes}", "µs", *reversed(why_costs))


def measure_store_kib(options: argparse.Namespace, line: str) -> float:
    with start_pool(options.binary) as pool:
        pool.environment |= {f"VARIABLE_{index}": "x" * 1000 for index in range(100)}
        pool.submit(6000, f"{UNMATCHABLE}\ngetenv = true\n{line}")
        return sum(path.stat().st_size for path in pool.directory.glob("pool/schedd.sqlite*")) / 1024


def measure_getenv(options: argparse.Namespace) -> Iterator[Row]:
    value, baseline = (measure_store_kib(options, line) for line in ('environment = "SEED=$(Process)"', ""))
    yield Row("The store of 6,000 jobs with 100 KB of `getenv`, with a variable that differs by job to without", "KiB", value, baseline)


def measure_stall(pool: Pool, title: str, work: Callable[[], object]) -> Row:
    idle_latency = time_median(pool, "q", "999999")
    latencies: list[float] = []
    with ThreadPoolExecutor() as executor:
        future = executor.submit(work)
        while not latencies or not future.done():
            latencies.append(time_command(pool, "q", "999999"))
            time.sleep(0.02)
        future.result()
    return Row(f"The slowest `q` during {title}, to an idle one", "ms", max(latencies), idle_latency)


def measure_stalls(options: argparse.Namespace) -> Iterator[Row]:
    with start_pool(options.binary) as pool:
        lines = f"{UNMATCHABLE}\nlog = $(Process).log"
        yield measure_stall(pool, "a submission of 100,000 jobs with a log each", lambda: pool.submit(100_000, lines))
    with start_pool(options.binary) as pool:
        pool.submit(5000, UNMATCHABLE)
        value = f'"{"x" * 100_000}"'
        yield measure_stall(pool, "`qedit` of 100 KB in 5,000 jobs", lambda: time_command(pool, "qedit", "1", "Large", value))
    with start_pool(options.binary, MAX_JOBS_PER_OWNER=1_000_000, MAX_JOBS_PER_SUBMISSION=1_000_000) as pool:
        lines = f"{UNMATCHABLE}\nmax_materialize = 100"
        yield measure_stall(pool, "a submission of 1,000,000 jobs with `max_materialize`", lambda: pool.submit(1_000_000, lines))


def measure_id_lists(options: argparse.Namespace) -> Iterator[Row]:
    with start_pool(options.binary) as pool:
        for _ in range(2):
            pool.submit(4000, UNMATCHABLE)
        for command in ("hold", "rm"):
            by_id = time_command(pool, command, *(f"1.{proc}" for proc in range(4000)))
            yield Row(f"`{command}` of 4,000 jobs by id, to by cluster", "ms", by_id, time_command(pool, command, "2"))


def measure_queries(options: argparse.Namespace) -> Iterator[Row]:
    commands = [
        ["q"],
        ["q", "-totals"],
        ["status", "-schedd"],
        ["doctor"],
        ["history", "-constraint", "ClusterId == 1 && ProcId == 5"],
        ["history", "-constraint", 'Owner == "nobody"'],
    ]
    latencies = []
    for job_count in (100_000, 1000):
        with start_pool(options.binary) as pool:
            for _ in range(2):
                pool.submit(job_count, UNMATCHABLE)
            time_command(pool, "rm", "1")
            latencies.append([time_median(pool, *command) for command in commands])
    for command, large, small in zip(commands, *latencies):
        yield Row(f"`{' '.join(command)}` with 100,000 jobs each in the queue and the history, to 1,000", "ms", large, small)


PARTS: dict[str, Callable[[argparse.Namespace], Iterator[Row]]] = {
    "rate": measure_rate,
    "transfer": measure_transfer,
    "mixed": measure_mixed_sizes,
    "clusters": measure_clusters,
    "getenv": measure_getenv,
    "stalls": measure_stalls,
    "ids": measure_id_lists,
    "queries": measure_queries,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the kuntur binary")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--jobs", type=int, default=5000, help="the jobs of each run of `rate` and `transfer` (default: 5000)")
    parser.add_argument("--clusters", type=int, default=20_000, help="the larger size of `clusters` (default: 20000)")
    parser.add_argument("--shared", metavar="USER", action="append", default=[], help="also time a shared pool, as this user; needs root")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    print("| Measure | Value | Baseline | Ratio |\n|---|---|---|---|")
    for part in options.parts or PARTS:
        for title, unit, value, baseline in PARTS[part](options):
            print(f"| {title} | {value:,.1f} {unit} | {baseline:,.1f} {unit} | {value / baseline:.2f} |", flush=True)


if __name__ == "__main__":
    main()
