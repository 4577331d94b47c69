"""A shared pool of real daemons, each on its own host, set up as docs/admins/deployment.md describes."""

import os
import pwd
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from disks import Disk
from network import Network, run_command

MANAGER = "manager"
SCHEDDS = ["s1", "s2"]
WORKERS = ["w1", "w2", "w3", "w4"]
HOSTS = [MANAGER, *SCHEDDS, *WORKERS]
USERS = ["kuntur-test-ana", "kuntur-test-ben", "kuntur-test-cy"]

LEASE_SECONDS = 10
LICENCES = 3
QUOTA = 6
CEILING = 5

CONFIGURATION = f"""
UID_DOMAIN = pool
FILESYSTEM_DOMAIN = $(FULL_HOSTNAME)
NUM_CPUS = 4
MEMORY = 4096
DISK = 65536
JOB_DEFAULT_LEASE_DURATION = {LEASE_SECONDS}
MATCH_TIMEOUT = {LEASE_SECONDS}
LICENCE_LIMIT = {LICENCES}
GROUP_NAMES = lab
GROUP_QUOTA_lab = {QUOTA}
GROUP_ACCEPT_SURPLUS = false
MAY_CHARGE_lab = {USERS[0]}, {USERS[1]}
"""


def wait_until(description: str, condition: Callable[[], object], timeout: float = 180) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out after {timeout} s waiting for {description}")
        time.sleep(0.1)


class Pool:
    def __init__(self, kuntur: Path, directory: Path, network: Network) -> None:
        self.directory = directory
        self.network = network
        # The test users may be unable to read the build directory.
        self.kuntur = shutil.copy(kuntur, directory / "kuntur")
        self.daemons: dict[str, subprocess.Popen[bytes]] = {}
        self.join_tokens: dict[str, str] = {}
        self.disks: dict[str, Disk] = {}

    def set_up(self) -> None:
        for user in set(USERS) - {account.pw_name for account in pwd.getpwall()}:
            run_command("useradd", "--no-create-home", user)
        for host in HOSTS:
            # Two workers run jobs as their submitters, and two under temporary uids.
            domain = "UID_DOMAIN = elsewhere" if host in WORKERS[2:] else ""
            (self.directory / f"{host}.conf").write_text(f"FULL_HOSTNAME = {host}\n{CONFIGURATION}{domain}\n")
        for host in SCHEDDS:
            self.disks[host] = Disk(self.directory / host, 256)
        for host in WORKERS:
            self.disks[host] = Disk(self.directory / host / "execute", 64)
        self.start(MANAGER)
        wait_until("the manager", lambda: self.try_command(MANAGER, "tokens").returncode == 0)
        for role, hosts in ("schedd", SCHEDDS), ("machine", WORKERS):
            join_token = self.run_checked(MANAGER, "invite", role)
            for host in hosts:
                self.join_tokens[host] = join_token
                self.start(host)
        self.run_checked(MANAGER, "userprio", "-setceiling", USERS[2], str(CEILING))
        wait_until("all hosts to join", self.is_fully_connected)

    def is_fully_connected(self) -> bool:
        machines = self.try_command(MANAGER, "status", "-constraint", "Absent =!= true", "-af", "Machine").stdout
        schedds = self.try_command(MANAGER, "status", "-schedd", "-af", "Name").stdout
        return {*machines.split(), *schedds.split()} == {*WORKERS, *SCHEDDS}

    def build_command(self, host: str, arguments: list[str], user: str | None = None) -> list[str]:
        switch_user = ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups"] if user else []
        variables = [f"KUNTUR_DIR={self.directory / host}", f"KUNTUR_CONFIG={self.directory / host}.conf"]
        return [*self.network.get_command_prefix(host), *switch_user, "env", *variables, str(self.kuntur), *arguments]

    def try_command(self, host: str, *arguments: str, user: str | None = None) -> subprocess.CompletedProcess[str]:
        command = self.build_command(host, list(arguments), user)
        return subprocess.run(command, cwd=self.directory, capture_output=True, text=True, check=False, timeout=120)

    def run_checked(self, host: str, *arguments: str) -> str:
        result = self.try_command(host, *arguments)
        if result.returncode != 0:
            raise RuntimeError(f"kuntur {' '.join(arguments)} failed on {host}: {result.stderr}")
        return result.stdout

    def start(self, host: str) -> None:
        with (self.directory / f"{host}.log").open("a") as log:
            command = self.build_command(host, ["manager", "--no-schedd"] if host == MANAGER else ["join"])
            variables = {**os.environ, "KUNTUR_JOIN": self.join_tokens.get(host, "")}
            self.daemons[host] = subprocess.Popen(command, cwd="/", env=variables, stdout=subprocess.DEVNULL, stderr=log)

    def kill(self, host: str) -> None:
        daemon = self.daemons.pop(host)
        if daemon.poll() is not None:
            raise RuntimeError(f"the daemon on {host} exited unexpectedly with code {daemon.returncode}")
        daemon.kill()
        daemon.wait()

    def stop(self) -> list[int]:
        """Stops the daemons, and returns their exit codes."""
        for daemon in self.daemons.values():
            daemon.terminate()
        codes = [daemon.wait(timeout=60) for daemon in self.daemons.values()]
        self.daemons.clear()
        return codes
