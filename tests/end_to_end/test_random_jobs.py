"""Jobs start, nest, resize, stop, die and lose their state at random, and the simulator judges limits."""

import ast
import os
import random
import signal
import socket
import struct
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from harness import COMMAND, script
from stage import can_stage

pytestmark = pytest.mark.skipif(not can_stage(), reason="no user namespace can use this checkout")

CARDS = 2
CONTEXT = 300
SEEDS = range(int(os.environ.get("TEST_SEEDS", 6)))
AGENT = script("""
    import random, socket, subprocess
    def spawn(command, dropped='?'):
        subprocess.Popen(command, env={k: v for k, v in os.environ.items() if not k.startswith(dropped)})
    def churn(card, seed):
        pick = random.Random(seed)
        for _ in range(0 if start(card) else 30):
            free() if blocks and pick.random() < 0.45 else allocate(pick.randint(1, 400) * 2 * MIB)
    def fill(card):
        if start(card):
            return False
        for size in 512, 64, 8, 2:
            while allocate(size * MIB) == 0:
                pass
        return True
    def release():
        while blocks:
            free()
    cuda().cuInit(0)
    link = socket.socket(socket.AF_UNIX)
    link.connect('link')
    for line in link.makefile():
        link.sendall(repr(eval(line)).encode() + b'\\n')
""")


@dataclass(eq=False)
class Job:
    name: str
    limit: int
    card: int
    outer: "Job | None"

    def chain(self):
        return [self, *(self.outer.chain() if self.outer else [])]


@dataclass(eq=False)
class Member:
    link: socket.socket
    job: Job = None
    is_stopped: bool = False
    pid: int = field(init=False)

    def __post_init__(self):
        self.pid = struct.unpack("3i", self.link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        self.link.settimeout(60)
        self.answers = self.link.makefile()

    def send(self, line):
        self.link.sendall(line.encode() + b"\n")

    def __call__(self, line):
        self.send(line)
        return ast.literal_eval(self.answers.readline())

    def await_state(self, *states):
        with suppress(FileNotFoundError, ProcessLookupError):
            while Path(f"/proc/{self.pid}/stat").read_text().rpartition(") ")[2][0] not in states:
                time.sleep(0.001)


class Lab:
    """Each outermost job has a card to itself, so that the card's peak is that job's."""

    def __init__(self, machine, seed):
        self.machine, self.random, self.members = machine, random.Random(seed), []
        machine.use_own_ledger()
        machine.base |= {"GPUSIM_CARDS": ",".join(["64G"] * CARDS), "GPUGUARD_LOG_LEVEL": "off"}
        self.judge = machine.worker(LD_PRELOAD=None)
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(f"/proc/{self.judge('os.getpid()')}/cwd/link")
        self.listener.listen()
        self.listener.settimeout(60)

    def jobs(self):
        return list(dict.fromkeys(job for member in self.members for job in member.job.chain()))

    def running(self):
        return [member for member in self.members if not member.is_stopped]

    def held(self):
        figures = self.judge(
            f"[card_count('listed_for', *one) for one in {[(m.job.card, m.pid) for m in self.members]}]"
        )
        pairs = list(zip(self.members, figures, strict=True))
        return {job: sum(size for member, size in pairs if job in member.job.chain()) for job in self.jobs()}

    def new_limit(self):
        return self.random.randint(200, 2000) * 2

    def welcome(self, job):
        self.members.append(Member(self.listener.accept()[0], job))
        job.name = job.name or self.members[-1]("os.environ['GPUGUARD_JOB']")

    def start(self):
        """A card's job always has the same name, so this joins a live run or follows a finished one."""
        card, limit = self.random.randrange(CARDS), self.new_limit()
        live = [job for job in self.jobs() if job.card == card and not job.outer]
        flags = [] if live else [f"--limit={limit}M"]
        self.machine.worker([COMMAND, "run", f"--job=on-{card}", *flags, "--", *AGENT])
        self.welcome(live[0] if live else Job(f"on-{card}", limit, card, None))

    def nest(self, member):
        if len(member.job.chain()) < 4:
            limit = self.new_limit()
            member(f"spawn({[str(COMMAND), 'run', f'--limit={limit}M', '--', *AGENT]})")
            self.welcome(Job("", limit, member.job.card, member.job))

    def add_child(self, member):
        member(f"spawn({AGENT}, {self.random.choice(['?', 'GPUGUARD_TREE'])!r})")
        self.welcome(member.job)

    def resize(self, member):
        job = self.random.choice(member.job.chain())
        job.limit = self.new_limit()
        self.machine.gpuguard("set", job.name, f"--limit={job.limit}M")

    def stop_or_continue(self, _):
        member = self.random.choice(self.members)
        member.is_stopped = not member.is_stopped
        os.kill(member.pid, signal.SIGSTOP if member.is_stopped else signal.SIGCONT)
        member.await_state(*("T" if member.is_stopped else "RS"))

    def kill(self, member, how=signal.SIGKILL):
        os.kill(member.pid, how)
        member.await_state("Z")
        self.members.remove(member)

    def terminate(self, member):
        self.kill(member, signal.SIGTERM)

    def end(self, member):
        member.send("exit()")
        member.await_state("Z")
        self.members.remove(member)

    def delete_state(self, _):
        self.machine.run(["sh", "-c", "ipcrm --all; rm -rf state"], LD_PRELOAD=None)

    def race(self, victim):
        """All allocate and free at once, and one may be killed meanwhile."""
        for member in self.running():
            member.send(f"churn({member.job.card}, {self.random.random()})")
        if self.random.random() < 0.3:
            time.sleep(self.random.random() / 500)
            self.kill(victim)
        for member in self.running():
            assert member.answers.readline() == "None\n"

    def fill(self, member):
        """No limit may be lower than it should be, either."""
        has_context = member(f"fill({member.job.card})")
        held = self.held()
        assert min(job.limit - held[job] for job in member.job.chain()) < (2 if has_context else CONTEXT)
        self.check()
        member("release()")

    def check(self):
        """A job that was lowered below what it held may keep that, but nothing grows past a limit."""
        for job, size in self.held().items():
            assert size <= max(job.limit, self.before.get(job, 0)), job
        for job, before in self.before.items():
            if not job.outer:
                assert self.judge(f"card_count('restart_peak', {job.card})") <= max(job.limit, before), job

    def step(self):
        self.judge(f"[card_count('restart_peak', card) for card in range({CARDS})]")
        self.before = self.held()
        actions = [self.race] * 5 + [self.fill, self.resize] * 2 + [self.stop_or_continue, self.delete_state]
        actions += [self.kill, self.terminate, self.end] + [self.nest, self.add_child] * 2 * (
            len(self.members) < 8
        )
        if not self.running() or self.random.random() < 0.08:
            print("start")
            self.start()
        else:
            action, member = self.random.choice(actions), self.random.choice(self.running())
            print(action.__name__, member.pid, member.job)
            action(member)
        self.check()


@pytest.mark.parametrize("seed", SEEDS)
def test_every_limit_in_force_holds(machine, seed):
    lab = Lab(machine, seed)
    try:
        for _ in range(200):
            lab.step()
    finally:
        for member in list(lab.members):
            lab.kill(member)
    assert machine.jobs() == []
