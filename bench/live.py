#!/usr/bin/env python3
"""Times a fresh `kuntur pool` on `/bin/true` jobs, and prints the measurements as one JSON object.

The pool has its default configuration, so each step is on disk before it is acknowledged. Its directory is created in
TMPDIR, which should therefore be on a real disk.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

TIMEOUT_SECONDS = 900
POLL_SECONDS = 0.01
QUEUED_JOB_COUNT = 100_000
JOB_ENDED = b"Job terminated."


class Pool:
    """A directory with a pool's state, and symbolic links to the binary under HTCondor's command names."""

    def __init__(self, binary: Path, directory: Path, user: str | None = None, **knobs: object) -> None:
        """With a `user`, the pool is shared and commands run as that user."""
        self.directory, self.user = directory, user
        self.daemons: list[subprocess.Popen[str]] = []
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("KUNTUR_")}
        self.environment["KUNTUR_DIR"] = str(directory / "pool")
        self.environment |= {f"_CONDOR_{name}": str(value) for name, value in knobs.items()}
        if user:
            self.environment |= {"_CONDOR_NETWORK_HOSTNAME": "127.0.0.1"}
            binary = Path(shutil.copy(binary, directory / "binary"))
            directory.chmod(0o755)
            shutil.chown(directory, user)
        for name in ("kuntur", "condor_q", "condor_status", "condor_submit"):
            (directory / name).symlink_to(binary.resolve(strict=True))

    def start_command(self, tool: str, *arguments: str, stderr: int | None = None) -> subprocess.Popen[str]:
        command, user = [str(self.directory / tool), *arguments], None if tool == "kuntur" else self.user
        return subprocess.Popen(
            command, cwd=self.directory, env=self.environment, user=user, stdout=subprocess.PIPE, stderr=stderr, text=True
        )

    def run_command(self, tool: str, *arguments: str, stderr: int | None = None) -> str:
        return self.start_command(tool, *arguments, stderr=stderr).communicate()[0]

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            for daemon in ["manager", "startd"] if self.user else ["pool"]:
                self.daemons.append(stack.enter_context(self.start_command("kuntur", daemon, "--log-level", "warn")))
                stack.callback(self.daemons[-1].terminate)
                self.wait_until("the queue", lambda: self.run_command("condor_q", stderr=subprocess.DEVNULL))
            self.wait_until("slots", lambda: self.run_command("condor_status", "-af", "Name", stderr=subprocess.DEVNULL))
            yield

    def wait_until(self, description: str, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            if any(daemon.poll() is not None for daemon in self.daemons):
                raise SystemExit(f"a daemon exited while waiting for {description}")
            if time.monotonic() > deadline:
                raise SystemExit(f"timed out waiting for {description}")
            time.sleep(POLL_SECONDS)

    def get_cpu_seconds(self) -> float:
        """Returns the CPU time of the daemons and their starters, without that of the jobs."""
        pids = [daemon.pid for daemon in self.daemons]
        for pid in pids:
            pids += list_starters(pid)
        # This is the clock id that `clock_getcpuclockid` returns.
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)

    def submit(self, count: int, extra: str) -> float:
        """Returns the seconds that `condor_submit` takes."""
        lines = ["executable = /bin/true", "should_transfer_files = NO", "arguments = $(Process)", extra]
        (self.directory / "job.sub").write_text("\n".join([*lines, f"queue {count}", ""]))
        started = time.perf_counter()
        if "submitted to cluster" not in self.run_command("condor_submit", "job.sub"):
            raise SystemExit("the pool refused the jobs")
        return time.perf_counter() - started

    def run_jobs(self, count: int, *lines: str) -> float:
        """Returns the seconds from starting `condor_submit` until the event log records the end of every job."""
        path = self.directory / f"{time.monotonic_ns()}.log"
        started = time.perf_counter()
        self.submit(count, "\n".join([f"log = {path.name}", *lines]))
        log = EventLog(path)
        self.wait_until("the jobs' ends", lambda: log.count_ended_jobs() == count)
        return time.perf_counter() - started


def list_starters(parent_pid: int) -> list[int]:
    pids = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            pid, name, _, ppid = path.read_bytes().split()[:4]
            if name == b"(kuntur-starter)" and int(ppid) == parent_pid:
                pids.append(int(pid))
    return pids


@contextmanager
def start_pool(binary: Path, user: str | None = None, **knobs: object) -> Iterator[Pool]:
    with tempfile.TemporaryDirectory(prefix="kuntur-live-") as directory:
        pool = Pool(binary, Path(directory), user, **knobs)
        with pool.running():
            yield pool


class EventLog:
    """Reads incrementally, so that polling a long log takes no CPU time from the jobs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0
        self.ended_count = 0

    def count_ended_jobs(self) -> int:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            lines, _, partial_line = file.read().rpartition(b"\n")
            self.offset = file.tell() - len(partial_line)
        self.ended_count += lines.count(JOB_ENDED)
        return self.ended_count


def measure(pool: Pool, job_count: int) -> dict[str, float]:
    one_job = statistics.median(pool.run_jobs(1) for _ in range(5))
    jobs_per_second = job_count / pool.run_jobs(job_count)
    submit_100k = pool.submit(QUEUED_JOB_COUNT, "requirements = TARGET.Nowhere")
    started = time.perf_counter()
    listed_count = pool.run_command("condor_q", "-nobatch").count(" true ")
    return {
        "one_job_seconds": one_job,
        "jobs_per_second": jobs_per_second,
        "submit_100k_seconds": submit_100k,
        "list_100k_seconds": time.perf_counter() - started,
        "listed": listed_count,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the kuntur binary")
    parser.add_argument("--jobs", type=int, default=5000, help="how many jobs the rate is taken over (default: 5000)")
    parser.add_argument("--shared", metavar="USER", help="time a shared pool, as this user; it needs root")
    arguments = parser.parse_args()
    with start_pool(arguments.binary, arguments.shared) as pool:
        print(json.dumps(measure(pool, arguments.jobs)))


if __name__ == "__main__":
    main()
