"""law's job manager submits jobs, follows them from the queue into the history, and cancels one."""

import os

from harness import assert_equal, run_command, start_pool, wait_until, write_script

JOBS = ["1.0", "1.1", "1.2"]


def main() -> None:
    with start_pool() as directory:
        # law reads this when it is imported.
        os.environ["LAW_HOME"] = str(directory / "law")
        from law.contrib.htcondor import HTCondorJobFileFactory, HTCondorJobManager

        task = write_script(directory / "task.sh", '[ "$1" = stay ] && exec sleep 600; exit "$1"')
        factory = HTCondorJobFileFactory(dir=str(directory / "jobs"), mkdtemp=False, cleanup=False)
        submit_file, _ = factory(executable=str(task), arguments=["0", "3", "stay"], postfix="_0")
        manager = HTCondorJobManager(pool="localhost", scheduler="localhost")
        assert_equal(manager.htcondor_ge_v856, True)
        assert_equal(manager.submit([submit_file]), JOBS)

        def get_outcomes() -> list[tuple[str, int]]:
            return [(job["status"], job["code"]) for _, job in sorted(manager.query(JOBS).items())]

        wait_until(get_outcomes, [("finished", 0), ("failed", 3), ("running", 0)])
        manager.cancel("1.2")
        wait_until(lambda: manager.query("1.2")["status"], "failed")

        # Older releases of law use this command.
        output = run_command("condor_history", "1.1", "-long", "-attributes", "ClusterId,ProcId,JobStatus,ExitCode")
        assert_equal(manager.parse_long_output(output)["1.1"]["code"], 3)


if __name__ == "__main__":
    main()
