"""Whatever happens to the ledger, or to the machine around it, a job still shares one limit."""

import os
import subprocess

import pytest
from harness import COMMAND, MIB, script
from stage import can_stage

pytestmark = pytest.mark.skipif(not can_stage(), reason="no user namespace can use this checkout")

TAKE = "start() or allocate(GIB)"
JOB = {"limit": "2G", "job": "shared"}


@pytest.fixture(autouse=True)
def own_ledger(machine):
    machine.use_own_ledger()


def shell(machine, line):
    return machine.run(["sh", "-c", line], LD_PRELOAD=None).out


def segments(machine):
    header, *rows = (line.split() for line in shell(machine, "cat /proc/sysvipc/shm").splitlines())
    return [dict(zip(header, map(int, row), strict=True)) for row in rows]


def holder(machine, prefix=(), **settings):
    worker = machine.worker(prefix, **(JOB | settings))
    assert worker(TAKE) == 0
    return worker


def try_taking(machine, **settings):
    return int(machine.python(f"print({TAKE})", **(JOB | settings)).out)


def test_a_removed_ledger_still_holds_an_idle_processs_memory_and_a_resize(machine):
    holder(machine, limit="8G")
    machine.gpuguard("set", "shared", "--limit", "2G")
    for _ in range(2):
        shell(machine, "ipcrm --all; rm -rf state")
        assert try_taking(machine, limit="8G") == 2
    assert [(one["used"], one["limit"]) for one in machine.jobs()] == [(1324 * MIB, 2048 * MIB)]


def test_a_resize_outlasts_a_removal_between_two_steps(machine):
    root = machine.worker([COMMAND, "run", "--job=shared", "--limit=8G", "--"])
    root("0")
    machine.gpuguard("set", "shared", "--limit", "2G")
    shell(machine, "ipcrm --all")
    assert (
        root(f"__import__('subprocess').check_output({script('start(); print(figures()[1])')})") == b"2048\n"
    )


@pytest.mark.parametrize(
    "trouble",
    [
        "mount -t tmpfs -o ro none /dev/shm",
        "mount -t tmpfs -o size=4k none /dev/shm && head -c 4096 /dev/zero >/dev/shm/full",
        "touch state",
        "mkdir -m 0 state",
    ],
)
def test_it_needs_no_folder(machine, trouble):
    shell(machine, trouble)
    first = holder(machine)
    assert try_taking(machine) == 2
    assert first.finish() == ""


def test_nor_does_a_strict_umask_or_file_size_limit_matter(machine):
    machine.python("start()", LD_PRELOAD=None)
    strict = ["sh", "-c", 'umask 177; ulimit -f 0; exec "$@"', "sh"]
    holder(machine, strict, job="earlier").finish()
    holder(machine, strict)
    assert try_taking(machine) == 2


def test_a_process_with_no_free_descriptor_joins_and_sees_others_come_and_go(machine):
    machine.python("start()", LD_PRELOAD=None)
    starved = machine.worker(**JOB)
    assert starved("cuda().cuInit(0), card_count('used')") == (0, 0)
    first = holder(machine)
    starved("__import__('resource').setrlimit(7, (3, 3))")
    assert starved(TAKE) == 2
    first.kill()
    assert starved("allocate(GIB)") == 0
    assert try_taking(machine) == 2


def test_nothing_sits_on_the_standard_descriptors(machine):
    code = f"""
        report = os.dup(1)
        os.closerange(0, 3)
        taken = {TAKE}, allocate(GIB)
        os.write(report, repr((taken, [os.open('/dev/null', os.O_RDWR) for _ in range(3)])).encode())
    """
    assert machine.python(code, log_file="log", trace="trace", **JOB).out == "((0, 2), [0, 1, 2])"


@pytest.mark.skipif(os.geteuid() != 0, reason="it changes its uid")
@pytest.mark.parametrize("before", ["cuda().cuInit(0), card_count('used')", "start()"])
def test_a_share_survives_setuid(machine, before):
    machine.prefix = []
    server = machine.worker(**JOB)
    server(f"{before}, os.setuid(65534)")
    first = holder(machine)
    assert server(TAKE) == 2
    first.kill()
    assert server("allocate(GIB)") == 0
    assert try_taking(machine) == 2


CROWD = """
    import sys
    ready, tell = os.pipe()
    for number in range({count}):
        if os.fork() == 0:
            os.environ.update({variables})
            os.write(tell, str(start() or allocate(2 * MIB)).encode()), sys.stdin.read(), os._exit(0)
        print(os.read(ready, 1).decode(), end='')
    print(flush=True)
"""


def crowd(machine, count, variables, **settings):
    command = [*machine.prefix, *script(CROWD.format(count=count, variables=variables))]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        command, env=machine.environment(GPUSIM_CONTEXT="2M", log_level="off", **settings), **pipes
    )


def test_a_job_can_have_1100_processes(machine):
    # The simulator's own count is slow with so many, so each hundred has a card of the same name.
    with crowd(machine, 1103, f"GPUSIM_STATE=f'{machine.folder}/{{number // 100}}'", limit="4400M") as job:
        assert job.stdout.readline() == "0" * 1100 + "222\n"


def test_200_jobs_that_see_8_cards_take_under_a_megabyte(machine):
    with crowd(
        machine, 200, "GPUGUARD_JOB=str(number)", limit="1G", GPUSIM_CARDS=",".join(["16G"] * 8)
    ) as jobs:
        assert jobs.stdout.readline() == "0" * 200 + "\n"
        assert len(machine.jobs()) == 200
        assert sum(segment["rss"] for segment in segments(machine)) < MIB


def test_it_is_private_and_finished_jobs_leave_nothing_else(machine):
    holder(machine, job="killed").kill()
    holder(machine).finish()
    assert [(segment["perms"], segment["nattch"]) for segment in segments(machine)] == [(600, 0)]
    assert machine.jobs() == []


def test_processes_that_find_no_ledger_agree_on_one(machine):
    for _ in range(10):
        workers = [machine.worker(limit="1G", job="racers", GPUSIM_CONTEXT="2M") for _ in range(6)]
        for line in "cuda()._name", "start() or allocate(600 * MIB)":
            for worker in workers:
                worker.send(line)
            answers = [worker.answer() for worker in workers]
        assert sorted(answers) == [0, 2, 2, 2, 2, 2]
        for worker in workers:
            worker.kill()
        shell(machine, "ipcrm --all")


@pytest.mark.parametrize(
    "filler", ["bytes(1 << 18)", "__import__('random').Random(1).randbytes(1 << 18)"], ids=["zeros", "noise"]
)
def test_a_live_process_writes_its_record_again_after_a_stray_write(machine, filler):
    worker = holder(machine)
    [ledger] = [segment["shmid"] for segment in segments(machine) if segment["size"] > 1]
    scribble = f"""
        attach = CDLL(None).shmat
        attach.restype = c_void_p
        ctypes.memmove(attach({ledger}, None, 0), {filler}, 1 << 18)
    """
    machine.python(scribble, LD_PRELOAD=None)
    assert worker("allocate(GIB)") == 2
    assert try_taking(machine) == 2


def test_with_no_segment_to_spare_a_process_goes_by_its_pid(machine):
    holder(machine, job="earlier").finish()
    shell(machine, "echo 1 >/proc/sys/kernel/shmmni")
    first = holder(machine)
    assert try_taking(machine) == 2
    first.kill()
    assert try_taking(machine) == 0


def test_with_no_shared_memory_at_all_a_process_keeps_its_own_limit_and_says_so(machine):
    shell(machine, "echo 4096 >/proc/sys/kernel/shmmax")
    worker = machine.worker(**JOB)
    assert worker(f"{TAKE}, allocate(GIB), free(), allocate(GIB)") == (0, 2, 0, 0)
    assert worker.finish().count("keeps its own limit") == 1


@pytest.mark.parametrize("launch", [[COMMAND, "run", "--"], []], ids=["run", "bare"])
def test_a_child_in_another_ipc_namespace_keeps_the_limit_and_says_that_it_is_alone(machine, launch):
    child = ["sh", "-c", '"$@"; true', "sh", "unshare", "--ipc", *script(f"print({TAKE}, allocate(GIB))")]
    result = machine.run([*launch, *child], limit="2G")
    assert result.words == ["0", "2"]
    assert "another user or IPC namespace" in result.err
