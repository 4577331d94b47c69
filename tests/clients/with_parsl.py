"""Parsl's CondorProvider starts a block of workers, sums on it, and cancels it."""

import os
import shlex

import parsl
from harness import TIMEOUT_SECONDS, assert_equal, start_pool
from parsl.config import Config
from parsl.executors import HighThroughputExecutor
from parsl.jobs.states import JobState
from parsl.providers import CondorProvider


def square(number: int) -> int:
    return number * number


def get_batch_system() -> str:
    import os  # Only the function's own code reaches the worker.

    return os.environ["BATCH_SYSTEM"]


def main() -> None:
    with start_pool():
        provider = CondorProvider(
            cores_per_slot=2, mem_per_slot=1, worker_init=f"export PATH={shlex.quote(os.environ['PATH'])}"
        )
        executor = HighThroughputExecutor(address="127.0.0.1", provider=provider, max_workers_per_node=2)
        with parsl.load(Config(executors=[executor], strategy="none", usage_tracking=0)):
            squares = [parsl.python_app(square)(number) for number in range(100)]
            assert_equal(sum(future.result(TIMEOUT_SECONDS) for future in squares), 328350)
            assert_equal(parsl.python_app(get_batch_system)().result(TIMEOUT_SECONDS), "HTCondor")
            assert_equal([status.state for status in provider.status(["1.0"])], [JobState.RUNNING])
        # Parsl records this only if `condor_rm -forcex` succeeds.
        assert_equal(provider.resources["1.0"]["status"].state, JobState.CANCELLED)


if __name__ == "__main__":
    main()
