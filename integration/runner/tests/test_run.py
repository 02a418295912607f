"""Runs the bundle's `run` as a user does, with shell scripts in the place of the bundle's programs."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

INTEGRATION = Path(__file__).resolve().parents[2]
# It holds a lock for as long as it or its child lives, and says through a pipe that it has started.
HANG = "exec 9>lock; flock 9; sleep 1000 & echo >started; wait"
# It answers as Rust's test harness does. A test's name says how it ends.
BEHAVIOUR = """
case "$*" in
*--list*--ignored*) exit ;;
*--list*) sed 's/$/: test/' names; exit ;;
esac
for name in "$@"; do
    case $name in *::*) printf 'test %s ... ' "$name" ;; *) continue ;; esac
    echo "$name ${CUDA_STANDIN:-}" >>ran
    case $name in *faults*) is_lost=1 ;; esac
    [ -z "$is_lost" ] || { echo FAILED; continue; }
    case $name in
    *hangs*) sleep 1000 ;;
    *crashes*) kill -SEGV $$ ;;
    *fails*) echo FAILED; continue ;;
    *skips*) echo "SKIPPED $name: no reason" >&2 ;;
    *complains*) echo "stand-in violation: too much" >&2 ;;
    esac
    echo ok
done
"""


class RunTest(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)
        shutil.copy(INTEGRATION / "gpu-run", self.folder / "run")
        shutil.copytree(INTEGRATION / "runner", self.folder / "runner")
        os.mkfifo(self.folder / "started")
        for name in ("sharded", "offload", "batch", "service"):
            self.program(name, "")
        self.program("behaviour", BEHAVIOUR)
        self.machine()

    def program(self, name: str, script: str) -> None:
        (self.folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.folder / name).chmod(0o755)

    def machine(self, gpus: int = 1, nccl: str = "2.28.9", free_bytes: int = 1 << 36, virtual_memory: int = 1) -> None:
        gpu = {"free_bytes": free_bytes, "attributes": {"virtual_memory": virtual_memory}}
        self.program("probe", f"echo '{json.dumps({'gpus': [gpu] * gpus, 'nccl': {'version': nccl}})}'")

    def list_tests(self, *names: str) -> None:
        (self.folder / "names").write_text("".join(f"{name}\n" for name in names))

    def start(self, arguments: str) -> subprocess.Popen[bytes]:
        command = [sys.executable, "run", "--out", "out", *arguments.split()]
        variables = {"PATH": os.environ["PATH"], "CUDA_STANDIN": "{}"}
        return subprocess.Popen(command, cwd=self.folder, env=variables, stdout=subprocess.DEVNULL)

    def status(self, arguments: str) -> int:
        return self.start(arguments).wait()

    def read(self, name: str) -> str:
        return (self.folder / name).read_text()

    def wait_until_unlocked(self) -> None:
        with (self.folder / "lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)

    def test_a_hang_or_a_crash_costs_one_test(self) -> None:
        kinds = ["hangs", "crashes", "fails", "skips", *(f"passes_{number}" for number in range(8))]
        self.list_tests(*(f"order::{kind}::cuda" for kind in kinds))
        self.assertEqual(self.status("tests --patience 0.1"), 1)
        summary = self.read("out/summary.txt")
        self.assertIn("8 passed, 1 skipped, 2 failed, 1 timed out", summary)
        self.assertIn("TIMED OUT order::hangs::cuda: it hung for 3 seconds", summary)

    def test_a_fault_that_lasts_for_its_process_costs_one_test(self) -> None:
        self.list_tests("order::faults::cuda", *(f"order::passes_{number}::cuda" for number in range(11)))
        self.assertEqual(self.status("tests"), 1)
        self.assertIn("11 passed, 1 failed", self.read("out/summary.txt"))

    def test_a_skip_is_not_a_pass(self) -> None:
        self.list_tests("order::skips::cuda", "order::passes::cuda")
        self.assertEqual(self.status("tests"), 3)
        self.assertNotIn("gpu-check passed", self.read("out/summary.txt"))

    def test_a_step_without_a_check_fails(self) -> None:
        self.list_tests()
        self.assertEqual(self.status("tests"), 1)

    def test_a_complaint_of_the_stand_in_fails_the_run(self) -> None:
        self.list_tests("order::complains::cuda")
        self.program("batch", "echo 'stand-in violation: too much' >&2")
        self.assertEqual([self.status("tests"), self.status("examples")], [1, 1])

    def test_managed_memory_is_taken_only_when_named_and_last(self) -> None:
        self.list_tests("managed::a::cuda", "order::a::cuda", "order::a::cuda_shared", "groups::a::cuda_staged")
        self.assertEqual([self.status("tests"), self.status("managed staged")], [0, 0])
        runs = [line.split(" ", 1) for line in self.read("ran").splitlines()]
        limits = [(name, json.loads(config)["limits"]["managed_bytes"]) for name, config in runs]
        expected = [("order::a::cuda", 0), ("groups::a::cuda_staged", 0), ("managed::a::cuda", 256 << 20)]
        self.assertEqual(limits, expected)

    def test_a_gpu_that_could_not_keep_the_limits_runs_nothing(self) -> None:
        self.list_tests("managed::a::cuda", "order::a::cuda")
        self.machine(free_bytes=255 << 20)
        self.assertEqual(self.status("managed"), 3)
        self.machine(virtual_memory=0)
        self.assertEqual(self.status("tests"), 3)
        self.assertFalse((self.folder / "ran").exists())

    def test_several_gpus_also_run_the_shared_target(self) -> None:
        self.list_tests("order::a::cuda_shared")
        self.machine(gpus=2)
        self.assertEqual(self.status("tests"), 0)

    def test_a_step_that_overruns_is_killed_with_its_children_and_the_run_goes_on(self) -> None:
        self.program("rank", HANG)
        self.assertEqual(self.status("ranks examples --patience 0.05"), 1)
        self.assertRegex(self.read("out/summary.txt"), r"ranks +TIMED OUT(.|\n)*examples +passed")
        self.wait_until_unlocked()

    def test_a_rank_that_fails_stops_the_other(self) -> None:
        self.program("rank", f'if [ "$RANK" = 0 ]; then cat started; exit 7; else {HANG}; fi')
        self.assertEqual(self.status("ranks --patience 1000"), 1)
        self.assertIn("status 7", self.read("out/summary.txt"))
        self.wait_until_unlocked()

    def test_ranks_share_a_gpu_as_their_nccl_allows(self) -> None:
        self.program("rank", 'env | grep -E "^(NCCL|CUDA_DEVICE)" | sort >"variables-$RANK"')
        sockets = "NCCL_NET=Socket NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1 NCCL_SOCKET_IFNAME=lo"
        for gpus, nccl, expected in [
            (1, "2.28.9", "NCCL_HOSTID=gpu-check-{rank} " + sockets),
            (1, "2.30.0", "NCCL_MULTI_RANK_GPU_ENABLE=1"),
            (2, "2.28.9", ""),
        ]:
            self.machine(gpus, nccl)
            self.assertEqual(self.status("ranks"), 0)
            for rank in (0, 1):
                self.assertEqual(self.read(f"variables-{rank}").split(), expected.format(rank=rank).split())

    def test_a_run_that_is_cut_short_reports_and_leaves_no_process(self) -> None:
        self.list_tests("order::a::cuda")
        self.program("sharded", HANG)
        run = self.start("tests examples managed --patience 1000")
        self.read("started")
        self.assertRegex(self.read("out/summary.txt"), "tests +passed")
        run.terminate()
        self.assertEqual(run.wait(), 1)
        self.assertIn("TIMED OUT managed: the run was interrupted", self.read("out/summary.txt"))
        self.wait_until_unlocked()

    def test_results_stay_small_whatever_is_printed(self) -> None:
        self.program("batch", "yes | head -c 20000000")
        (self.folder / "out").mkdir()
        (self.folder / "out/log.txt").write_bytes(bytes((15 << 20) - 1000))
        self.assertEqual(self.status("examples"), 0)
        sizes = {file.name: file.stat().st_size for file in (self.folder / "out").iterdir()}
        self.assertEqual(sorted(sizes), ["log.txt", "probes.json", "summary.txt"])
        self.assertLess(max(sizes.values()), (15 << 20) + 100)
