"""The steps, in the order in which they run."""

import json
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

from . import behaviour, training
from .machine import IS_STANDIN, MANAGED_BYTES_MAX, TOOLKIT, Machine, library_path
from .results import Outcome
from .session import Command, Session

# One probe or benchmark that hangs leaves the others of its step some time.
PROGRAM_SECONDS = 30
PROBES = ("costs", "footprint", "registering", "mapping", "queue", "capture", "waits")
WORKLOADS = ("chain", "indep", "stencil", "churn", "pingpong", "rtt", "replay")


def versions(session: Session, _machine: Machine) -> None:
    """Versions, device attributes, `fencework doctor` and `hello`."""
    session.run(Command("./fencework doctor"))
    session.run(Command("./hello"))
    session.run(Command("./fencework topo"))
    # It only adds to the log, and some containers refuse it.
    if shutil.which("nvidia-smi") and not IS_STANDIN:
        session.attempt(Command("nvidia-smi"), seconds=5)


def probes(session: Session, _machine: Machine) -> None:
    """Probes of the raw driver, which write probes.json."""
    for name in PROBES:
        finished = session.run(Command(f"./probe {name}"), seconds=PROGRAM_SECONDS)
        if finished.has_passed:
            session.results.add_probe(name, json.loads(finished.out))


def tests(session: Session, machine: Machine) -> None:
    """The behaviour tests on `cuda`, four at a time."""
    # On one GPU, `cuda` already puts all devices on it.
    targets = ["cuda"] if machine.gpus == 1 else ["cuda", "cuda_shared"]
    behaviour.run(session, behaviour.select(session, targets))


def models(session: Session, _machine: Machine) -> None:
    """Exits without `shutdown`, and `train` and GPT-2 against the host, eager and replayed."""
    for way in ("buffer-last", "never-dropped", "exit"):
        session.run(Command(f"./exits {way}"), seconds=15)
    training.compare_with_host(session)


def bench(session: Session, _machine: Machine) -> None:
    """The benchmarks, and how late a completion is seen."""
    # The stand-in's times mean nothing, so it moves few bytes.
    lines = [
        "./completion-bench",
        "./launch-bench",
        "./graph-bench",
        *(f"./workload {workload} 8000 --cuda" for workload in WORKLOADS),
        f"./fencework topo --devices 2 --measure --bytes {'1MiB' if IS_STANDIN else '256MiB'}",
        f"./transfer-bench {'1 9' if IS_STANDIN else '1 16 256'}",
    ]
    for line in lines:
        session.run(Command(line), seconds=PROGRAM_SECONDS)


def ranks(session: Session, machine: Machine) -> None:
    """Two ranks of NCCL, which share the GPU if there is only one."""
    run_two_ranks(session, machine, f"./rank collectives --timeout {40 * session.patience:g}")


def staged(session: Session, _machine: Machine) -> None:
    """The tests of transfers and groups, without peer access."""
    behaviour.run(session, behaviour.select(session, ["cuda_staged"], ("transfer", "group")))


def sanitizer(session: Session, _machine: Machine) -> None:
    """A few tests and `train`, under compute-sanitizer."""
    program = shutil.which("compute-sanitizer", path=os.pathsep.join([*os.get_exec_path(), str(TOOLKIT / "bin")]))
    if program is None or IS_STANDIN:
        session.record("compute-sanitizer", Outcome.SKIPPED, "it is not installed, or this is the stand-in")
        return
    # Some tests make driver calls fail on purpose.
    sanitize = f"{shlex.quote(program)} --error-exitcode 1 --report-api-errors no"
    trial = session.attempt(Command(f"{sanitize} ./hello"), seconds=PROGRAM_SECONDS)
    if "Device not supported" in trial.out + trial.err:
        session.record("compute-sanitizer", Outcome.SKIPPED, "it refuses this device")
        return
    session.checks.append(trial.check)
    session.run(Command(f"{sanitize} ./train --devices 3 --steps 20"))
    for tool, modules in (("racecheck", ("launches::shared_memory",)), ("memcheck", ("launches::", "buffers::"))):
        if names := behaviour.select(session, ["cuda"], modules):
            session.run(Command(f"{sanitize} --tool {tool} {behaviour.command_line(names)}"))
        else:
            session.record(tool, Outcome.FAILED, f"no test's name starts with {modules}")


def pytorch(session: Session, machine: Machine) -> None:
    """The PyTorch example against DistributedDataParallel, on two ranks."""
    # PyTorch must load the libraries of its own wheels, and not the toolkit's.
    session.variables = {**session.variables, "LD_LIBRARY_PATH": library_path(has_toolkit=False)}
    python = shlex.quote(sys.executable)
    trial = Command(f"{python} -c 'import torch; assert torch.cuda.is_available()'")
    if IS_STANDIN or (found := session.attempt(trial)).check.outcome is Outcome.FAILED:
        session.record("PyTorch", Outcome.SKIPPED, "it needs a real GPU, and a CUDA build of torch")
        return
    session.checks.append(found.check)
    with tempfile.TemporaryDirectory() as folder:
        run_two_ranks(session, machine, f"{python} compare.py {shlex.quote(folder)}/store")


def examples(session: Session, _machine: Machine) -> None:
    """The other examples."""
    for program in ("sharded", "offload", "batch", "service"):
        session.run(Command(f"./{program}"), seconds=PROGRAM_SECONDS)


def managed(session: Session, machine: Machine) -> None:
    """The tests of managed memory, alone."""
    # Asking for more managed memory than a GPU has free can hang the GPU itself.
    if machine.free_bytes < MANAGED_BYTES_MAX:
        session.record("managed memory", Outcome.SKIPPED, f"a GPU has only {machine.free_bytes} bytes free")
        return
    behaviour.run(session, behaviour.select(session, ["cuda"], (behaviour.MANAGED_PREFIX,)), at_once=1)


def run_two_ranks(session: Session, machine: Machine, line: str) -> None:
    if machine.nccl_version is None:
        session.record(line, Outcome.SKIPPED, "NCCL is not installed")
        return
    with tempfile.TemporaryDirectory() as rendezvous:
        session.run(*machine.ranks(line, rendezvous))


@dataclass(frozen=True)
class Step:
    body: Callable[[Session, Machine], None]
    seconds: int
    is_default: bool = True
    # Without virtual memory a pool takes its whole capacity at once, which is most of the GPU.
    needs_virtual_memory: bool = True
    takes_managed_memory: bool = False

    @property
    def name(self) -> str:
        return self.body.__name__


STEPS = (
    Step(versions, 30),
    Step(probes, 60, needs_virtual_memory=False),
    Step(tests, 150),
    Step(models, 75),
    Step(bench, 60),
    Step(ranks, 60),
    Step(staged, 45),
    Step(sanitizer, 180, is_default=False),
    Step(pytorch, 120, is_default=False),
    Step(examples, 60, is_default=False),
    Step(managed, 60, is_default=False, takes_managed_memory=True),
)
