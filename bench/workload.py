"""A seeded, synthetic month for 10,000 cores, in the Standard Workload Format."""

import random
import statistics
from collections.abc import Iterator

MONTH_SECONDS = 30 * 86_400
MEAN_RUN_SECONDS = 3 * 3600
BUSY_CORES = 8500
# Maps a core count to the percentage of jobs that request it.
JOB_SIZES = {1: 50, 2: 8, 4: 10, 8: 10, 16: 8, 50: 8, 100: 3, 200: 2, 800: 1}


def generate_lines() -> Iterator[str]:
    rng, sizes = random.Random(1), [size for size, count in JOB_SIZES.items() for _ in range(count)]
    rate, time, job_number = BUSY_CORES / (statistics.mean(sizes) * MEAN_RUN_SECONDS), 0.0, 0
    while time < MONTH_SECONDS:
        time, job_number = time + rng.expovariate(rate), job_number + 1
        run_seconds, cores = int(rng.expovariate(1 / MEAN_RUN_SECONDS)) + 1, rng.choice(sizes)
        user, limit = int(rng.paretovariate(0.7)) % 40, int(run_seconds * rng.uniform(1, 3)) + 60
        yield f"{job_number} {int(time)} -1 {run_seconds} {cores} -1 -1 {cores} {limit} -1 1 {user} {user % 4} -1 -1 -1 -1 -1\n"
