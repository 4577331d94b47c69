"""Times HTCondor's DAGMan, with its timers as short as they go, and prints JSON. Runs under `enter`."""

import json
import re
import time
from functools import partial
from pathlib import Path

import pool
import workflows
from live import TUNED_CONFIG

TIMEOUT_SECONDS = 900
CONFIG = """
DAEMON_LIST = MASTER COLLECTOR NEGOTIATOR SCHEDD STARTD
RUNBENCHMARKS = false
DAGMAN_USER_LOG_SCAN_INTERVAL = 1
DAGMAN_MAX_SUBMITS_PER_INTERVAL = 1000
DAGMAN_AGGRESSIVE_SUBMIT = true
DAGMAN_MAX_JOBS_IDLE = 0
"""


def submit_dag(name: str, text: str) -> float:
    """Returns the performance counter just before the submission."""
    Path(name).write_text(text)
    started = time.perf_counter()
    if "submitted to cluster" not in pool.run_command("condor_submit_dag", name):
        raise SystemExit(f"HTCondor refused {name}")
    return started


def wait_for_text(path: Path, text: str) -> float:
    """Returns the performance counter once the file at `path` contains `text`."""
    pool.wait_until(text, lambda: path.exists() and text in path.read_text(), timeout=TIMEOUT_SECONDS, poll_interval=0.005)
    return time.perf_counter()


def run_workflow(name: str, workflow: workflows.Workflow) -> float:
    started = submit_dag(name, workflows.format_dag(workflow))
    return wait_for_text(Path(f"{name}.dagman.log"), "(return value 0)") - started


def measure_parsing() -> dict[str, float]:
    submit_dag("noop.dag", workflows.format_dag(workflows.build_layers(100_000), is_noop=True))
    log = Path("noop.dag.dagman.out")
    started = wait_for_text(log, "STARTING UP")
    seconds = wait_for_text(log, "Bootstrapping") - started
    pid = re.findall(r"\*\* PID = (\d+)", log.read_text())[0]
    peak_kib = int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])
    return {"parse_seconds": seconds, "parse_mib": peak_kib / 1024}


def main() -> None:
    pool.write_config(CONFIG + TUNED_CONFIG)
    pool.start_daemon("master")
    for flags in ([], ["-schedd"], ["-negotiator"]):
        pool.wait_until("the pool", partial(pool.run_command, "condor_status", *flags, "-af", "Name"))
    Path("true.sub").write_text(workflows.SUBMIT_FILE)
    chain_seconds = run_workflow("chain.dag", workflows.build_chain(20))
    fan_seconds = run_workflow("fan.dag", workflows.build_fan(500))
    print(json.dumps({"short_chain_seconds": chain_seconds, "fan_seconds": fan_seconds, **measure_parsing()}))


if __name__ == "__main__":
    main()
