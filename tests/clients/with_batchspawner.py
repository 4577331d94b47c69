"""batchspawner's CondorSpawner submits a job, sees it wait and then run, finds its host, and stops it.

No hub runs, and the job is a script in place of a notebook server.
"""

import asyncio
import getpass
from types import SimpleNamespace

from batchspawner import CondorSpawner
from batchspawner.batchspawner import JobStatus
from harness import assert_equal, run_command, start_pool, wait_until, write_script
from jupyterhub.objects import Hub


def main() -> None:
    with start_pool() as directory, asyncio.Runner() as runner:
        home = directory / "home"
        home.mkdir()
        server = write_script(directory / "server", 'echo "$JUPYTERHUB_USER in $PWD"; exec sleep 600')
        name = getpass.getuser()
        spawner = CondorSpawner(
            user=SimpleNamespace(name=name, escaped_name=name, url=f"/user/{name}/"),
            hub=Hub(ip="127.0.0.1"),
            env_keep=["PATH", "KUNTUR_DIR"],
            exec_prefix="",
            batchspawner_singleuser_cmd=str(server),
            req_homedir=str(home),
            req_memory="256",
            req_nprocs="1",
            req_options="requirements = MY.Go =?= true",
        )
        assert_equal(runner.run(spawner.submit_batch_script()), "1")
        assert_equal(runner.run(spawner.query_job_status()), JobStatus.PENDING)

        run_command("condor_qedit", "1", "Go", "true")
        wait_until(lambda: runner.run(spawner.query_job_status()), JobStatus.RUNNING)
        assert_equal(spawner.state_gethost(), "localhost")
        output = home / ".jupyterhub.condor.out"
        wait_until(lambda: output.exists() and output.read_text(), f"{name} in {home}\n")

        runner.run(spawner.stop())
        wait_until(lambda: runner.run(spawner.poll()), 1)


if __name__ == "__main__":
    main()
