"""A shared server for the queue's tests: several users, their jobs, and a log of when each ran."""

import os
import pwd
import subprocess
import time
from dataclasses import dataclass

from harness import COMMAND, FIXTURES, script

STAY = FIXTURES / "stay"
USERS = 54331, 54332, 54333
# Holds until its input ends.
HOLD = "sh", "-c", "echo ${CUDA_VISIBLE_DEVICES-all}; exec cat"


def as_user(uid):
    """It may still read the build, wherever that is, and has no other privilege."""
    if uid is None:
        return []
    rights = "--inh-caps=+dac_override", "--ambient-caps=+dac_override"
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *rights]


def queued(limit, *flags, gpus=1):
    return [
        COMMAND,
        "run",
        f"--gpus={gpus}",
        *([f"--limit={limit}"] if limit else []),
        "--wait",
        *flags,
        "--",
    ]


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.01)
    return value


@dataclass
class Event:
    label: str
    what: str
    cards: str
    time: float


class Lab:
    def __init__(self, machine, cards="16G,16G"):
        self.machine, self.processes = machine, []
        machine.base |= {"GPUSIM_CARDS": cards, "LD_PRELOAD": None}
        self.user = pwd.getpwuid(os.geteuid()).pw_name
        self.log = machine.folder / "events"
        self.log.touch()

    def use_own_queue(self):
        """From now on, programs run in an IPC namespace of their own."""
        keeper = self.start(["unshare", "--ipc", *HOLD])
        keeper.stdout.readline()
        self.machine.prefix = ["nsenter", f"--target={keeper.pid}", "--ipc"]

    def start(self, command, uid=None, pipes=None, **settings):
        pipe = subprocess.PIPE
        process = subprocess.Popen(
            [*self.machine.prefix, *as_user(uid), *map(str, command)],
            env=self.machine.environment(**settings),
            cwd=self.machine.folder,
            text=True,
            start_new_session=True,
            **(pipes or {"stdin": pipe, "stdout": pipe, "stderr": pipe}),
        )
        self.processes.append(process)
        return process

    def holder(self, limit, *flags, gpus=1, **more):
        """A job that has its claim, and uses none of it. `cards` are those that it was given."""
        process = self.start([*queued(limit, *flags, gpus=gpus), *HOLD], **more)
        process.cards = process.stdout.readline().strip()
        assert process.cards, process.stderr.read()
        return process

    def waiter(self, limit, *flags, gpus=1, command=HOLD, **more):
        """A job that has said that it waits, in `line`."""
        process = self.start([*queued(limit, *flags, gpus=gpus), *command], **more)
        process.line = process.stderr.readline()
        assert "waiting" in process.line, process.line
        return process

    def outsider(self, mib, card=0):
        process = self.start(
            script(f"start({card}); print(allocate({mib - 300} * MIB), flush=True); input()")
        )
        assert process.stdout.readline() == "0\n"
        return process

    def stay(self, launch, mib, milliseconds, label, **more):
        """A job that fills `mib` of each of its cards, and writes to the log."""
        with self.log.open("a") as log:
            pipes = {"stdout": log, "stderr": subprocess.DEVNULL}
            return self.start([*launch, STAY, mib, milliseconds, label], pipes=pipes, **more)

    def events(self, what):
        lines = (line.split() for line in self.log.read_text().splitlines())
        return sorted(
            (Event(*line[:3], float(line[3])) for line in lines if line[1] == what), key=lambda one: one.time
        )

    def waiting(self):
        return [job for job in self.machine.jobs() if job["state"] == "waiting"]

    def close(self):
        for process in self.processes:
            if process.poll() is None:
                os.killpg(process.pid, 9)
            process.wait()
