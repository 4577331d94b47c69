#!/usr/bin/env python3
"""Times HyperQueue (`pip install hyperqueue`) on `/bin/true` tasks with dependencies, printed as JSON.

HyperQueue listens on every interface, so this is run in a network namespace. The argument is the task count of the layers.
"""

import json
import sys
import time

from hyperqueue import Client, Job
from hyperqueue.cluster import LocalCluster, WorkerConfig
from inside import workflows


def run_workflow(client: Client, workflow: workflows.Workflow) -> float:
    job = Job()
    tasks: list[object] = []
    for parents in workflow:
        tasks.append(job.program(["/bin/true"], stdout=None, stderr=None, deps=[tasks[parent] for parent in parents]))
    started = time.perf_counter()
    client.wait_for_jobs([client.submit(job)])
    return time.perf_counter() - started


with LocalCluster(worker_config=WorkerConfig()) as cluster:
    # Waits for the worker.
    run_workflow(cluster.client(), workflows.build_chain(1))
    chain_seconds = run_workflow(cluster.client(), workflows.build_chain(1000))
    layers_seconds = run_workflow(cluster.client(), workflows.build_layers(int(sys.argv[1])))
print(json.dumps({"long_chain_seconds": chain_seconds, "layers_seconds": layers_seconds}))
