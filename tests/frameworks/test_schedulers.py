"""Real Slurm and real Ray, each with a ledger of its own and a network that has only loopback."""

import os
import platform
import shutil
import subprocess

import pytest
from harness import BUILD, CACHE, ROOT, SIMULATOR
from real import PYTHON
from stage import Link, put

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("ip"), reason="it needs root and iproute2"
)

ISOLATED = [
    "unshare",
    "--net",
    "--ipc",
    "--uts",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
    "sh",
    "-c",
]
ON_LOOPBACK = "hostname localhost && ip link set lo up && "
FILL = BUILD / "examples/fill_card"


@pytest.fixture
def prefix(machine):
    subprocess.run(["cmake", "--install", BUILD, "--prefix", machine.folder / "gpuguard"], check=True)
    machine.base["LD_PRELOAD"] = None
    return machine.folder / "gpuguard"


def on_slurm(machine, prefix, script, cards=1, shards=8, **settings):
    """Runs a shell script beside a cluster of one node, and returns the lines that it prints."""
    slurm, here = CACHE / "slurm/usr", machine.folder
    libraries = slurm / f"lib/{platform.machine()}-linux-gnu"
    files = "".join(f"Name=gpu File=/dev/{name}\n" for name in ("null", "zero")[:cards])
    (here / "gres.conf").write_text(f"{files}Name=shard Count={shards}\n")
    (here / "script").write_text(f"set -e\n{script}")
    (here / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
PluginDir={libraries}/slurm-wlm
StateSaveLocation={here}/saved
SlurmdSpoolDir={here}/spool
SlurmctldPidFile={here}/slurmctld.pid
SlurmdPidFile={here}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
GresTypes=gpu,shard
TaskProlog={prefix}/share/gpuguard/slurm-task-prolog
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8 Gres=gpu:{cards},shard:{shards}
PartitionName=all Nodes=localhost Default=YES
PartitionName=other
""")
    for daemon in slurm.glob("sbin/*-wlm"):
        put(here / "names/sbin" / daemon.name.removesuffix("-wlm"), Link(daemon.name))
    # slurmstepd is started with no environment, so its libraries must be where the loader looks.
    steps = f"mount -t overlay none -o lowerdir={here}/names:{slurm}:/usr /usr && mkdir saved spool && "
    # glibc resolves no name at all where loopback has only 127.0.0.1.
    steps += "ip address add 127.0.0.2/8 dev lo && slurmctld && slurmd && "
    steps += "timeout 120 sh script"
    result = machine.run([*ISOLATED, ON_LOOPBACK + steps], SLURM_CONF=here / "slurm.conf", **settings)
    return result.out.splitlines()


def test_slurm_shards_become_a_limit_and_a_job_name(machine, prefix):
    script = f"""
        srun --gres=shard:2048 sh -c 'echo $GPUGUARD_JOB $(($SLURM_SHARDS_ON_NODE)); {FILL}'
        srun sh -c 'echo no $GPUGUARD_LIMIT limit'
        PATH=/nowhere SHELLOPTS=errexit:nounset /usr/bin/srun --gres=shard:4K /usr/bin/printenv GPUGUARD_LIMIT
        srun --export=NONE --gres=shard:8K /usr/bin/printenv GPUGUARD_LIMIT
    """
    assert on_slurm(machine, prefix, script, shards=16384, SINFO_PARTITION="other") == [
        "slurm-1 2048",
        "fill_card: the card has 2048 MiB",
        "fill_card: out of memory after 1664 MiB",
        "no limit",
        "0.250000",
        "0.500000",
    ]


# Each step keeps what it took until the other has filled its share too.
TWO_STEPS = f"""#!/bin/sh
for step in a b; do
  until [ -e done ]; do sleep 0.1; done |
    srun -n1 --exact --gres=shard:2 sh -c 'echo $GPUGUARD_JOB; exec {FILL} --hold' > $step.out &
done
until [ "$(cat a.out b.out | grep -c 'out of memory')" = 2 ]; do sleep 0.1; done
touch done
wait
srun -n1 --gres=shard:4 sh -c 'echo $GPUGUARD_JOB $GPUGUARD_LIMIT' > whole.out
"""


@pytest.mark.parametrize(
    ("launcher", "names"),
    [
        ("sbatch --wait", ["slurm-1.0", "slurm-1.1", "slurm-1"]),
        ("salloc", ["slurm-1", "slurm-1.1", "slurm-1.2"]),
    ],
)
def test_slurm_steps_that_split_a_jobs_shards_each_get_theirs(machine, prefix, launcher, names):
    (machine.folder / "steps").write_text(TWO_STEPS)
    script = f"chmod +x steps; {launcher} -n2 --gres=shard:4 ./steps >&2; sort a.out b.out; cat whole.out"
    assert on_slurm(machine, prefix, script) == [
        *["fill_card: out of memory after 3712 MiB"] * 2,
        *["fill_card: the card has 4096 MiB"] * 2,
        *names[:2],
        f"{names[2]} 0.500000",
    ]


def test_a_slurm_job_that_a_shard_job_submits_gets_what_it_asked_for(machine, prefix):
    (machine.folder / "show").write_text(
        f'#!/bin/sh\necho "name=$GPUGUARD_JOB"; {FILL} 2>&1 | grep "card has"\n'
    )
    (machine.folder / "submit").write_text("""#!/bin/sh
        sbatch -o 2.out --gres=gpu:1 show
        sbatch -o 3.out --gres=shard:4 show
        GPUGUARD_LIMIT=3G sbatch -o 4.out --gres=gpu:1 show
        sbatch -o 5.out --gres=gpu:1 --wrap 'srun sh show'
        sbatch -o 6.out show
        srun true
        srun sbatch -o 7.out --gres=shard:2 show
    """)
    script = """
        sbatch --wait --gres=shard:4 submit >&2
        while squeue --noheader | grep -q .; do sleep 0.2; done
        for job in 2 3 4 5 6 7; do echo $(cat $job.out); done
    """
    lines = on_slurm(machine, prefix, script, cards=2, shards=16, GPUSIM_CARDS="16G,16G")
    assert [(line.split()[0], int(line.split()[-2])) for line in lines] == [
        ("name=", 16384),
        ("name=slurm-3", 8192),
        ("name=", 3072),
        ("name=", 16384),
        ("name=", 16384),
        ("name=slurm-7", 4096),
    ]


def on_ray(machine, prefix, program):
    shutil.copytree(ROOT / "python/gpuguard", prefix, dirs_exist_ok=True)
    (machine.folder / "program.py").write_text(program)
    path = f"{machine.folder}:{ROOT}/tests/support"
    command = [*ISOLATED, f"{ON_LOOPBACK}{PYTHON} program.py"]
    return machine.run(command, PYTHONPATH=path, LD_LIBRARY_PATH=SIMULATOR, RAY_USAGE_STATS_ENABLED=0).out


ACTORS = """
import ray, gpuguard, client
ray.init(num_cpus=3, num_gpus=1, include_dashboard=False,
         object_store_memory=100 << 20, _node_ip_address='127.0.0.1')

class Filler:
    def fill(self):
        client.start()
        while client.allocate(128 << 20) == 0:
            pass
        return client.figures()[1], 128 * len(client.blocks)

options = [gpuguard.ray_options(share, log_level='off') for share in (0.25, 0.25, 0.5)]
actors = [ray.remote(**each)(Filler).remote() for each in options]
print(ray.get([actor.fill.remote() for actor in actors]), len(gpuguard.usage()))
"""


def test_each_ray_actor_gets_its_own_fraction(machine, prefix):
    assert "[(4096, 3712), (4096, 3712), (8192, 7808)] 3" in on_ray(machine, prefix, ACTORS)


NESTED = """
import os, subprocess, sys, ray, gpuguard, client
ray.init(num_cpus=2, num_gpus=2, include_dashboard=False, object_store_memory=100 << 20,
         _node_ip_address='127.0.0.1',
         runtime_env={'worker_process_setup_hook': lambda: os.environ.update(HOOK='ran')})

def size():
    assert client.start() == 0
    return client.figures()[1]

def size_and_pid():
    return size(), os.getpid()

def left_for_a_subprocess():
    size()
    client.allocate(4 << 30)
    code = 'import client; client.start(); print(client.figures()[0])'
    return int(subprocess.check_output([sys.executable, '-c', code]))

class Child:
    def size(self):
        return size()

class Parent:
    def run(self):
        def task(function, **options):
            return ray.get(ray.remote(**options)(function).remote())

        own_limit = {'env_vars': {'GPUGUARD_LIMIT': '0.25'}}
        print('tasks', task(size, num_gpus=1), task(size, num_gpus=0.5), size())
        print('chosen', task(size, num_gpus=1, runtime_env=own_limit))
        print('subprocess', task(left_for_a_subprocess, num_gpus=0.5))
        print('actor', ray.get(ray.remote(num_gpus=0.75)(Child).remote().size.remote()))
        for shares in ((0.25, 1, 0.125), (1, 0.25, 0.5)):
            # Ray reuses a worker only for tasks with the same variables, and need not even then.
            for attempt in range(5):
                alike = {'max_calls': 0, 'runtime_env': {'env_vars': {'SERIES': f'{shares} {attempt}'}}}
                sizes, pids = zip(*(task(size_and_pid, num_gpus=share, **alike) for share in shares))
                if len(set(pids)) == 1:
                    break
            print('reused', *sizes, len(set(pids)))
        print('hook', os.environ.get('HOOK'))

    def report(self):
        import contextlib, io
        with contextlib.redirect_stdout(io.StringIO()) as text:
            self.run()
        return text.getvalue()

print(ray.get(ray.remote(**gpuguard.ray_options(0.25))(Parent).remote().report.remote()))
"""


def test_what_a_ray_actor_starts_is_held_to_its_own_num_gpus(machine, prefix):
    machine.base["GPUSIM_CARDS"] = "16G,16G"
    assert on_ray(machine, prefix, NESTED).strip().splitlines()[-7:] == [
        "tasks 16384 8192 4096",
        "chosen 4096",
        "subprocess 3496",
        "actor 12288",
        "reused 4096 16384 2048 1",
        "reused 16384 4096 8192 1",
        "hook ran",
    ]


BAD_HOOK = """
import ray, gpuguard
ray.init(num_cpus=1, num_gpus=1, include_dashboard=False, object_store_memory=100 << 20,
         _node_ip_address='127.0.0.1', runtime_env={'worker_process_setup_hook': 'missing.hook'})
try:
    ray.get(ray.remote(max_retries=0, **gpuguard.ray_options(0.25))(lambda: 1).remote(), timeout=90)
except ray.exceptions.RayError as error:
    print(type(error).__name__, error)
"""


def test_a_ray_jobs_own_hook_that_fails_still_fails_the_task(machine, prefix):
    assert "missing.hook" in on_ray(machine, prefix, BAD_HOOK)
