"""Trains the examples' models on the GPU, and compares their losses with those on the host."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from .results import Outcome
from .session import AT_ONCE, Command, Finished, Session

TRAIN = "./train --json --steps 60"
GPT2 = "./gpt2 tiny/text.txt --json --model tiny --length 12 --rate 0.01 --steps 6"
ON_HOST = {"FENCEWORK_BACKEND": "host"}


@dataclass(frozen=True)
class Comparison:
    """A run whose last loss may differ from another's by `gap`."""

    command: Command
    reference: Command
    gap: float


def comparisons() -> list[Comparison]:
    found = []
    for devices in (1, 2, 3, 8):
        eager = Command(f"{TRAIN} --devices {devices}")
        found.append(Comparison(eager, Command(TRAIN, ON_HOST), 0.001))
        found.append(Comparison(Command(f"{eager.line} --graph"), eager, 0))
    for line, gap in ((GPT2, 0.001), (f"{GPT2} --bf16", 0.02)):
        for mode in ("data", "zero", "pipeline"):
            eager = Command(f"{line} --devices 2 --mode {mode}")
            found.append(Comparison(eager, Command(line, ON_HOST), gap))
            found.append(Comparison(Command(f"{eager.line} --graph"), Command(line, ON_HOST), gap))
    return found


def last_loss(finished: Finished) -> float:
    summary = json.loads(finished.out.splitlines()[-1])
    loss = summary["last_loss"] if "last_loss" in summary else summary["losses"][-1]
    # JSON has no NaN, so the programs print null for it.
    return float("nan" if loss is None else loss)


def compare_with_host(session: Session) -> None:
    pairs = comparisons()
    commands = {str(command): command for pair in pairs for command in (pair.reference, pair.command)}
    with ThreadPoolExecutor(AT_ONCE) as pool:
        runs = dict(zip(commands, pool.map(session.run, commands.values()), strict=True))
    for pair in pairs:
        run = runs[str(pair.command)]
        reference = runs[str(pair.reference)]
        # A run that has failed is recorded already.
        if run.has_passed and reference.has_passed:
            loss = last_loss(run)
            expected = last_loss(reference)
            outcome = Outcome.PASSED if abs(loss - expected) <= pair.gap else Outcome.FAILED
            session.record(f"the loss of {pair.command}", outcome, f"{loss}, and {expected} for {pair.reference}")
