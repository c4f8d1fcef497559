"""GPUGUARD_WAIT: a program joins the queue at its first context on a card."""

import signal

import pytest
from harness import COMMAND, LIBRARY, script
from lab import STAY, until
from stage import can_stage, healthy, staged

WAITER = {"limit": "10G", "wait": "1m", "LD_PRELOAD": LIBRARY}


def waiting_worker(machine, line="start()", **settings):
    worker = machine.worker(**(WAITER | settings))
    worker.send(line)
    worker.line = worker.process.stderr.readline()
    assert "waiting" in worker.line
    return worker


def test_a_job_waits_until_the_card_has_its_limit_free(machine):
    neighbour = machine.worker()
    neighbour("start(), allocate(8 * GIB)")
    waiter = waiting_worker(machine)
    assert "waiting up to 60 s for 10 GiB on GPU 0, in place 1 of 1" in waiter.line
    assert neighbour("card_count('used'), free()") == (8492, 0)
    assert waiter.answer() == 0


def test_waiting_jobs_do_not_all_rush_in_and_a_timeout_names_the_cause(machine):
    waiters = [machine.worker(limit="6G", wait="2s") for _ in range(6)]
    for waiter in waiters:
        waiter.send("start()")
    codes = [waiter.answer() for waiter in waiters]
    assert sorted(codes) == [0, 0, 2, 2, 2, 2]
    log = waiters[codes.index(2)].finish()
    assert "GPUGUARD_WAIT ran out before 6 GiB was free: GPU 0 has room for 4 GiB; pid " in log
    assert log.count("has claimed 6 GiB") == 2


@pytest.mark.parametrize("first_waits", ["1m", None])
def test_a_jobs_second_process_does_not_wait_for_its_first(machine, first_waits):
    assert machine.worker(job="one", limit="10G", wait=first_waits)("start(), allocate(8 * GIB)") == (0, 0)
    assert machine.python("print(start())", job="one", **WAITER).err == ""


def test_processes_of_one_job_that_wait_together_are_one_entry_and_one_claim(lab):
    running = lab.holder("10G", CUDA_VISIBLE_DEVICES=0)
    workers = [waiting_worker(lab.machine, job="one") for _ in range(3)]
    assert [job["job"] for job in lab.waiting()] == ["one"]
    running.kill()
    assert [worker.answer() for worker in workers] == [0, 0, 0]
    assert lab.holder("6G", CUDA_VISIBLE_DEVICES=0)


def test_it_is_the_same_queue_as_the_commands(lab):
    lab.machine.base["GPUSIM_CARDS"] = "16G"
    running = lab.holder("10G")
    bare = waiting_worker(lab.machine, wait="forever")
    command = lab.waiter("10G")
    running.kill()
    assert bare.answer() == 0
    assert [job["pid"] for job in lab.waiting()] == [command.pid]
    bare.kill()
    assert command.stdout.readline() == "0\n"


def test_the_claim_of_a_run_that_waited_lasts_between_its_steps(lab):
    lab.machine.base["GPUSIM_CARDS"] = "16G"
    job = lab.start(
        [COMMAND, "run", "--limit=10G", "--wait", "--", "sh", "-c", f"{STAY} 400 0 >&2; echo; cat"]
    )
    job.stdout.readline()
    waiter = lab.waiter("10G")
    job.stdin.close()
    assert waiter.stdout.readline() == "0\n"


def test_a_named_job_that_was_killed_waits_when_it_starts_again(lab):
    first = lab.machine.worker(job="train", **WAITER)
    assert first("start(), allocate(GIB)") == (0, 0)
    first.kill()
    lab.outsider(10240)
    waiting_worker(lab.machine, job="train")


@pytest.mark.parametrize("place", [1, 2])
def test_ctrl_c_ends_a_waiting_python_at_once(lab, place):
    lab.outsider(10240)
    for _ in range(1, place):
        waiting_worker(lab.machine)
    python = lab.start(script("[start() for _ in range(3)]"), **(WAITER | {"wait": "forever"}))
    assert "waiting" in python.stderr.readline()
    python.send_signal(signal.SIGINT)
    assert python.wait(30) == -signal.SIGINT
    assert "KeyboardInterrupt" in python.stderr.read()
    assert len(lab.waiting()) == place - 1


def test_other_signals_reach_their_handlers_and_do_not_end_the_wait(lab):
    outsider = lab.outsider(10240)
    code = """
        import signal
        signal.signal(signal.SIGALRM, lambda *_: None), signal.signal(signal.SIGHUP, signal.SIG_IGN)
        os.set_blocking(1, False), signal.set_wakeup_fd(1, warn_on_full_buffer=False)
        signal.setitimer(signal.ITIMER_REAL, 0.2, 0.01)
        code = start()
        signal.setitimer(signal.ITIMER_REAL, 0)
        new = [one.path for one in os.scandir('/proc/self/fd') if 'pidfd' in os.readlink(one.path)]
        print('.', code, signal.pthread_sigmask(signal.SIG_BLOCK, []), new)
    """
    python = lab.start(script(code), **WAITER)
    assert "waiting" in python.stderr.readline()
    python.send_signal(signal.SIGHUP)
    assert python.stdout.read(3) == chr(signal.SIGALRM) * 3
    outsider.kill()
    assert python.stdout.read().split()[-3:] == ["0", "set()", "[]"]


def cross(lab, taken):
    """Two jobs that each have one card, and then ask for the other's."""
    older, younger = (lab.machine.worker(**WAITER) for _ in range(2))
    assert (
        older(f"start(0), allocate({taken} * GIB)") == younger(f"start(1), allocate({taken} * GIB)") == (0, 0)
    )
    older.send("start(1) or allocate(9 * GIB)")
    until(lab.waiting)
    younger.send("start(0) or allocate(9 * GIB)")
    return older, younger


def test_of_two_jobs_that_take_cards_in_opposite_order_the_younger_yields(lab):
    older, younger = cross(lab, taken=1)
    assert older.answer() == 0
    older.finish()
    assert younger.answer() == 0
    assert lab.machine.gpuguard("run", "--gpus=1", "--limit=7G", "true", status=125)


def test_if_neither_can_yield_enough_the_younger_fails_and_says_why(lab):
    older, younger = cross(lab, taken=9)
    assert younger.answer() == 2
    assert "--gpus takes a job's cards all at once" in younger.finish()
    assert older.answer() == 0


def test_a_job_that_has_one_card_gets_its_next_before_those_who_wait_for_its_end(lab):
    job = lab.machine.worker(**WAITER)
    assert job("start(0)") == 0
    lab.waiter("10G", gpus=2)
    assert job("start(1)") == 0


@pytest.mark.skipif(not can_stage(), reason="no user namespace can use this checkout")
@pytest.mark.parametrize(("available", "code"), [(5_000_000, "0"), (900_000, "2")])
def test_on_a_jetson_reclaimable_cache_counts_as_free(machine, available, code):
    files = healthy() | {"/proc/meminfo": f"MemFree: 200000 kB\nMemAvailable: {available} kB\n"}
    command = staged(machine.folder, files, script("print(start())"))
    assert machine.run(command, limit="4G", wait="0.2s", GPUSIM_TRAITS="integrated,no-nvml").words == [code]
