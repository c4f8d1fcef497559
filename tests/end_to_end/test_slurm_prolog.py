"""The task prolog, with the variables and files that Slurm gives it. test_schedulers.py has real Slurm."""

import itertools
import shutil
import subprocess

import pytest
from harness import COMMAND, LIBRARY, ROOT

EIGHT_TO_A_CARD = "NodeName=gpu07 Gres=gpu:4,shard:32"


class Node:
    def __init__(self, folder):
        self.folder = folder
        self.pids = itertools.count(100)
        self.prolog = folder / "share/gpuguard/slurm-task-prolog"
        self.prolog.parent.mkdir(parents=True)
        shutil.copy(ROOT / "examples/slurm-task-prolog", self.prolog)
        (folder / "bin").symlink_to(COMMAND.parent)
        self.write("slurm.conf", EIGHT_TO_A_CARD)

    def write(self, name, text):
        (self.folder / name).write_text(text)

    def start(self, launcher=(), arguments=(), job=1, step=None, shards=None, cards=1, **variables):
        """Returns the task's environment. What the prolog prints for the user is left in self.said."""
        from_slurm = {
            "SLURM_CONF": self.folder / "slurm.conf",
            "SLURMD_NODENAME": "gpu07",
            "SLURM_JOB_ID": job,
            "SLURM_STEP_ID": step,
            "SLURM_TASK_PID": next(self.pids),
            "SLURM_LOCALID": 0,
            "SLURM_SHARDS_ON_NODE": shards,
            "SLURM_GPUS_ON_NODE": cards,
        }
        task = dict(launcher) | {name: str(value) for name, value in from_slurm.items() if value is not None}
        task |= variables
        done = subprocess.run([self.prolog, *arguments], env=task, capture_output=True, text=True, timeout=60)
        assert (done.returncode, done.stderr) == (0, "")
        self.said = ""
        for line in done.stdout.splitlines():
            verb, rest = line.split(" ", 1)
            if verb == "export":
                task.update([rest.split("=", 1)])
            elif verb == "unset":
                del task[rest]
            else:
                assert verb == "print"
                self.said += rest
        return task


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


def job_of(task):
    return task.get("GPUGUARD_JOB"), task.get("GPUGUARD_LIMIT")


@pytest.mark.parametrize(
    "nodes",
    [
        EIGHT_TO_A_CARD,
        "NodeName=gpu07 Gres=gpu,shard:8",
        "NodeName=gpu07 Gres=gpu:a100,shard:a100:8",
        "NodeName=gpu07 Gres=gpu:2080ti:2(S:0,1),gpu:t4:2,mps:400,shard:32(S:0-1)",
        "NodeName=gpu07 Gres=gpu:128,shard:1K",
        "NodeName=gpu07 Gres=gpu:128k,shard:1M",
        'nodename = gpu07 CPUs=4\tGRES="gpu:4,shard:32"  # Gres=gpu:1,shard:2\r\n',
        "NodeName=gpu07 CPUs=4 \\\n  Gres=gpu:4,\\\nshard:32\n",
        "NodeName=cpu[1-9000],gpu[01-03,06-09] Gres=gpu,shard:8\nNodeName=gpu[7,10],gpu070 Gres=gpu,shard:2",
        "NodeName=gpu[0-1][5-9] Gres=gpu:4,shard:32\n#NodeName=gpu07 Gres=gpu:1,shard:2",
        "NodeName=DEFAULT Gres=gpu,shard:8\nNodeName=DEFAULT\nNodeName=gpu07\nNodeName=DEFAULT Gres=gpu",
        "NodeName=DEFAULT Gres=gpu:1,shard:2\n" + EIGHT_TO_A_CARD,
        "ClusterName=lab\nInclude slurm.conf\ninclude %c-nodes.conf",
    ],
)
def test_shards_to_a_card_are_read_from_slurm_conf(node, nodes):
    node.write("slurm.conf", nodes)
    node.write("lab-nodes.conf", EIGHT_TO_A_CARD)
    task = node.start(shards=2)
    assert (*job_of(task), task["LD_PRELOAD"], node.said) == ("slurm-1", "0.250000", str(LIBRARY), "")


@pytest.mark.parametrize(
    ("gres", "limit", "is_unequal"),
    [
        ("AutoDetect=nvml\nName=shard Count=32", "0.250000", False),
        ("Name=gpu File=/dev/nvidia[0-3]\nName=shard Count=32 File=/dev/nvidia3", "0.062500", False),
        (
            "Name=shard Count=32 File=/dev/nvidia[0,1]\nName=shard Count=0 File=/dev/nvidia2",
            "0.125000",
            False,
        ),
        ("NodeName=gpu[01-06] Name=shard Count=32 File=/dev/nvidia0", "0.250000", False),
        ("NodeName=gpu[06-07] Name=shard Count=32 File=/dev/nvidia0", "0.062500", False),
        (
            "Name=shard Count=12 File=/dev/nvidia[0-2]\nName=shard Count=20 File=/dev/nvidia3",
            "0.100000",
            True,
        ),
    ],
)
def test_a_cards_own_count_in_gres_conf_comes_first(node, gres, limit, is_unequal):
    node.write("gres.conf", gres)
    assert node.start(shards=2)["GPUGUARD_LIMIT"] == limit
    assert ("unequal" in node.said) == is_unequal


def test_shards_that_do_not_divide_evenly_count_as_on_the_card_with_most(node):
    node.write("slurm.conf", "NodeName=gpu07 Gres=gpu:4,shard:14")
    assert node.start(shards=2)["GPUGUARD_LIMIT"] == "0.500000"
    assert "unequal" in node.said


@pytest.mark.parametrize(
    ("shards", "cards", "limit", "is_a_guess"),
    [
        (16, 2, "1.000000", False),
        (3, 3, "0.125000", False),
        (12, 2, "0.750000", True),
        (8, 4, "0.250000", True),
    ],
)
def test_shards_over_several_cards_are_divided_among_them(node, shards, cards, limit, is_a_guess):
    assert node.start(shards=shards, cards=cards)["GPUGUARD_LIMIT"] == limit
    assert ("does not say how" in node.said) == is_a_guess


def test_the_smallest_share_is_still_a_valid_limit(node):
    node.write("slurm.conf", "NodeName=gpu07 Gres=gpu:1,shard:80G")
    assert node.start(shards=1)["GPUGUARD_LIMIT"] == "0.000001"
    assert node.start(shards=20 << 30)["GPUGUARD_LIMIT"] == "0.250000"


@pytest.mark.parametrize("nodes", [None, "", "NodeName=gpu07 Gres=gpu:4", "NodeName=gpu07 Gres=shard:8"])
def test_a_node_that_the_files_omit_says_so_unless_it_is_given_the_count(node, nodes):
    (node.folder / "slurm.conf").unlink()
    if nodes is not None:
        node.write("slurm.conf", nodes)
    assert job_of(node.start(shards=2)) == (None, None)
    assert "shards set no limit" in node.said
    assert (node.start(arguments=["4"], shards=2)["GPUGUARD_LIMIT"], node.said) == ("0.500000", "")


def test_the_tasks_environment_cannot_break_the_prolog(node):
    node.write("profile", "echo print noise; exit 3")
    variables = {"PATH": "/nowhere", "BASH_ENV": str(node.folder / "profile"), "SHELLOPTS": "errexit:nounset"}
    variables |= {"BASH_FUNC_echo%%": "() { exit 4; }", "IFS": "0", "GPUGUARD_SCOPE": "nonsense"}
    assert (*job_of(node.start(shards=2, **variables)), node.said) == ("slurm-1", "0.250000", "")


def test_a_missing_library_is_reported(node):
    (node.folder / "bin").unlink()
    assert node.start(shards=2)["GPUGUARD_LIMIT"] == "0.250000"
    assert "library was not found" in node.said


def test_a_limit_that_is_replaced_is_reported_by_one_task(node):
    assert node.start(shards=2, GPUGUARD_LIMIT="1G")["GPUGUARD_LIMIT"] == "0.250000"
    assert "replaces GPUGUARD_LIMIT=1G" in node.said
    node.start(shards=2, GPUGUARD_LIMIT="1G", SLURM_LOCALID="1")
    assert node.said == ""


def test_only_steps_with_all_of_the_shards_share_the_jobs_budget(node):
    batch = node.start(shards=4)
    half = node.start(batch, step=0, shards=2)
    assert job_of(half) == ("slurm-1.0", "0.250000")
    assert job_of(node.start(half, step=1, shards=2)) == ("slurm-1.1", "0.250000")
    assert job_of(node.start(half, step=2, shards=4)) == job_of(batch) == ("slurm-1", "0.500000")
    assert node.said == ""


def test_the_shell_that_salloc_starts_on_the_node_is_the_job(node):
    shell = node.start(step=4294967290, shards=4)
    assert job_of(node.start(shell, step=0, shards=4)) == job_of(shell) == ("slurm-1", "0.500000")


def test_a_batch_script_is_not_taken_for_the_step_that_submitted_it(node):
    assert node.start(node.start(step=3), job=2, shards=2)["GPUGUARD_JOB"] == "slurm-2"


def test_a_step_with_no_shards_keeps_its_jobs_limit_but_a_job_that_it_submits_does_not(node):
    batch = node.start(shards=4)
    del batch["SLURM_SHARDS_ON_NODE"]
    step = node.start(batch, step=0)
    assert job_of(step) == ("slurm-1", "0.500000")
    assert job_of(node.start(step, job=2)) == (None, None)


@pytest.mark.parametrize("chosen", [{}, {"GPUGUARD_JOB": "slurm-10", "GPUGUARD_LIMIT": "0.5"}])
def test_a_job_with_whole_cards_keeps_only_what_the_user_chose(node, chosen):
    task = node.start(node.start(node.start(shards=4), step=0, shards=2), job=2, **chosen)
    assert job_of(task) == job_of(chosen)
    assert "SLURM_SHARDS_ON_NODE" not in task


def test_a_second_run_for_the_same_task_changes_nothing(node):
    task = node.start(shards=4)
    assert node.start(task, SLURM_TASK_PID=task["SLURM_TASK_PID"]) == task
