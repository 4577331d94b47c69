"""pycondor builds and submits a file with several queue statements, reads the queue and the version, and runs a workflow."""

import getpass
from pathlib import Path

from harness import (
    TIMEOUT_SECONDS,
    assert_equal,
    run_command,
    start_pool,
    wait_until,
    write_script,
)
from pycondor import Dagman, Job
from pycondor.utils import get_condor_version, get_queue


def check_workflow(directory: Path) -> None:
    script = f'cd "{directory}"; echo "$1" >> order; [ "$1" != flaky ] || [ "$(grep -c flaky order)" = 2 ]'
    step = str(write_script(directory / "step.sh", script))
    outer, inner = (Dagman(name, submit=str(directory)) for name in ("outer", "inner"))
    first = Job("first", step, submit=str(directory), dag=outer, arguments=["one", "two"])
    Job("middle", step, submit=str(directory), dag=inner, arguments="flaky", retry=1)
    last = Job("last", step, submit=str(directory), dag=outer, arguments="last")
    outer.add_subdag(inner.add_parent(first).add_child(last))
    outer.build_submit(fancyname=False, submit_options="-maxjobs 1")
    # The monitor fails on an empty file.
    log = directory / "outer.submit.dagman.out"
    wait_until(lambda: log.exists() and log.stat().st_size > 0, True)
    progress = run_command("pycondor", "monitor", "--time", "0.2", "outer.submit")
    assert "100% Done | 4 done, 0 queued, 0 ready, 0 unready, 0 failed" in progress, progress
    assert_equal((directory / "order").read_text().split(), ["one", "two", "flaky", "flaky", "last"])


def main() -> None:
    with start_pool() as directory:
        assert_equal(get_condor_version() >= (8, 7, 2), True)
        task = write_script(
            directory / "task.sh", f'cd "{directory}"; until [ -e go ]; do sleep 0.1; done; echo "$1" >> words'
        )
        job = Job("greet", str(task), submit=str(directory), log=str(directory), request_memory="64MB", getenv=True)
        job.add_args(["one", "two"]).build_submit(fancyname=False)
        assert_equal(b"Total for query: 2 jobs" in get_queue(getpass.getuser()), True)
        assert_equal(b"Total for query: 0 jobs" in get_queue("nobody"), True)

        (directory / "go").touch()
        run_command("condor_wait", "-wait", str(TIMEOUT_SECONDS - 1), "greet.log")
        assert_equal(sorted((directory / "words").read_text().split()), ["one", "two"])
        check_workflow(directory)


if __name__ == "__main__":
    main()
