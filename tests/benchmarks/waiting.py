"""Times the queue: a sweep against its ideal, and what a long queue costs while it waits and as it moves."""

import os
import statistics
import time
from pathlib import Path

from harness import Machine
from lab import USERS, Lab, queued, until


def sweep(lab, jobs, seconds):
    """Six jobs of 5 GiB fit the two cards at once."""
    began = time.monotonic()
    started = [lab.stay(queued("5G"), 5120, int(seconds * 1000), n) for n in range(jobs)]
    assert not any(job.wait() for job in started)
    took, ideal = time.monotonic() - began, jobs / 6 * seconds
    print(f"{jobs} jobs of {seconds} s: {took:.2f} s, {took / ideal - 1:.1%} over the ideal")


def cpu_seconds(processes):
    return sum(int(Path(f"/proc/{one.pid}/schedstat").read_text().split()[0]) for one in processes) / 1e9


def long_queue(lab, length, users=(None,)):
    """A hand-over lasts from the kill of one job until the next has its memory."""
    lab.machine.base["GPUSIM_CARDS"] = "16G"
    hand_overs = 20
    began = time.monotonic()
    jobs = {
        str(n): lab.stay(queued("10G"), 10240, 10**6, n, uid=users[n % len(users)])
        for n in range(1 + length + hand_overs)
    }
    until(lambda: time.sleep(0.5) or len(lab.waiting()) == len(jobs) - 1, seconds=300)
    joining = (time.monotonic() - began) / len(jobs)
    time.sleep(2)
    before = cpu_seconds(jobs.values())
    time.sleep(8)
    idle = (cpu_seconds(jobs.values()) - before) / 8
    gaps = []
    for done in range(1, 1 + hand_overs):
        running, killed_at = jobs[lab.events("start")[-1].label], time.monotonic()
        os.kill(running.pid, 9)
        time.sleep(0.15)
        until(lambda: len(lab.events("start")) > done)  # noqa: B023
        gaps.append((lab.events("start")[-1].time - killed_at) * 1000)
    print(
        f"{length:,} waiters of {len(users)} user(s): {idle:.2%} of a core in all; "
        f"a hand-over takes {statistics.median(gaps):.1f} ms, "
        f"and at most {max(gaps):.1f} ms; each took {joining * 1000:.1f} ms to join"
    )


def print_queue_figures(folder):
    print()
    cases = (sweep, 24, 1), (sweep, 120, 0.5), (long_queue, 100), (long_queue, 1000)
    if os.geteuid() == 0:
        cases += ((long_queue, 1000, range(USERS[0], USERS[0] + 20)),)
    for number, (case, *sizes) in enumerate(cases):
        (place := folder / f"queue{number}").mkdir()
        lab = Lab(Machine(place))
        try:
            case(lab, *sizes)
        finally:
            lab.close()
