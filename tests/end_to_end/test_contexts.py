"""Workers that make their contexts at the same time."""

import signal
import time

import pytest

JOB = {"job": "shared", "GPUSIM_CONTEXT_MS": 350}
MACHINES = ["", "host-pids", "no-process-list", "no-nvml"]


def start_together(machine, count, **settings):
    """Returns the workers that got a context."""
    workers = [machine.worker(**(JOB | settings)) for _ in range(count)]
    assert [worker("cuda().cuInit(0)") for worker in workers] == [0] * count
    for worker in workers:
        worker.send("start()")
    codes = [worker.answer() for worker in workers]
    assert set(codes) <= {0, 2}
    return [worker for worker, code in zip(workers, codes, strict=True) if code == 0]


@pytest.mark.parametrize("traits", MACHINES)
def test_of_32_exactly_those_that_fit_get_one(machine, traits):
    assert len(start_together(machine, 32, limit="1G", GPUSIM_TRAITS=traits)) == 3
    assert machine.peak() == 900


@pytest.mark.parametrize(("context", "count"), [(100, 10), (600, 1), (900, 1)])
def test_whatever_size_a_context_has(machine, context, count):
    assert len(start_together(machine, 12, limit="1G", GPUSIM_CONTEXT=f"{context}M")) == count
    assert machine.peak() == context * count


def test_only_a_jobs_first_may_pass_the_limit(machine):
    assert len(start_together(machine, 8, limit="100M")) == 1
    assert machine.peak() == 300


def test_those_that_prove_larger_than_the_last_one_and_do_not_fit_are_given_back(machine):
    [small] = start_together(machine, 1, limit="2G", GPUSIM_CONTEXT="100M")
    assert len(start_together(machine, 5, limit="2G", GPUSIM_CONTEXT="900M")) == 2
    assert small("card_count('used')") == 1900


@pytest.mark.parametrize("traits", MACHINES)
def test_each_is_charged_for_its_own_alone(machine, traits):
    workers = start_together(machine, 3, limit="8G", GPUSIM_TRAITS=traits)
    assert [worker("figures()[0]") for worker in workers] == [8192 - 900] * 3


@pytest.mark.parametrize(("limit", "is_learnt"), [("8G", False), ("4800M", True)])
def test_16_that_fit_are_all_under_way_at_once(machine, limit, is_learnt):
    if is_learnt:
        machine.python("start()", limit="1G")
    hanging = {"GPUSIM_FAIL": "cuDevicePrimaryCtxRetain=9999", "GPUSIM_VERBOSE": 1}
    workers = [machine.worker(limit=limit, **JOB, **hanging) for _ in range(16)]
    for worker in workers:
        worker.send("start()")
    assert [worker.process.stderr.readline() for worker in workers] == [
        "gpusim: cuDevicePrimaryCtxRetain hangs\n"
    ] * 16


def test_one_that_waits_for_the_first_measurement_goes_on_when_that_process_dies(machine):
    first = machine.worker(limit="1G", GPUSIM_FAIL="cuDevicePrimaryCtxRetain=9999", GPUSIM_VERBOSE=1, **JOB)
    first.send("start()")
    first.process.stderr.readline()
    second = machine.worker(limit="1G", **JOB)
    assert second("cuda().cuInit(0)") == 0
    second.send("start()")
    first.process.send_signal(signal.SIGKILL)
    assert second.answer() == 0


def test_threads_that_retain_the_primary_context_together_need_room_for_one(machine):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        cuda().cuInit(0)
        print(*ThreadPoolExecutor(4).map(start, [0] * 4), start(), figures()[0])
    """
    assert machine.python(code, limit="400M", **JOB).words == ["0"] * 5 + ["100"]


def test_an_estimate_that_a_neighbour_has_distorted_does_not_reach_other_jobs(machine):
    blind = {"GPUSIM_TRAITS": "no-process-list"}
    neighbour = machine.worker(**blind)
    neighbour("start()")
    first = machine.worker(limit="4G", GPUSIM_CONTEXT_MS=1500, **blind)
    first("cuda().cuInit(0)")
    first.send("start()")
    time.sleep(0.5)
    assert neighbour("allocate(500 * MIB)") == 0
    assert first.answer() == 0
    assert len(start_together(machine, 6, limit="1G", **blind)) == 3
