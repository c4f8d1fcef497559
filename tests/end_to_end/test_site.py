"""A site's policy, with /etc/ld.so.preload, in a private mount namespace."""

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from harness import BUILD

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="it acts as other users")

PERSON, COLLEAGUE = 54321, 54322
SECOND_CARD = "GPU-a1b2"


class Site:
    """A machine with gpuguard installed for everyone, two cards, and its own /etc and /dev/shm."""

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
        return ["unshare", "--mount", "sh", "-c", " && ".join(shlex.join(map(str, step)) for step in steps)]

    def run(self, uid, *words, **variables):
        return subprocess.run(self.command(uid, *words, **variables), capture_output=True, text=True)

    def fill(self, uid=PERSON, **variables):
        """The card's size and what a program gets of it, in MiB."""
        out = self.run(uid, self.folder / "examples/fill_card", **variables).stdout
        return [int(word) for word in out.split() if word.isdigit()]

    def hold(self, **variables):
        command = self.command(PERSON, self.folder / "examples/fill_card", "--hold", **variables)
        self.running.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        while b"out of memory" not in self.running[-1].stdout.readline():
            assert self.running[-1].poll() is None


@pytest.fixture
def site():
    with tempfile.TemporaryDirectory() as folder:
        site = Site(Path(folder))
        yield site
        for process in site.running:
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
