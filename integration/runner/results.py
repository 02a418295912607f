"""How checks end, and the files that record it."""

import json
import threading
from collections import Counter
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

FILE_BYTES_MAX = 15 << 20
# So many of a step's checks that did not pass are named in the final lines. The summary names all.
NAMED_CHECKS_MAX = 5


class Outcome(Enum):
    """A step's outcome is that of its checks which comes last here."""

    PASSED = "passed"
    SKIPPED = "SKIPPED"
    FAILED = "FAILED"
    TIMED_OUT = "TIMED OUT"


@dataclass(frozen=True)
class Check:
    name: str
    outcome: Outcome
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.outcome.value} {self.name}: {self.reason}".removesuffix(": ")


@dataclass(frozen=True)
class StepResult:
    name: str
    seconds: float
    checks: list[Check]

    @property
    def outcome(self) -> Outcome:
        outcomes = [check.outcome for check in self.checks]
        return max(outcomes, key=list(Outcome).index, default=Outcome.FAILED)

    def headline(self) -> str:
        counts = Counter(check.outcome for check in self.checks)
        parts = [f"{counts[outcome]} {outcome.value.lower()}" for outcome in Outcome if counts[outcome]]
        return f"{self.name:<12}{self.outcome.value:<10}{self.seconds:6.1f} s   {', '.join(parts) or 'no check ran'}"

    def problems(self) -> list[str]:
        return [f"    {check}" for check in self.checks if check.outcome is not Outcome.PASSED]


class Results:
    """Adds to `summary.txt`, `log.txt` and `probes.json` in one folder, as the run goes."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.steps: list[StepResult] = []
        self._lock = threading.Lock()
        self._probes: dict[str, object] = {}
        if (folder / "probes.json").exists():
            self._probes = json.loads((folder / "probes.json").read_text())

    def log(self, heading: str, output: str = "") -> None:
        self._append("log.txt", f"== {heading}\n{output.rstrip()}\n\n")

    def add_probe(self, name: str, findings: object) -> None:
        self._probes[name] = findings
        # A run that is killed here must not leave half a file for the next one to read.
        partial = self.folder / "probes.json.partial"
        partial.write_text(json.dumps(self._probes, indent=2) + "\n")
        partial.replace(self.folder / "probes.json")

    def add_step(self, step: StepResult) -> None:
        self.steps.append(step)
        self._report([step.headline(), *step.problems()])

    def conclude(self) -> int:
        """Reports every step again in a few lines, and returns the exit status."""
        lines = ["", "All steps of this call:"]
        for step in self.steps:
            problems = step.problems()
            lines += [step.headline(), *problems[:NAMED_CHECKS_MAX]]
            if len(problems) > NAMED_CHECKS_MAX:
                lines.append(f"    and {len(problems) - NAMED_CHECKS_MAX} more")
        outcomes = {step.outcome for step in self.steps}
        if outcomes == {Outcome.PASSED}:
            status, verdict = 0, "gpu-check passed"
        elif outcomes <= {Outcome.PASSED, Outcome.SKIPPED}:
            status, verdict = 3, "gpu-check is incomplete: nothing failed, but something was skipped"
        else:
            status, verdict = 1, "gpu-check FAILED"
        self._report([*lines, f"{verdict}. The results are in {self.folder}", ""])
        return status

    def _report(self, lines: list[str]) -> None:
        text = "".join(f"{line}\n" for line in lines)
        self._append("summary.txt", text)
        print(text, end="", flush=True)

    def _append(self, name: str, text: str) -> None:
        with self._lock, (self.folder / name).open("ab") as file:
            data = text.encode()
            room = FILE_BYTES_MAX - file.tell()
            if len(data) <= room:
                file.write(data)
            elif room >= 0:
                file.write(data[:room] + b"\n[This file is full.]\n")
