"""A fresh pool for a client to use, with Kuntur on the PATH under HTCondor's names."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

# Only a failing check waits this long.
TIMEOUT_SECONDS = 180
CONFIG = "NUM_CPUS = 4\nMEMORY = 8192\nFULL_HOSTNAME = localhost\n"


def run_command(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=TIMEOUT_SECONDS).stdout


def assert_equal(actual: object, expected: object) -> None:
    assert actual == expected, f"expected {expected!r}, got {actual!r}"


def wait_until(get_value: Callable[[], object], expected: object) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while (actual := get_value()) != expected:
        assert time.monotonic() < deadline, f"waited for {expected!r}, and last saw {actual!r}"
        time.sleep(0.1)


def write_script(path: Path, text: str) -> Path:
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def has_slots() -> bool:
    return bool(subprocess.run(["condor_status", "-af", "Name"], capture_output=True, check=False).stdout)


@contextmanager
def start_pool() -> Iterator[Path]:
    """Runs the binary in the first argument, in a new working directory. The client must leave no job behind."""
    if len(sys.argv) != 2:
        sys.exit(f"usage: {sys.argv[0]} KUNTUR_BINARY")
    binary = str(Path(sys.argv[1]).resolve(strict=True))
    with tempfile.TemporaryDirectory() as name, chdir(name):
        directory = Path(name)
        os.environ["KUNTUR_DIR"] = str(directory / "pool")
        os.environ["PATH"] = f"{directory}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}"
        run_command(binary, "link", "bin")
        Path("pool.conf").write_text(CONFIG)
        with subprocess.Popen([binary, "pool", "--config", "pool.conf", "--log-level", "warn"]) as daemons:
            try:
                wait_until(has_slots, True)
                yield directory
                wait_until(lambda: run_command("condor_q", "-allusers", "-af:j", "JobStatus"), "")
                wait_until(lambda: run_command("condor_status", "-run", "-af", "Name"), "")
            except BaseException:
                subprocess.run([binary, "q", "-analyze"], check=False)
                raise
            finally:
                daemons.terminate()
    print(f"{Path(sys.argv[0]).name} passed")
