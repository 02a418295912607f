"""Starts programs so that neither they nor their children outlive their time."""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

POLL_SECONDS = 0.02
# Of a longer output, only the start and the end are read, or logged.
READ_BYTES_MAX = 8 << 20
LOGGED_BYTES_MAX = 128 << 10
# The stand-in starts each violation that it prints with these words.
COMPLAINT = b"stand-in violation: "

# Once it is set, every running program is killed and no further one starts.
interrupted = threading.Event()


class Process:
    """A program in a process group of its own. Closing it kills that group."""

    def __init__(self, command: Sequence[str], variables: Mapping[str, str], folder: Path, deadline: float) -> None:
        self.command = command
        self.started = time.monotonic()
        self._deadline = deadline
        self._out = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._err = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        # `timeout` kills the group even if this runner has been killed before. To it, zero means never.
        limit = f"{max(deadline - self.started, 0) + 0.5:.1f}"
        self._child = subprocess.Popen(
            ["timeout", "--signal=KILL", limit, *command],
            cwd=folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=self._out,
            stderr=self._err,
            start_new_session=True,
        )

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()
        self._out.close()
        self._err.close()

    @property
    def status(self) -> int | None:
        """Its exit status, which is negative for a signal, and `None` if it has not ended by itself."""
        status = self._child.poll()
        return None if status == -signal.SIGKILL and self.is_overdue() else status

    def is_overdue(self) -> bool:
        return time.monotonic() >= self._deadline or interrupted.is_set()

    def is_running(self) -> bool:
        """Whether it is worth waiting for."""
        return self.status is None and not self.is_overdue()

    def out(self) -> str:
        return _excerpt(self._out, READ_BYTES_MAX)

    def err(self) -> str:
        return _excerpt(self._err, READ_BYTES_MAX)

    def transcript(self) -> str:
        """Both outputs, for the log."""
        return "\n".join(_excerpt(file, LOGGED_BYTES_MAX) for file in (self._out, self._err)).strip()

    def failure(self) -> str | None:
        """Why it has failed, if it has."""
        # The program shares this file's position, but it only ever appends.
        with open(self._err.fileno(), "rb", closefd=False) as err:
            err.seek(0)
            complaint = next((line for line in err if COMPLAINT in line), None)
        if complaint is not None:
            return complaint.decode(errors="replace").strip()
        status = self.status
        if status is None or status == 0:
            return None
        return f"it ended with status {status}" if status > 0 else f"it ended by signal {-status}"


def _excerpt(file: IO[bytes], bytes_max: int) -> str:
    size = os.fstat(file.fileno()).st_size
    if size <= bytes_max:
        data = os.pread(file.fileno(), size, 0)
    else:
        half = bytes_max // 2
        start = os.pread(file.fileno(), half, 0)
        end = os.pread(file.fileno(), half, size - half)
        data = start + f"\n[{size - bytes_max} bytes are left out.]\n".encode() + end
    return data.decode(errors="replace")
