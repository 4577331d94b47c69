"""dask-jobqueue's HTCondorCluster starts two workers, sums on them, and removes them."""

import os

from dask_jobqueue import HTCondorCluster
from distributed import Client
from harness import TIMEOUT_SECONDS, assert_equal, run_command, start_pool, wait_until

LOOPBACK = "127.0.0.1"


def main() -> None:
    with start_pool() as directory:
        cluster = HTCondorCluster(
            cores=1,
            memory="1 GB",
            disk="100 MB",
            log_directory=str(directory / "logs"),
            death_timeout=TIMEOUT_SECONDS,
            scheduler_options={"host": LOOPBACK, "dashboard": False, "dashboard_address": f"{LOOPBACK}:0"},
            worker_extra_args=["--host", LOOPBACK, "--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"],
        )
        with cluster, Client(cluster) as client:
            cluster.scale(jobs=2)
            client.wait_for_workers(2, timeout=TIMEOUT_SECONDS)
            assert_equal(client.submit(sum, client.map(pow, range(100), [2] * 100)).result(TIMEOUT_SECONDS), 328350)
            assert_equal(list(client.run(os.getenv, "BATCH_SYSTEM").values()), ["HTCondor"] * 2)
            wait_until(lambda: run_command("condor_q", "-run", "-af", "RequestMemory"), "953\n953\n")
            streamed = directory / "logs/worker-1.0.err"
            wait_until(lambda: streamed.exists() and "Start worker" in streamed.read_text(), True)


if __name__ == "__main__":
    main()
