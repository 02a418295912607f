"""What one step runs its programs with."""

import contextlib
import shlex
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from .processes import POLL_SECONDS, Process, interrupted
from .results import Check, Outcome, Results

# So many programs share the GPU where their times do not matter. Each may take 16 GiB of it.
AT_ONCE = 4


@dataclass(frozen=True)
class Command:
    """A program's words, and the variables that it gets beside those of its step."""

    line: str
    variables: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return " ".join([*(f"{name}={value}" for name, value in self.variables.items()), self.line])


@dataclass(frozen=True)
class Finished:
    check: Check
    out: str = ""
    err: str = ""

    @property
    def has_passed(self) -> bool:
        return self.check.outcome is Outcome.PASSED


@dataclass
class Session:
    """Runs programs in the bundle's folder until the step's deadline, and collects the step's checks."""

    folder: Path
    variables: Mapping[str, str]
    results: Results
    deadline: float
    # Every time limit is multiplied by this.
    patience: float
    checks: list[Check] = field(default_factory=list)

    def is_over(self) -> bool:
        return time.monotonic() >= self.deadline or interrupted.is_set()

    def record(self, name: str, outcome: Outcome, reason: str = "") -> None:
        self.checks.append(Check(name, outcome, reason))

    @contextlib.contextmanager
    def start(self, command: Command, seconds: float | None = None) -> Iterator[Process]:
        """Starts a program. When the block ends, it is logged and what is left of it is killed."""
        deadline = self.deadline
        if seconds is not None:
            deadline = min(deadline, time.monotonic() + seconds * self.patience)
        variables = {**self.variables, **command.variables}
        with contextlib.closing(Process(shlex.split(command.line), variables, self.folder, deadline)) as process:
            try:
                yield process
            finally:
                ending = "killed" if process.status is None else f"status {process.status}"
                heading = f"{command} ({ending}, {time.monotonic() - process.started:.1f} s)"
                self.results.log(heading, process.transcript())

    def attempt(self, *commands: Command, seconds: float | None = None) -> Finished:
        """Runs programs together, and stops all of them once one fails. It records no check."""
        name = commands[0].line
        if self.is_over():
            return Finished(Check(name, Outcome.TIMED_OUT, "it never started"))
        with contextlib.ExitStack() as stack:
            processes = [stack.enter_context(self.start(command, seconds)) for command in commands]
            while any(process.is_running() for process in processes):
                if any(process.status not in (None, 0) for process in processes):
                    break
                time.sleep(POLL_SECONDS)
            failures = [failure for process in processes if (failure := process.failure())]
            if failures:
                check = Check(name, Outcome.FAILED, failures[0])
            elif any(process.status is None for process in processes):
                check = Check(name, Outcome.TIMED_OUT, "it was killed")
            else:
                check = Check(name, Outcome.PASSED)
            return Finished(check, processes[0].out(), processes[0].err())

    def run(self, *commands: Command, seconds: float | None = None) -> Finished:
        """As `attempt`, and records how the programs ended as one check."""
        finished = self.attempt(*commands, seconds=seconds)
        self.checks.append(finished.check)
        return finished
