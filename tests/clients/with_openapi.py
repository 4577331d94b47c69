"""Each daemon's OpenAPI description is valid, and real calls of all its public routes conform to it."""

import json
import os
import socket
import ssl
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path
from typing import Any

from harness import assert_equal, run_command, start_pool, wait_until
from jsonschema import Draft202012Validator
from openapi_spec_validator import validate

BINARY = str(Path(sys.argv[-1]).resolve())


class Daemon:
    def __init__(self, connection: HTTPConnection, token: str) -> None:
        self.connection, self.token = connection, token
        self.document = json.loads(self.send("GET", "/openapi.json", None)[2])
        self.operations = {path: next(iter(item.items())) for path, item in self.document["paths"].items()}
        self.called_paths: set[str] = set()

    def send(self, method: str, path: str, body: str | None) -> tuple[int, str, str]:
        self.connection.request(method, path, body, {"Authorization": f"Bearer {self.token}"})
        response = self.connection.getresponse()
        result = response.status, response.getheader("Content-Type", "").split(";")[0], response.read().decode()
        self.connection.close()
        return result

    def validate_value(self, value: object, schema: dict[str, Any]) -> None:
        Draft202012Validator({**schema, "components": self.document["components"]}).validate(value)

    def call(self, path: str, request: object = None, status: int = 200) -> Any:
        method, operation = self.operations[path]
        if method == "post" and status == 200:
            self.validate_value(request, operation["requestBody"]["content"]["application/json"]["schema"])
        actual_status, media_type, text = self.send(
            method.upper(), path, json.dumps(request) if method == "post" else None
        )
        assert actual_status == status, f"{path} gave {actual_status}: {text}"
        response = operation["responses"][str(status)]
        if "$ref" in response:
            response = self.document["components"]["responses"][response["$ref"].split("/")[-1]]
        body = json.loads(text) if media_type == "application/json" else text
        self.validate_value(body, response["content"][media_type]["schema"])
        if status == 200:
            self.called_paths.add(path)
        return body

    def check_all_routes(self) -> None:
        validate(self.document)
        for path in ["/openapi.json", "/metrics", "/health"]:
            self.call(path)
        public = {path for path, (_, operation) in self.operations.items() if not operation.get("x-internal")}
        assert_equal(public - self.called_paths, set())
        for path, (method, _) in self.operations.items():
            assert self.send(method.upper(), path, "?")[0] not in (404, 405), f"there is no {method} {path}"


def check_job_routes(schedd: Daemon, directory: Path) -> None:
    text = "shell = echo $ENV(WORD); exec sleep 600\noutput = out\nshould_transfer_files = YES\nrequest_disk = 1M\n"
    text += "queue\nrequirements = false\nqueue"
    queued = schedd.call("/jobs/submit", {"folder": str(directory), "text": text, "environment": {"WORD": "hello"}})
    assert_equal((queued["cluster"], queued["jobs"]), (1, 2))
    for invalid_request, reason in [
        ({"folder": "here", "text": text}, "absolute path"),
        ({"folder": "/", "text": "executable = a\nqueue\nexecutable = b\nqueue"}, "text:4: a second executable"),
        ({"folder": "/", "txt": text}, "unknown field"),
    ]:
        assert reason in schedd.call("/jobs/submit", invalid_request, 400)
    wait_until(lambda: schedd.call("/clusters/watch", {"cluster": 1})["waiting"], "NoSlotMatches")
    wait_until(lambda: [job.get("NumJobStarts") for job in schedd.call("/jobs", {})], [1, 0])
    assert_equal(schedd.call("/jobs", {"selection": {"constraint": "false"}}), [])
    tail = {"job": {"cluster": 1, "proc": 0}, "stream": "Out", "span": {"most": 100}}
    wait_until(lambda: bytes(schedd.call("/jobs/tail", tail)["bytes"]), b"hello\n")

    schedd.call("/clusters/return", {"cluster": schedd.call("/clusters/new")["cluster"]})
    assert_equal(schedd.call("/clusters/new")["cluster"], 2)
    ad = {"Cmd": '"/bin/true"', "Iwd": '"/"', "JobStatus": "5"}
    schedd.call("/clusters/submit", {"clusters": [{"id": 2, "ad": ad, "jobs": [{}]}]})
    schedd.call("/jobs/act", {"selection": {"pick": [{"Cluster": 2}]}, "action": {"Remove": {}}}, 400)
    assert_equal(schedd.call("/jobs/act", {"selection": {}, "action": {"Remove": {}}})["changed"], 3)
    wait_until(lambda: [job["JobStatus"] for job in schedd.call("/history", {})], [3, 3, 3])


def check_pool_routes(negotiator: Daemon) -> None:
    slot = negotiator.call("/slots", {"constraint": "PartitionableSlot", "attributes": ["Name"]})[0]["Name"]
    for command in [{"Drain": {"haste": "Fast", "resume": False}}, "CancelDrain"]:
        negotiator.call("/machines/order", {"name": slot, "order": command})
    negotiator.call("/accounts/edit", {"submitter": "ana", "edit": {"Factor": 7}})
    assert 7 in [account["PriorityFactor"] for account in negotiator.call("/accounts", {})]
    for path in ["/groups", "/limits", "/negotiator", "/schedds", "/reconfig"]:
        negotiator.call(path)


def check_machine_access(negotiator: Daemon) -> None:
    run_shell(f"KUNTUR_DIR=shared '{BINARY}' invite machine idle | KUNTUR_DIR=idle '{BINARY}' join --no-start")
    machine = copy(negotiator)
    machine.token = json.loads(Path("idle/machine.token").read_text())["token"]
    machine_paths = {path for path, (_, operation) in machine.operations.items() if operation.get("x-own-machine")}
    assert_equal(machine_paths, {"/slots", "/machines/order", "/reconfig"})
    assert_equal(machine.call("/slots", {}), [])
    assert "idle is not connected" in machine.call("/reconfig", None, 400)
    machine.call("/accounts", {}, 403)


def check_token_routes(negotiator: Daemon) -> None:
    negotiator.call("/schedds/locate", {})
    negotiator.call("/tokens/invite", {"role": "User", "name": "ana", "open_for": 60, "lifetime": 60})
    assert "ana" in [token.get("Name") for token in negotiator.call("/tokens")]
    assert_equal(len(negotiator.call("/tokens/revoke", {"which": "ana"})), 1)


def run_shell(command: str) -> str:
    return subprocess.run(command, shell=True, capture_output=True, text=True, check=False).stdout


@contextmanager
def start_daemon(daemon: str, status_flags: str) -> Iterator[None]:
    command = [BINARY, daemon, "--config", "shared.conf", "--log-level", "warn"]
    with subprocess.Popen(command, env={**os.environ, "KUNTUR_DIR": "shared"}, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: bool(run_shell(f"KUNTUR_DIR=shared condor_status {status_flags} -af Name")), True)
            yield
        finally:
            process.terminate()


@contextmanager
def start_shared_pool() -> Iterator[Daemon]:
    """Yields the negotiator with an admin token. A personal pool has no tokens to manage."""
    with (
        socket.create_server(("127.0.0.1", 0)) as first_socket,
        socket.create_server(("127.0.0.1", 0)) as second_socket,
    ):
        port, schedd_port = first_socket.getsockname()[1], second_socket.getsockname()[1]
    ports = f"NEGOTIATOR_PORT = {port}\nSCHEDD_PORT = {schedd_port}"
    Path("shared.conf").write_text(f"NETWORK_HOSTNAME = 127.0.0.1\n{ports}\nGROUP_NAMES = lab\nSEAT_LIMIT = 1\n")
    # A startd that is root needs its directory to be accessible to the users that jobs run as.
    Path.cwd().chmod(0o755)
    with start_daemon("manager", "-schedd"), start_daemon("startd", ""):
        run_shell(f"KUNTUR_DIR=shared '{BINARY}' invite admin chief | KUNTUR_DIR=chief '{BINARY}' join")
        tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls_context.load_verify_locations("shared/authority.pem")
        token = json.loads(Path("chief/admin.token").read_text())["token"]
        yield Daemon(HTTPSConnection("127.0.0.1", port, context=tls_context), token)


def main() -> None:
    with start_pool() as directory:
        schedd = Daemon(HTTPConnection(Path("pool/schedd.lock").read_text()), run_command(BINARY, "pass").strip())
        check_job_routes(schedd, directory)
        schedd.check_all_routes()
        schedd.token = "nonsense"
        schedd.call("/jobs", {}, 401)
        with start_shared_pool() as negotiator:
            check_pool_routes(negotiator)
            check_machine_access(negotiator)
            check_token_routes(negotiator)
            negotiator.check_all_routes()


if __name__ == "__main__":
    main()
