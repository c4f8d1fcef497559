"""Random users queue, stop and kill random jobs. No job is refused within its limit, and every one ends."""

import os
import random
import signal
import time

import pytest
from harness import LIBRARY
from lab import USERS, queued

SEEDS = range(int(os.environ.get("TEST_SEEDS", "3")))


def start_any(lab, chance, label):
    mib, gpus = chance.choice([1024, 2048, 4096, 5120, 7168, 8192, 15360, 16384]), chance.choice([1, 1, 1, 2])
    more = {"uid": chance.choice(USERS) if os.geteuid() == 0 else None}
    more["CUDA_VISIBLE_DEVICES"] = chance.choice([None, "2,0", "1,2"])
    launch = queued(f"{mib}M", gpus=gpus)
    way = chance.randrange(4)
    if way == 0:
        launch = []
        more |= {
            "LD_PRELOAD": LIBRARY,
            "limit": f"{mib}M",
            "wait": "forever",
            "CUDA_VISIBLE_DEVICES": chance.randrange(3),
        }
    if way == 1:
        launch += ["sh", "-c", '"$@" && sleep 0.02 && "$@"', "sh"]
    return lab.stay(launch, mib, chance.randrange(80), label, **more)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_admitted_job_is_refused_and_every_job_ends(lab, seed):
    lab.machine.base |= {"GPUSIM_CARDS": "16G,16G,16G", "GPUSIM_CONTEXT_MS": seed % 2 * 20}
    chance, jobs, stopped, killed = random.Random(seed), [], [], set()
    for step in range(250):
        live = [job for job in jobs if job.poll() is None]
        action = chance.choices(["start", "kill", "stop", "continue"], [6, 1, 1, 2])[0]
        if action == "start" and len(live) < 40:
            jobs.append(start_any(lab, chance, step))
        elif action == "kill" and live:
            killed.add(job := chance.choice(live))
            os.killpg(job.pid, signal.SIGKILL)
        elif action == "stop" and live:
            stopped.append(chance.choice(live))
            os.killpg(stopped[-1].pid, signal.SIGSTOP)
        elif action == "continue" and stopped and (job := stopped.pop(0)).poll() is None:
            os.killpg(job.pid, signal.SIGCONT)
        time.sleep(chance.random() / 50)
    for job in stopped:
        if job.poll() is None:
            os.killpg(job.pid, signal.SIGCONT)
    assert {job.wait(120) for job in jobs if job not in killed} == {0}
    assert lab.events("refused") == []
    assert len(lab.events("end")) > 20
