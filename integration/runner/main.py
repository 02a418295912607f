"""Reads the command line, and runs the steps that it names."""

import argparse
import math
import resource
import signal
import time
import traceback
from pathlib import Path

from . import machine
from .machine import Machine
from .processes import interrupted
from .results import Outcome, Results, StepResult
from .session import Session
from .steps import STEPS, Step

# A call ends within eight minutes. The last seconds are kept for killing programs and for the summary.
CALL_SECONDS = 475


def parse_options() -> argparse.Namespace:
    table = [f"  {step.name:<10}{step.seconds:4} s {'*' * step.is_default:1} {step.body.__doc__}" for step in STEPS]
    parser = argparse.ArgumentParser(
        description="Tests and measures fencework on this machine's GPUs, for at most eight minutes.",
        epilog="\n".join(
            [
                "Steps run in this order, each within its time. Those with a star are the default.",
                *table,
                "\nThe exit status is 0 if all passed, 1 if something failed, and 3 if something was skipped.",
            ]
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("steps", nargs="*", metavar="STEP", help="run only these steps")
    parser.add_argument("--out", type=Path, default="results", metavar="DIR", help="add the results to this folder")
    parser.add_argument("--patience", type=float, default=1, metavar="N", help="multiply every time limit by N")
    options = parser.parse_intermixed_args()
    if unknown := set(options.steps) - {step.name for step in STEPS}:
        parser.error(f"there is no step {min(unknown)}; --help lists them")
    if not 0 < options.patience < math.inf:
        parser.error("--patience must be a number above zero")
    return options


def run_step(step: Step, session: Session, known: Machine | None) -> Machine | None:
    """Runs one step, and returns what is known of the machine afterwards."""
    # The free memory that bounds managed memory must be that of this moment.
    found = machine.survey(session) if known is None or step.takes_managed_memory else known
    if found is None:
        return None
    if step.needs_virtual_memory and not found.has_virtual_memory:
        session.record(step.name, Outcome.SKIPPED, "a GPU lacks virtual memory, so a program would take all of it")
    else:
        step.body(session, found)
    return found


def main(folder: Path) -> int:
    """Runs the bundle that lies in `folder`, and returns the exit status."""
    options = parse_options()
    call_deadline = time.monotonic() + CALL_SECONDS * options.patience
    try:
        results = Results(options.out.resolve())
    except (OSError, ValueError) as error:
        raise SystemExit(f"run: cannot keep results in {options.out}: {error}") from None
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: interrupted.set())
    # Dumping the core of a program that has mapped a GPU's memory would use up its step's time.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    known = None
    for step in STEPS:
        if not (step.name in options.steps if options.steps else step.is_default):
            continue
        start = time.monotonic()
        deadline = min(call_deadline, start + step.seconds * options.patience)
        variables = machine.variables(takes_managed_memory=step.takes_managed_memory)
        session = Session(folder, variables, results, deadline, options.patience)
        if session.is_over():
            reason = "the run was interrupted" if interrupted.is_set() else "the call's time had run out"
            session.record(step.name, Outcome.TIMED_OUT, reason)
        else:
            try:
                known = run_step(step, session, known)
            except Exception as error:  # noqa: BLE001
                # A program may print something unforeseen, and the later steps are still worth running.
                results.log(f"the runner, in {step.name}", traceback.format_exc())
                session.record("the runner", Outcome.FAILED, repr(error))
        results.add_step(StepResult(step.name, time.monotonic() - start, session.checks))
    return results.conclude()
