"""Real Slurm and real Ray, each in a network namespace that has only loopback."""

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

ISOLATED = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c"]
ON_LOOPBACK = "hostname localhost && ip link set lo up && "


@pytest.fixture
def prefix(machine):
    subprocess.run(["cmake", "--install", BUILD, "--prefix", machine.folder / "gpuguard"], check=True)
    machine.base["LD_PRELOAD"] = None
    return machine.folder / "gpuguard"


def test_slurm_shards_become_a_limit_and_a_job_name(machine, prefix):
    slurm, here = CACHE / "slurm/usr", machine.folder
    libraries = slurm / f"lib/{platform.machine()}-linux-gnu"
    (here / "gres.conf").write_text("Name=gpu File=/dev/null\nName=shard Count=8\n")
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
GresTypes=gpu,shard
TaskProlog={prefix}/share/gpuguard/slurm-task-prolog
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 Gres=gpu:1,shard:8
PartitionName=all Nodes=localhost Default=YES
""")
    for daemon in slurm.glob("sbin/*-wlm"):
        put(here / "names/sbin" / daemon.name.removesuffix("-wlm"), Link(daemon.name))
    # slurmstepd is started with no environment, so its libraries must be where the loader looks.
    steps = f"mount -t overlay none -o lowerdir={here}/names:{slurm}:/usr /usr && mkdir saved spool && "
    # glibc resolves no name at all where loopback has only 127.0.0.1.
    steps += "ip address add 127.0.0.2/8 dev lo && slurmctld && slurmd && "
    steps += f"timeout 90 srun --gres=shard:2 sh -c 'echo $GPUGUARD_JOB; {BUILD}/examples/fill_card' && "
    steps += "timeout 90 srun sh -c 'echo no $GPUGUARD_LIMIT limit'"
    result = machine.run([*ISOLATED, ON_LOOPBACK + steps], SLURM_CONF=here / "slurm.conf")
    assert result.out.splitlines() == [
        "slurm-1",
        "fill_card: the card has 4096 MiB",
        "fill_card: out of memory after 3712 MiB",
        "no limit",
    ]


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
    shutil.copytree(ROOT / "python/gpuguard", prefix, dirs_exist_ok=True)
    (machine.folder / "actors.py").write_text(ACTORS)
    path = f"{machine.folder}:{ROOT}/tests/support"
    command = [*ISOLATED, f"{ON_LOOPBACK}{PYTHON} actors.py"]
    result = machine.run(command, PYTHONPATH=path, LD_LIBRARY_PATH=SIMULATOR, RAY_USAGE_STATS_ENABLED=0)
    assert "[(4096, 3712), (4096, 3712), (8192, 7808)] 3" in result.out
