"""Small file systems that a test can fill."""

import errno
from pathlib import Path

from network import run_command


class Disk:
    """A tmpfs at `directory`."""

    def __init__(self, directory: Path, size_mib: int) -> None:
        self.directory = directory
        self.filler = directory / "filler"
        directory.mkdir(parents=True)
        run_command("mount", "-t", "tmpfs", "-o", f"size={size_mib}m,mode=755", "none", str(directory))

    def fill(self) -> None:
        with self.filler.open("wb", buffering=0) as filler:
            try:
                while True:
                    filler.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

    def is_full(self) -> bool:
        return self.filler.exists()

    def free(self) -> None:
        self.filler.unlink()

    def unmount(self) -> None:
        run_command("umount", "--lazy", str(self.directory))
