#!/usr/bin/env python3
"""Times workflows on a fresh `kuntur pool` with its default configuration, and prints the measurements as one JSON object."""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from live import Pool
from peer.inside import workflows


def run_workflow(pool: Pool, text: str) -> float:
    """Returns the seconds from starting `submit_dag` until the DAG job's event log has its end."""
    (pool.directory / "w.dag").write_text(text)
    log = pool.directory / "w.dag.dagman.log"
    started = time.perf_counter()
    if "submitted to cluster" not in pool.run_command("kuntur", "submit_dag", "-force", "w.dag"):
        raise SystemExit("the pool refused the workflow")
    pool.wait_until("the workflow's end", lambda: "Job terminated." in log.read_text())
    seconds = time.perf_counter() - started
    if "(return value 0)" not in log.read_text():
        raise SystemExit("the workflow failed")
    return seconds


def measure_parsing(pool: Pool, text: str) -> dict[str, float]:
    """Times the whole process of `submit_dag -no_submit`, which parses and checks the file as the DAG job does."""
    (pool.directory / "w.dag").write_text(text)
    command = ["time", "-f", "%M", "-o", "peak", "./kuntur", "submit_dag", "-force", "-no_submit", "w.dag"]
    times = []
    for _ in range(3):
        started = time.perf_counter()
        subprocess.run(command, cwd=pool.directory, env=pool.environment, stdout=subprocess.DEVNULL, check=True)
        times.append(time.perf_counter() - started)
    return {"parse_seconds": statistics.median(times), "parse_mib": int((pool.directory / "peak").read_text()) / 1024}


def measure_size(pool: Pool, text: str) -> dict[str, float]:
    return {**measure_parsing(pool, text), "run_seconds": run_workflow(pool, text)}


def measure(pool: Pool, layer_node_count: int) -> dict[str, object]:
    def get_median_seconds(workflow: workflows.Workflow, run_count: int) -> float:
        return statistics.median(run_workflow(pool, workflows.format_dag(workflow)) for _ in range(run_count))

    (pool.directory / "true.sub").write_text(workflows.SUBMIT_FILE)
    noop_layers = [workflows.format_dag(workflows.build_layers(count), is_noop=True) for count in (100_000, 1_000_000)]
    return {
        "short_chain_seconds": get_median_seconds(workflows.build_chain(20), 5),
        "fan_seconds": get_median_seconds(workflows.build_fan(500), 5),
        "long_chain_seconds": get_median_seconds(workflows.build_chain(1000), 3),
        "layers_seconds": get_median_seconds(workflows.build_layers(layer_node_count), 1),
        "noop_layers": [measure_size(pool, text) for text in noop_layers],
        "bipartite": [measure_size(pool, workflows.format_bipartite_dag(count)) for count in (1000, 10_000)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the kuntur binary")
    parser.add_argument("--nodes", type=int, default=100_000, help="how many jobs run in layers (default: 100000)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="kuntur-dag-") as directory:
        pool = Pool(arguments.binary, Path(directory))
        with pool.running():
            print(json.dumps(measure(pool, arguments.nodes)))


if __name__ == "__main__":
    main()
