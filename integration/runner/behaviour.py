"""Runs the behaviour tests so that one which hangs, crashes or faults the GPU takes no other with it.

The tests are dealt out to a few processes, and each runs its share in turn. So a context is made once
for many tests, and no test's synchronisation spoils another's capture.
"""

import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from .processes import POLL_SECONDS
from .results import Outcome
from .session import AT_ONCE, Command, Session

HANG_SECONDS = 30
# A stuck runtime prints what it waits for before its test is given up.
VARIABLES = {"FENCEWORK_STALL_SECONDS": "20"}
# Only these modules may take managed memory, as `Lab::for_module` ensures.
MANAGED_PREFIX = "managed"

# On one thread, Rust's test harness prints a test's name when it starts, and the verdict when it ends.
PROGRESS = re.compile(r"^test (\S+)(?: - should panic)? \.\.\. ", re.MULTILINE)
VERDICT = re.compile(r"^(ok|FAILED)$", re.MULTILINE)
SKIP = re.compile(r"^SKIPPED (\S+): (.*)$", re.MULTILINE)


def select(session: Session, targets: Sequence[str], modules: tuple[str, ...] = ("",)) -> list[str]:
    """The quick tests on these targets, in the modules whose names start so.

    Tests of managed memory are chosen only if their prefix is given.
    """

    def listed(options: str) -> list[str]:
        finished = session.attempt(Command(f"./behaviour --list --format terse {options} ::cuda"))
        if not finished.has_passed:
            session.checks.append(finished.check)
        return re.findall(r"^(\S+): test$", finished.out, re.MULTILINE)

    slow = set(listed("--ignored"))
    names = [name for name in listed("") if name not in slow]
    names = [name for name in names if name.rpartition("::")[2] in targets and name.startswith(modules)]
    return [name for name in names if MANAGED_PREFIX in modules or not name.startswith(MANAGED_PREFIX)]


def command_line(names: Sequence[str]) -> str:
    assert names, "with no name, the program would run every test"
    return f"./behaviour --test-threads 1 --no-capture --color never --exact {' '.join(names)}"


def run(session: Session, names: Sequence[str], at_once: int = AT_ONCE) -> None:
    shares = [names[first::at_once] for first in range(at_once)]
    with ThreadPoolExecutor(at_once) as pool:
        list(pool.map(lambda share: _run_share(session, share), shares))


def _run_share(session: Session, names: Sequence[str]) -> None:
    while names and not session.is_over():
        started = _run_until_stopped(session, names)
        if not started:
            break
        names = [name for name in names if name not in started]
    for name in names:
        session.record(name, Outcome.TIMED_OUT if session.is_over() else Outcome.FAILED, "it never started")


def _verdicts(out: str) -> dict[str, str | None]:
    """Each test that has started, with the harness's verdict if it has ended.

    Tests after a failed one do not count, since a GPU's fault lasts as long as the process.
    """
    parts = PROGRESS.split(out)[1:]
    verdicts: dict[str, str | None] = {}
    for name, rest in zip(parts[::2], parts[1::2], strict=True):
        verdict = VERDICT.search(rest)
        verdicts[name] = verdict[1] if verdict else None
        if verdicts[name] == "FAILED":
            break
    return verdicts


def _run_until_stopped(session: Session, names: Sequence[str]) -> set[str]:
    """Runs tests in one process until it ends, hangs or fails a test. It records and returns those that count."""
    hang_seconds = HANG_SECONDS * session.patience
    with session.start(Command(command_line(names), VARIABLES)) as process:
        progress = _verdicts("")
        progressed_at = time.monotonic()
        while process.is_running() and time.monotonic() - progressed_at < hang_seconds:
            time.sleep(POLL_SECONDS)
            if (latest := _verdicts(process.out())) != progress:
                progress = latest
                progressed_at = time.monotonic()
            if "FAILED" in progress.values():
                break
        has_ended = process.status is not None
        verdicts = _verdicts(process.out())
        skips = dict(SKIP.findall(process.err()))
        failure = process.failure()
        status = process.status

    hang = "the step's time ran out" if session.is_over() else f"it hung for {hang_seconds:g} seconds"
    for name, verdict in verdicts.items():
        if verdict == "ok":
            session.record(name, Outcome.SKIPPED if name in skips else Outcome.PASSED, skips.get(name, ""))
        elif verdict == "FAILED":
            session.record(name, Outcome.FAILED)
        elif has_ended:
            session.record(name, Outcome.FAILED, f"its process ended with status {status}")
        else:
            session.record(name, Outcome.TIMED_OUT, hang)

    # The process itself may fail though its tests pass: at its exit, or by a complaint of the stand-in's.
    if all(verdict == "ok" for verdict in verdicts.values()):
        if failure:
            session.record(f"the process that began with {names[0]}", Outcome.FAILED, failure)
        elif not has_ended:
            session.record(f"the process that began with {names[0]}", Outcome.TIMED_OUT, hang)
    return set(verdicts)
