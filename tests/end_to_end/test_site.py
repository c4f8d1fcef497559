"""A site's policy, with /etc/ld.so.preload, in a private mount namespace."""

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from harness import BUILD
from lab import until

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="it acts as other users")

PERSON, COLLEAGUE = 54321, 54322
SECOND_CARD = "GPU-a1b2"


class Site:
    """A machine with gpuguard installed for everyone, two cards, and its own /etc, /dev/shm and ledgers."""

    def __init__(self, folder):
        self.folder, self.running = folder, []
        folder.chmod(0o755)
        for part in "bin", "lib", "examples":
            shutil.copytree(BUILD / part, folder / part, ignore=shutil.ignore_patterns("CMakeFiles"))
        for name, mode in ("etc", 0o755), ("shm", 0o1777):
            (folder / name).mkdir()
            (folder / name).chmod(mode)
        (folder / "etc/ld.so.preload").write_text(f"{folder}/lib/libgpuguard.so\n")
        self.policy("GPUGUARD_LIMIT=2G")
        self.keeper = self.start(["unshare", "--ipc", "sh", "-c", "echo; cat"])
        self.keeper.stdout.readline()

    def start(self, command):
        self.running.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        return self.running[-1]

    def policy(self, text):
        (self.folder / "etc/gpuguard.conf").write_text(text)

    def command(self, uid, *words, **variables):
        simulator = {"LD_LIBRARY_PATH": self.folder / "lib/gpuguard/simulator", "GPUSIM_CARDS": "16G,8G"}
        settings = [f"{name}={value}" for name, value in (simulator | variables).items()]
        steps = [
            ["mount", "--bind", self.folder / "shm", "/dev/shm"],
            ["mount", "-t", "overlay", "none", "-o", f"lowerdir={self.folder}/etc:/etc", "/etc"],
            [
                "exec",
                "setpriv",
                f"--reuid={uid}",
                f"--regid={uid}",
                "--clear-groups",
                "env",
                "-i",
                *settings,
                *words,
            ],
        ]
        line = " && ".join(shlex.join(map(str, step)) for step in steps)
        return ["nsenter", f"--target={self.keeper.pid}", "--ipc", "unshare", "--mount", "sh", "-c", line]

    def run(self, uid, *words, **variables):
        return subprocess.run(self.command(uid, *words, **variables), capture_output=True, text=True)

    def fill(self, uid=PERSON, prefix=(), **variables):
        """The card's size and what a program gets of it, in MiB."""
        out = self.run(uid, *prefix, self.folder / "examples/fill_card", **variables).stdout
        return [int(word) for word in out.split() if word.isdigit()]

    def hold(self, uid=PERSON, prefix=(), **variables):
        holder = self.start(
            self.command(uid, *prefix, self.folder / "examples/fill_card", "--hold", **variables)
        )
        while b"out of memory" not in holder.stdout.readline():
            assert holder.poll() is None


@pytest.fixture
def site():
    with tempfile.TemporaryDirectory() as folder:
        site = Site(Path(folder))
        yield site
        for process in reversed(site.running):
            process.communicate()


def test_it_covers_an_empty_environment_and_a_lower_limit_still_holds(site):
    assert site.fill() == [2048, 1664]
    assert site.fill(GPUGUARD_LIMIT="1G") == [1024, 640]


ESCAPES = [
    {"GPUGUARD_LIMIT": "100%"},
    {"GPUGUARD_JOB": "another"},
    {"GPUGUARD_SCOPE": "process"},
    {"GPUGUARD_STATE_DIR": "/dev/shm/elsewhere"},
    {"GPUGUARD_EXEMPT": PERSON, "USER": "root"},
    {"CUDA_DEVICE_MEMORY_LIMIT": "16g"},
]


def test_the_ceiling_is_on_all_of_one_persons_processes(site):
    site.hold(GPUGUARD_LIMIT="1G")
    assert [site.fill(**variables) for variables in ESCAPES] == [[2048, 768]] * len(ESCAPES)
    assert site.fill(COLLEAGUE) == [2048, 1664]
    err = site.run(PERSON, site.folder / "examples/fill_card").stderr
    assert "(/etc/gpuguard.conf)" in err
    assert "others: pid" in err


def test_it_outlasts_a_logout_that_removes_all_of_an_idle_holders_files_and_segments(site):
    site.hold(GPUGUARD_LIMIT="1G")
    assert site.run(PERSON, "sh", "-c", "ipcrm --all; rm -rf /dev/shm/*").returncode == 0
    assert site.fill() == [2048, 768]


def test_everyone_has_it_under_a_state_folder_that_one_person_made_private(site):
    site.policy("LIMIT=2G\nSTATE_DIR=/dev/shm/site")
    site.run(COLLEAGUE, "mkdir", "-m", "700", "/dev/shm/site")
    site.hold(COLLEAGUE, GPUGUARD_LIMIT="1G")
    site.hold(GPUGUARD_LIMIT="1G")
    assert site.fill() == [2048, 768]


AS_ROOT = ["unshare", "--user", "--map-root-user"]
DISGUISES = [AS_ROOT, AS_ROOT * 2, ["unshare", "--user"], ["unshare", "--user", f"--map-user={COLLEAGUE}"]]


@pytest.mark.parametrize("disguise", DISGUISES, ids=["root", "nested", "nobody", "exempt"])
@pytest.mark.parametrize("is_first", [False, True])
def test_a_user_namespace_changes_neither_the_ceiling_nor_who_shares_it(site, disguise, is_first):
    site.policy(f"LIMIT=2G\nEXEMPT={COLLEAGUE},nobody")
    site.hold(prefix=disguise if is_first else [], GPUGUARD_LIMIT="1G")
    assert site.fill(prefix=[] if is_first else disguise) == [2048, 768]


def test_nor_does_it_take_away_an_exemption_or_roots_ledger(site):
    site.policy(f"LIMIT=2G\nEXEMPT={COLLEAGUE}")
    site.hold(prefix=AS_ROOT, GPUGUARD_LIMIT="1G", GPUSIM_STATE="/dev/shm/cards")
    assert site.fill(COLLEAGUE, AS_ROOT, GPUSIM_STATE="/dev/shm/other")[0] == 16384
    assert site.fill(0, AS_ROOT)[0] == 16384
    site.hold(0, GPUGUARD_LIMIT="2G", GPUGUARD_JOB="roots")
    assert site.fill(0, GPUGUARD_LIMIT="2G", GPUGUARD_JOB="roots") == []


@pytest.mark.parametrize("card", ["GPU-dead", "2"])
def test_an_entry_that_fits_no_card_covers_those_that_have_no_other_and_says_so(site, card):
    site.policy(f"LIMIT={card}=2G,1=4G")
    assert [site.fill(CUDA_VISIBLE_DEVICES=index)[0] for index in "01"] == [2048, 4096]
    assert (
        f"{card}, which is no card of this machine"
        in site.run(PERSON, site.folder / "examples/fill_card").stderr
    )


def test_one_for_a_card_that_is_merely_hidden_does_not(site):
    site.policy(f"LIMIT={SECOND_CARD}=2G")
    result = site.run(PERSON, site.folder / "examples/fill_card", CUDA_VISIBLE_DEVICES=0)
    assert ("has 16384 MiB" in result.stdout, result.stderr) == (True, "")


def test_a_link_to_a_missing_file_is_a_bad_file(site):
    (site.folder / "etc/gpuguard.conf").unlink()
    (site.folder / "etc/gpuguard.conf").symlink_to("/mnt/gone.conf")
    assert "cannot read /etc/gpuguard.conf" in site.run(PERSON, site.folder / "examples/fill_card").stderr


@pytest.mark.parametrize("limit", ["GPUGUARD_LIMIT=2G", "CUDA_DEVICE_MEMORY_LIMIT_0=2048m"])
@pytest.mark.parametrize("uid", [0, PERSON])
def test_a_login_to_a_container_finds_the_limit_in_its_first_processs_environment(site, limit, uid):
    (site.folder / "etc/gpuguard.conf").unlink()
    init = [
        "unshare",
        "--pid",
        "--fork",
        "--mount-proc",
        "--kill-child",
        "env",
        limit,
        "sh",
        "-c",
        "echo; read end",
    ]
    container = site.start(site.command(0, *init))
    container.stdout.readline()
    first = Path(f"/proc/{container.pid}/task/{container.pid}/children").read_text().strip()

    def login(*words):
        simulator = f"LD_LIBRARY_PATH={site.folder}/lib/gpuguard/simulator"
        enter = [
            "nsenter",
            f"--target={first}",
            "--pid",
            "--mount",
            "--ipc",
            f"--setuid={uid}",
            f"--setgid={uid}",
        ]
        return site.start(
            [
                "env",
                "-i",
                *enter,
                "env",
                "-i",
                simulator,
                *words,
                site.folder / "examples/fill_card",
                "--hold",
            ]
        ).stdout

    holder = login(site.folder / "bin/gpuguard", "run", "--limit=1G", "--")
    assert b"640 MiB" in holder.readline() + holder.readline()
    second = login()
    assert [second.readline().split()[-2] for _ in "ab"] == [b"2048", b"768"]


def test_set_cannot_raise_it(site):
    site.hold(GPUGUARD_LIMIT="1G", GPUGUARD_JOB="mine")
    gpuguard = site.folder / "bin/gpuguard"
    assert site.run(PERSON, gpuguard, "set", "mine", "--limit", "8G").returncode == 0
    assert site.run(PERSON, gpuguard, "set", "(site limit)", "--limit", "8G").returncode == 125
    assert site.fill(GPUGUARD_LIMIT="1G", GPUGUARD_JOB="mine") == [2048, 768]


@pytest.mark.parametrize("card", ["1", SECOND_CARD])
def test_reordered_devices_do_not_move_a_cards_limit(site, card):
    site.policy(f"GPUGUARD_LIMIT=4G,{card}=1G")
    assert site.fill(CUDA_VISIBLE_DEVICES="1,0")[0] == 1024
    assert site.fill(CUDA_VISIBLE_DEVICES="0,1")[0] == 4096


def test_root_system_accounts_and_listed_users_are_exempt(site):
    site.policy(f"GPUGUARD_LIMIT=2G\nGPUGUARD_EXEMPT=nobody,{COLLEAGUE}")
    assert [site.fill(uid)[0] for uid in (0, 999, 65534, COLLEAGUE, PERSON)] == [16384] * 4 + [2048]


def test_a_bad_file_stops_cuda_and_nothing_else(site):
    site.policy("# policy\nGPUGUARD_LIMIT=8192\n")
    result = site.run(PERSON, site.folder / "examples/fill_card")
    assert result.returncode == 1
    assert "/etc/gpuguard.conf, line 2: " in result.stderr
    assert (site.run(PERSON, "echo", "hello").stdout, site.fill(0)[0]) == ("hello\n", 16384)


def test_its_other_settings_are_defaults(site):
    site.policy("GPUGUARD_GROWTH=on")
    assert "TF_FORCE_GPU_ALLOW_GROWTH=true" in site.run(PERSON, "env").stdout
    assert "TF_FORCE" not in site.run(PERSON, "env", GPUGUARD_GROWTH="off").stdout


def test_a_setuid_program_ignores_the_environment_and_writes_no_file(site):
    program = site.folder / "examples/fill_card"
    os.chown(program, COLLEAGUE, COLLEAGUE)
    program.chmod(0o4755)
    # It ignores LD_LIBRARY_PATH too, so the simulator is preloaded.
    with open(site.folder / "etc/ld.so.preload", "a") as preloads:
        preloads.writelines(
            f"{site.folder}/lib/gpuguard/simulator/{name}\n" for name in ("libgpusim.so", "libcuda.so.1")
        )
    files = {"GPUGUARD_LOG_FILE": "/dev/shm/log", "GPUGUARD_TRACE": "/dev/shm/trace"}
    assert site.fill(GPUGUARD_LIMIT="1G", **files) == [2048, 1664]
    assert [path.name for path in (site.folder / "shm").iterdir()] == [f"gpusim-cards-{COLLEAGUE}"]
    refused = site.run(PERSON, site.folder / "bin/gpuguard", "run", "--", program)
    assert (refused.returncode, "setuid" in refused.stderr) == (125, True)


def queue_under_the_ceiling(site, uid, limit, *command):
    """On one card, which all users share."""
    flags = "--gpus=1", f"--limit={limit}", "--wait"
    shared = {"GPUSIM_CARDS": "16G", "GPUSIM_STATE": "/dev/shm/cards"}
    return site.start(
        site.command(uid, site.folder / "bin/gpuguard", "run", *flags, "--", *command, **shared)
    )


def test_jobs_queue_for_the_ceiling_and_hold_up_nobody_else(site):
    site.policy("LIMIT=12G")
    hold = "sh", "-c", "echo started; exec cat"
    listing = site.command(PERSON, site.folder / "bin/gpuguard", "ps")
    waiting = lambda: subprocess.check_output(listing, text=True).partition("PLACE")[2].count("7 GiB")  # noqa: E731
    other_job = site.start(
        site.command(
            PERSON,
            site.folder / "examples/fill_card",
            "--hold",
            GPUGUARD_LIMIT="6G",
            GPUSIM_CARDS="16G",
            GPUSIM_STATE="/dev/shm/cards",
        )
    )
    while b"out of memory" not in other_job.stdout.readline():
        pass
    jobs = []
    for count in 1, 2, 3:
        jobs.append(queue_under_the_ceiling(site, PERSON, "7G", *hold))
        until(lambda: waiting() == count)  # noqa: B023
    assert queue_under_the_ceiling(site, COLLEAGUE, "2G", *hold).stdout.readline() == b"started\n"
    for left, (running, following) in enumerate(zip([other_job, *jobs], jobs, strict=False)):
        running.kill()
        assert following.stdout.readline() == b"started\n"
        assert waiting() == 2 - left
