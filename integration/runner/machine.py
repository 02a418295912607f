"""What the machine has, and the variables with which programs run on it."""

import importlib.util
import json
import os
from dataclasses import dataclass
from pathlib import Path

from .session import Command, Session

# These hold for each process. The stand-in checks them, and `integration/src/lab.rs` has the same numbers.
DEVICE_BYTES_MAX = 16 << 30
PINNED_BYTES_MAX = 4 << 30
MANAGED_BYTES_MAX = 256 << 20

TOOLKIT = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
STANDIN_VARIABLE = "CUDA_STANDIN"
IS_STANDIN = STANDIN_VARIABLE in os.environ
# From this version on, NCCL can be told to take several ranks on one GPU.
NCCL_SHARING_VERSION = (2, 30)


@dataclass(frozen=True)
class Machine:
    gpus: int
    # The least that any GPU has free.
    free_bytes: int
    has_virtual_memory: bool
    nccl_version: tuple[int, ...] | None

    def ranks(self, line: str, rendezvous: str) -> list[Command]:
        """The two ranks of a job that meets in this folder. They share a GPU if there is only one."""
        commands = []
        for rank in ("0", "1"):
            variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "FENCEWORK_RENDEZVOUS": rendezvous}
            if self.gpus == 1:
                variables |= self._sharing_variables(rank)
            commands.append(Command(line, variables))
        return commands

    def _sharing_variables(self, rank: str) -> dict[str, str]:
        if self.nccl_version and self.nccl_version >= NCCL_SHARING_VERSION:
            return {"NCCL_MULTI_RANK_GPU_ENABLE": "1"}
        # An older NCCL refuses two ranks on one GPU of one host, so each poses as a host of its own.
        return {
            "NCCL_HOSTID": f"gpu-check-{rank}",
            "NCCL_NET": "Socket",
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_P2P_DISABLE": "1",
            "NCCL_SHM_DISABLE": "1",
        }


def survey(session: Session) -> Machine | None:
    """Asks the driver what the machine has. If that fails, the step has failed."""
    finished = session.attempt(Command("./probe machine"))
    if not finished.has_passed:
        session.checks.append(finished.check)
        return None
    found = json.loads(finished.out)
    session.results.add_probe("machine", found)
    nccl = found["nccl"].get("version")
    return Machine(
        gpus=len(found["gpus"]),
        free_bytes=min(gpu["free_bytes"] for gpu in found["gpus"]),
        has_virtual_memory=all(gpu["attributes"]["virtual_memory"] for gpu in found["gpus"]),
        nccl_version=tuple(map(int, nccl.split("."))) if nccl else None,
    )


def library_path(*, has_toolkit: bool) -> str:
    """NVRTC, cuBLAS and NCCL come with the toolkit or with NVIDIA's wheels, and neither tells the loader."""
    wheels = importlib.util.find_spec("nvidia")
    packages = (wheels.submodule_search_locations or []) if wheels else []
    folders = [os.environ.get("LD_LIBRARY_PATH", "")]
    if has_toolkit:
        folders.append(str(TOOLKIT / "lib64"))
    folders += [str(folder) for package in packages for folder in sorted(Path(package).glob("*/lib"))]
    return ":".join(filter(None, folders))


def variables(*, takes_managed_memory: bool) -> dict[str, str]:
    """The variables of a step's programs. None tunes the driver, so that it behaves as it does for users."""
    found = {
        **os.environ,
        "LD_LIBRARY_PATH": library_path(has_toolkit=True),
        "FENCEWORK_BACKEND": "cuda",
        "TEST_REAL_DRIVER": "1",
    }
    if IS_STANDIN:
        limits = {
            "device_bytes": DEVICE_BYTES_MAX,
            "pinned_bytes": PINNED_BYTES_MAX,
            "managed_bytes": MANAGED_BYTES_MAX if takes_managed_memory else 0,
        }
        found[STANDIN_VARIABLE] = json.dumps({**json.loads(found[STANDIN_VARIABLE]), "limits": limits})
    return found
