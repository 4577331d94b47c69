"""The submit file and the commands of Nextflow's `condor` executor, with the output parsed as it parses it.

Nextflow itself does not run: its package is a launcher, which downloads the rest from the internet.
"""

import itertools
import os
import re
from contextlib import chdir
from pathlib import Path

from harness import assert_equal, run_command, start_pool, wait_until, write_script

SUBMIT_FILE = """universe = vanilla
executable = .command.run
log = .command.log
getenv = true
request_cpus = 3
machine_count = 1
request_memory = 2 GB
request_disk = 100 MB
periodic_remove = (RemoteWallClockTime - CumulativeSuspensionTime) > 3600
queue
"""
TASK = 'until [ -e "{0}/go" ]; do sleep 0.1; done; echo "$SAMPLE" > "{0}/.command.out"'


def submit_task(task: Path) -> str:
    task.mkdir()
    write_script(task / ".command.run", TASK.format(task))
    (task / ".command.condor").write_text(SUBMIT_FILE)
    with chdir(task):
        return re.split("[ -]+", run_command("condor_submit", "--terse", ".command.condor"))[0]


def get_job_states() -> dict[str, str]:
    lines = run_command("condor_q", "-nobatch").splitlines()
    _heading, *rest = itertools.dropwhile(lambda line: not line.startswith(" ID "), lines)
    return {row[0]: row[5] for row in map(str.split, itertools.takewhile(str.strip, rest))}


def main() -> None:
    with start_pool() as directory:
        os.environ["SAMPLE"] = "liver"
        assert_equal([submit_task(directory / task) for task in "abc"], ["1.0", "2.0", "3.0"])
        run_command("condor_hold", "3.0")
        wait_until(get_job_states, {"1.0": "R", "2.0": "I", "3.0": "H"})

        (directory / "a/go").touch()
        wait_until(get_job_states, {"2.0": "R", "3.0": "H"})
        assert_equal((directory / "a/.command.out").read_text(), "liver\n")

        run_command("condor_rm", "2.0", "3.0")
        wait_until(get_job_states, {})


if __name__ == "__main__":
    main()
