"""gpuguard metrics: what it reports, and the listener under clients that misbehave."""

import os
import re
import socket
from pathlib import Path

import pytest
from harness import COMMAND, GIB, LIBRARY, MIB, free_port
from lab import USERS, as_user, until

REQUEST = b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n"


def values(text, name, labels=""):
    return [
        float(value)
        for found, value in re.findall(rf"^gpuguard_{name}(\{{.*\}})? (\S+)$", text, re.M)
        if labels in found
    ]


def test_cards_the_queue_and_each_jobs_work(lab):
    for job, busy in ("busy", 70), ("idle", 0):
        lab.machine.worker(LD_PRELOAD=LIBRARY, job=job, GPUSIM_BUSY=busy)("start(), allocate(GIB)")
    lab.holder("10G", gpus=2), lab.waiter("8G"), lab.waiter("8G")
    text = lab.machine.gpuguard("metrics").out
    assert values(text, "card_size_bytes") == [16 * GIB] * 2
    assert values(text, "card_used_bytes") == [2648 * MIB, 0]
    assert values(text, "card_claimed_bytes") == [10 * GIB] * 2
    assert values(text, "card_utilization_ratio") == values(text, "utilization_ratio") == [0.7, 0]
    assert values(text, "waiting_jobs") == [2]
    assert 0 < values(text, "longest_wait_seconds")[0] < 60


def test_a_job_whose_pid_nvml_does_not_show_is_not_called_idle(machine):
    machine.base["GPUSIM_TRAITS"] = "host-pids"
    machine.worker(job="train")("start()")
    assert values(machine.gpuguard("metrics").out, "utilization_ratio") == []


def test_an_inner_job_names_the_job_that_counts_it_too(machine):
    machine.worker([COMMAND, "run", "--job=outer", "--", COMMAND, "run", "--job=inner", "--"])("start()")
    text = machine.gpuguard("metrics").out
    assert values(text, "memory_used_bytes") == [300 * MIB] * 2
    assert values(text, "memory_used_bytes", 'within="outer"') == [300 * MIB]


@pytest.mark.skipif(os.geteuid() != 0, reason="it acts as other users")
def test_an_exporter_that_cannot_read_a_users_jobs_says_so(lab):
    lab.use_own_queue()
    lab.machine.worker(as_user(USERS[0]), LD_PRELOAD=LIBRARY, job="train")("start()")
    blind = lab.machine.run([*as_user(USERS[1]), COMMAND, "metrics"])
    assert (values(blind.out, "unreadable_users"), values(blind.out, "memory_used_bytes")) == ([1], [])
    assert f"the jobs of {USERS[0]} are left out" in blind.err
    as_the_unit_runs = [
        word.replace("+dac_override", "+dac_override,+ipc_owner") for word in as_user(USERS[1])
    ]
    seeing = lab.machine.run([*as_the_unit_runs, COMMAND, "metrics"])
    assert (values(seeing.out, "unreadable_users"), values(seeing.out, "memory_used_bytes")) == (
        [0],
        [300 * MIB],
    )


@pytest.fixture
def listener(lab):
    lab.machine.worker(LD_PRELOAD=LIBRARY, job="train")("start()")
    port = free_port()
    process = lab.start(["prlimit", "--nofile=32", COMMAND, "metrics", "--listen", port])
    assert "serving" in process.stderr.readline()
    process.connect = lambda: socket.create_connection(("127.0.0.1", port), timeout=30)
    return process


def scrape(client):
    client.sendall(REQUEST)
    return client.makefile().read()


def wakes_of(process):
    return int(
        re.search(
            r"^voluntary_ctxt_switches:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text(), re.M
        )[1]
    )


def test_at_its_descriptor_limit_it_sleeps_and_still_has_the_jobs(lab, listener):
    first, *idlers = (listener.connect() for _ in range(40))
    until(lambda: len(os.listdir(f"/proc/{listener.pid}/fd")) == 32)
    before = wakes_of(listener)
    until(lambda: wakes_of(listener) > before + 2, seconds=4)
    assert values(scrape(first), "memory_used_bytes", f'user="{lab.user}"') == [300 * MIB]
    for idler in idlers:
        idler.close()
    assert values(scrape(listener.connect()), "memory_used_bytes") == [300 * MIB]


def test_a_client_that_never_reads_costs_it_no_memory(listener):
    scrape(listener.connect())

    def peak_kib():
        return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{listener.pid}/status").read_text())[1])

    before, greedy = peak_kib(), listener.connect()
    with pytest.raises(OSError):
        for _ in range(1000):
            greedy.sendall(REQUEST * 2000)
    assert peak_kib() - before < 2048
