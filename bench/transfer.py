#!/usr/bin/env python3
"""Times file transfer beside `tar | tar` on the disk of TMPDIR, and prints the measurements as one JSON object."""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from live import Pool

MIB = 1 << 20
SMALL_FILE_COUNT = 10_000
ROUND_COUNT = 3


def write_large_file(data: Path, gib: int) -> None:
    block = os.urandom(MIB)
    with (data / "large").open("wb") as file:
        file.writelines(block for _ in range(gib << 10))


def write_small_files(data: Path) -> None:
    for number in range(SMALL_FILE_COUNT):
        (data / str(number)).write_bytes(os.urandom(4096))


def reset_disk_state(pool: Pool) -> None:
    """Removes the previous step's files and flushes dirty pages, so that they do not slow the next step."""
    shutil.rmtree(pool.directory / "copy", ignore_errors=True)
    pool.wait_until("an empty EXECUTE", lambda: not any(pool.directory.glob("pool/execute/*/*")))
    os.sync()


def time_tar(pool: Pool, next_command: str) -> float:
    started = time.perf_counter()
    subprocess.run(f"mkdir copy && tar cf - data | tar xf - -C copy && {next_command}", shell=True, cwd=pool.directory, check=True)
    return time.perf_counter() - started


def time_job(pool: Pool, *lines: str) -> float:
    return pool.run_jobs(1, "should_transfer_files = YES", "transfer_executable = false", *lines)


def measure(pool: Pool, write_files: Callable[[Path], None]) -> dict[str, float]:
    data = pool.directory / "data"
    data.mkdir()
    write_files(data)
    steps: dict[str, Callable[[], float]] = {
        "tar": lambda: time_tar(pool, "true"),
        "tar_and_sync": lambda: time_tar(pool, "sync -f copy"),
        "inputs": lambda: time_job(pool, "transfer_input_files = data"),
        # The job only moves the data into its scratch directory, from which it is transferred back.
        "outputs": lambda: time_job(pool, "executable = /bin/mv", f"arguments = {data} .", "transfer_output_files = data"),
    }
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(ROUND_COUNT):
        for name, step in steps.items():
            reset_disk_state(pool)
            times[name].append(step())
    shutil.rmtree(data)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the kuntur binary")
    parser.add_argument("--gib", type=int, default=10, help="the size of the large file (default: 10)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="kuntur-transfer-") as directory:
        pool = Pool(arguments.binary, Path(directory))
        with pool.running():
            small, large = measure(pool, write_small_files), measure(pool, lambda data: write_large_file(data, arguments.gib))
            peak_kib = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pool.daemons[0].pid}/status").read_text())[0]
    print(json.dumps({"large": large, "small": small, "peak_mib": int(peak_kib) // 1024}))


if __name__ == "__main__":
    main()
