#!/usr/bin/env python3
"""Times Kuntur beside HTCondor and HyperQueue, and prints the tables of docs/developers/performance.md. It needs root."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import placement
import policies
import snapshot
import workload

BENCH_DIRECTORY = Path(__file__).resolve().parent
BUILD_DIRECTORY = Path(os.environ.get("CARGO_TARGET_DIR", BENCH_DIRECTORY.parent / "target")) / "dist"
KUNTUR = BUILD_DIRECTORY / "kuntur"
PEER_DIRECTORY = Path(os.environ.get("KUNTUR_PEER", Path.home() / ".cache/kuntur-peer"))
POOL_SIZE = 10_000
Measurements = dict[str, Any]


def run_json_command(*command: object) -> Measurements:
    """Runs `command` and returns the last JSON object that it prints."""
    process = subprocess.run([str(argument) for argument in command], stdout=subprocess.PIPE, check=True)
    measurements: Measurements = json.loads(process.stdout[process.stdout.rfind(b"\n{") + 1 :])
    return measurements


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_table_header(*headings: str) -> None:
    print()
    print_row(*headings)
    print("|---" * len(headings) + "|")


def format_duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


@contextmanager
def generate_pool(kind: str, size: int) -> Iterator[Path]:
    script = "policies.py" if kind in policies.KINDS else "snapshot.py"
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run([sys.executable, BENCH_DIRECTORY / script, kind, directory, "--size", str(size)], check=True)
        yield Path(directory)


def measure_cycle_once(directory: Path) -> Measurements:
    # GNU time, because a child's peak memory as Python sees it includes Python's own.
    command: list[str | Path] = ["time", "-f", "%M", "-o", directory / "peak", KUNTUR, "negotiate", directory, "--json"]
    with (directory / "plan.json").open("w") as plan:
        started = time.perf_counter()
        subprocess.run(command, stdout=plan, check=True)
        total = time.perf_counter() - started
    plan_json, peak = json.loads((directory / "plan.json").read_text()), int((directory / "peak").read_text()) / 1024
    return {"cycle_seconds": plan_json["cycle_seconds"], "total_seconds": total, "peak_mib": peak, "matches": len(plan_json["matches"])}


def measure_cycle(directory: Path) -> Measurements:
    runs = [measure_cycle_once(directory) for _ in range(5)]
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def compare_with_htcondor(kinds: list[str]) -> None:
    print_table_header("Pool", "Cycle", "HTCondor", "Ratio", "With loading", "Ratio", "Memory", "HTCondor")
    for kind in kinds:
        with generate_pool(kind, POOL_SIZE) as directory:
            kuntur, baseline = measure_cycle(directory), run_json_command(BENCH_DIRECTORY / "peer/enter", directory, "python3", "/peer/inside/negotiate.py")
        cycle, total = (f"{baseline[name] / kuntur[name]:.0f}" for name in ("cycle_seconds", "total_seconds"))
        memory = (f"{side['peak_mib']:.0f} MiB" for side in (kuntur, baseline))
        times = format_duration(kuntur["cycle_seconds"]), format_duration(baseline["cycle_seconds"])
        print_row(f"`{kind}`", *times, cycle, format_duration(kuntur["total_seconds"]), total, *memory)


def measure_growth() -> None:
    print_table_header("Pool", "Cycle at ten times", "Ratio", "Memory", "Ratio")
    for kind in snapshot.KINDS:
        with generate_pool(kind, POOL_SIZE) as small_directory, generate_pool(kind, 10 * POOL_SIZE) as large_directory:
            small, large = measure_cycle(small_directory), measure_cycle(large_directory)
        cycle, memory = (f"{large[name] / small[name]:.1f}" for name in ("cycle_seconds", "peak_mib"))
        print_row(f"`{kind}`", format_duration(large["cycle_seconds"]), cycle, f"{large['peak_mib']:.0f} MiB", memory)


def measure_placement() -> None:
    for slots, is_partitionable in (("One partitionable slot each", True), ("Four static slots each", False)):
        print_table_header(slots, "Matches", "Cycle", "Baseline", "Ratio")
        with tempfile.TemporaryDirectory() as name:
            placement.write_slots(directory := Path(name), is_partitionable)
            for title, workload_spec in placement.WORKLOADS.items():
                placement.write_jobs(directory, workload_spec, is_baseline=True)
                baseline_seconds = measure_cycle(directory)["cycle_seconds"]
                placement.write_jobs(directory, workload_spec, is_baseline=False)
                kuntur = measure_cycle(directory)
                cycle = kuntur["cycle_seconds"]
                print_row(title, f"{kuntur['matches']:,}", format_duration(cycle), format_duration(baseline_seconds), f"{cycle / baseline_seconds:.1f}")


def measure_warm_cycles() -> None:
    print_table_header("Pool", "Cold", "After a new job", "After a freed slot", "A second later")
    for kind in ("campus", "grid", "busy"):
        with tempfile.TemporaryDirectory() as directory:
            size = ["--size", str(10 * POOL_SIZE), "--jobs", str(110 * POOL_SIZE)]
            subprocess.run([sys.executable, BENCH_DIRECTORY / "snapshot.py", kind, directory, *size], check=True)
            measurements = run_json_command(BUILD_DIRECTORY / "cycles", directory, "--warm", "21")
        cold, *warm_times = (measurements[f"{name}_seconds"] for name in ("cold", "new_job", "freed_slot", "next_second"))
        print_row(f"`{kind}`", format_duration(cold), *(f"{format_duration(seconds)} ({seconds / cold:.1%})" for seconds in warm_times))


def measure_replay() -> None:
    print_table_header("Policy", "Jobs", "Cycles", "Cores used", "Time")
    fair_share_setting = "PREEMPTION_REQUIREMENTS = RemoteUserPrio > SubmitterUserPrio * 1.2 && TotalJobRunTime > 3600"
    flags = {"The default": [], "Fair-share preemption, `--cycle-gap 300`": ["--with", fair_share_setting, "--cycle-gap", "300"]}
    with tempfile.NamedTemporaryFile("w", suffix=".swf") as trace:
        trace.writelines(workload.generate_lines())
        trace.flush()
        for title, extra_flags in flags.items():
            started = time.perf_counter()
            report = run_json_command(KUNTUR, "simulate", trace.name, "--machines", 200, "--cores", 50, "--json", *extra_flags)
            elapsed = format_duration(time.perf_counter() - started)
            print_row(title, f"{report['total']['jobs']:,}", f"{report['cycles']:,}", f"{report['used']:.0%}", elapsed)


def measure_hyperqueue(script: str = "hyperqueue_live.py", *arguments: object) -> Measurements:
    venv = PEER_DIRECTORY.with_name(f"{PEER_DIRECTORY.name}-hyperqueue")
    if not (venv / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "-q", "hyperqueue"], stdout=sys.stderr, check=True)
        (venv / "installed").touch()
    # It listens on every interface, so it runs in its own network namespace.
    namespace_script = 'ip link set lo up; hostname localhost; cd "$0"; exec "$@"'
    with tempfile.TemporaryDirectory() as directory:
        return run_json_command("unshare", "--net", "--uts", "sh", "-c", namespace_script, directory, venv / "bin/python", BENCH_DIRECTORY / "peer" / script, *arguments)


def measure_live_pool() -> None:
    with tempfile.TemporaryDirectory() as directory:
        htcondor = run_json_command(BENCH_DIRECTORY / "peer/enter", directory, "python3", "/peer/inside/live.py", "--tuned")
    # Interleaved, so that variations in host speed affect both.
    rounds = [(measure_hyperqueue(), run_json_command(sys.executable, BENCH_DIRECTORY / "live.py", KUNTUR)) for _ in range(3)]
    peer, kuntur = ({name: statistics.median(run[name] for run in runs) for name in runs[0]} for runs in zip(*rounds))
    print_table_header("Work", "Kuntur", "Peer", "Ratio")
    rate = kuntur["jobs_per_second"]
    rates = {"HyperQueue": peer["jobs_per_second"], "HTCondor": htcondor["jobs_per_second"], "bare starts": peer["bare_starts_per_second"]}
    for name, baseline in rates.items():
        print_row("`/bin/true` jobs a second", f"{rate:.0f}", f"{baseline:.0f} ({name})", f"{rate / baseline:.2f}")
    for workload_spec, name in (("One job", "one_job"), ("Submitting 100,000", "submit_100k"), ("Listing 100,000", "list_100k")):
        kuntur_seconds, baseline = kuntur[f"{name}_seconds"], htcondor[f"{name}_seconds"]
        print_row(workload_spec, format_duration(kuntur_seconds), f"{format_duration(baseline)} (HTCondor)", f"{baseline / kuntur_seconds:.0f}")


def measure_workflows() -> None:
    with tempfile.TemporaryDirectory() as directory:
        dagman = run_json_command(BENCH_DIRECTORY / "peer/enter", directory, "python3", "/peer/inside/dag.py")
    hyperqueue = measure_hyperqueue("hyperqueue_dag.py", 100_000)
    kuntur = run_json_command(sys.executable, BENCH_DIRECTORY / "dag.py", KUNTUR)
    kuntur |= kuntur["noop_layers"][0]
    print_table_header("Work", "Kuntur", "Peer", "Ratio")
    rows = [
        ("A chain of 20", "short_chain_seconds", "DAGMan", dagman),
        ("A fan-out and fan-in of 500", "fan_seconds", "DAGMan", dagman),
        ("A chain of 1,000", "long_chain_seconds", "HyperQueue", hyperqueue),
        ("100,000 jobs in layers of 1,000", "layers_seconds", "HyperQueue", hyperqueue),
        ("Parsing 100,000 nodes", "parse_seconds", "DAGMan", dagman),
    ]
    for title, name, peer_name, peer in rows:
        print_row(title, format_duration(kuntur[name]), f"{format_duration(peer[name])} ({peer_name})", f"{peer[name] / kuntur[name]:.1f}")
    print_row("Its memory", f"{kuntur['parse_mib']:.0f} MiB", f"{dagman['parse_mib']:.0f} MiB (DAGMan)", f"{dagman['parse_mib'] / kuntur['parse_mib']:.1f}")
    print_table_header("`NOOP` nodes, and the ratio to a tenth of them", "Parsing", "Memory", "Running")
    for title, name in (("1,000,000 in layers", "noop_layers"), ("A `PARENT` line of 10,000 by 10,000", "bipartite")):
        small, large = kuntur[name]
        values = {"parse_seconds": format_duration, "parse_mib": "{:.0f} MiB".format, "run_seconds": format_duration}
        print_row(title, *(f"{format_value(large[key])} ({large[key] / small[key]:.1f})" for key, format_value in values.items()))


def measure_transfer() -> None:
    measurements = run_json_command(sys.executable, BENCH_DIRECTORY / "transfer.py", KUNTUR)
    print_table_header("Files", "`tar \\| tar`", "Inputs", "Outputs", "`tar \\| tar` and `sync`")
    for name, size in (("One of 10 GiB", "large"), ("10,000 of 4 KiB", "small")):
        times = measurements[size]
        cells = (f"{format_duration(times[direction])} ({times['tar'] / times[direction]:.2f})" for direction in ("inputs", "outputs"))
        print_row(name, format_duration(times["tar"]), *cells, format_duration(times["tar_and_sync"]))
    print(f"\nThe pool's peak memory: {measurements['peak_mib']} MiB")


def measure_large_pool() -> None:
    print(json.dumps(run_json_command(BUILD_DIRECTORY / "load", KUNTUR), indent=2))


def measure_static_slots() -> None:
    short_run_flags = ["--jobs", 200_000, "--singles", 5, "--idle-seconds", 1, "--novelties", 100]
    measurements = run_json_command(BUILD_DIRECTORY / "load", KUNTUR, "--static-slots", *short_run_flags)
    print(json.dumps({part: measurements[part] for part in ("queries", "dashboard")}, indent=2))


PARTS: dict[str, Callable[[], None]] = {
    "cycles": lambda: compare_with_htcondor(snapshot.KINDS),
    "policies": lambda: compare_with_htcondor(list(policies.KINDS)),
    "growth": measure_growth,
    "placement": measure_placement,
    "warm": measure_warm_cycles,
    "replay": measure_replay,
    "live": measure_live_pool,
    "dag": measure_workflows,
    "transfer": measure_transfer,
    "scale": measure_large_pool,
    "static": measure_static_slots,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    parts = parser.parse_args().parts or list(PARTS)
    if unknown := set(parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    subprocess.run(["cargo", "build", "--profile", "dist", "--workspace"], cwd=BENCH_DIRECTORY, check=True)
    subprocess.run([BENCH_DIRECTORY / "peer/install"], stdout=sys.stderr, check=True)
    for part in parts:
        PARTS[part]()


if __name__ == "__main__":
    main()
