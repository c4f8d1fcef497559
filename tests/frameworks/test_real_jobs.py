"""A job under real torchrun, and its metrics in a real Prometheus."""

import json
import subprocess
import time
import urllib.request

import pytest
from harness import CACHE, COMMAND, FIXTURES, GIB, free_port
from real import framework

PROMETHEUS = CACHE / "prometheus/usr/bin"

WORKER = """
import os, time, torch, client
rank, held = os.environ['RANK'], []
def meet(step):
    open(f'{step}{rank}', 'w').close()
    while not all(os.path.exists(f'{step}{other}') for other in '01'):
        time.sleep(0.01)
torch.cuda.mem_get_info()
meet('started')
try:
    while True:
        held.append(torch.empty(64 << 20, dtype=torch.uint8, device='cuda'))
        time.sleep(0.005)
except torch.OutOfMemoryError:
    meet('full')
    os.write(1, f"{64 * len(held)} {client.card_count('peak')}\\n".encode())
"""


def test_two_torchrun_workers_on_one_card_share_one_limit(machine):
    (machine.folder / "worker.py").write_text(WORKER)
    arguments = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "worker.py"]
    result = framework(machine, f"from torch.distributed.run import main; main({arguments})", limit="4G")
    first, _, second, peak = map(int, result.words)
    assert min(first, second) > 0
    assert first + second == (4096 - 2 * 300) // 64 * 64
    assert peak <= 4096


def test_promtool_accepts_the_metrics(machine):
    for name, limit in ('odd "name"\n\\ \udcff', "1G"), ("unlimited", None):
        machine.worker(job=name, limit=limit)("start()")
    for limit in "1G", "2G":  # two jobs with one label
        machine.worker(scope="user", limit=limit)("start()")
    text = machine.gpuguard("metrics").out
    assert text.count("gpuguard_memory_used_bytes{") == 3
    subprocess.run([PROMETHEUS / "promtool", "check", "metrics"], input=text, text=True, check=True)


def test_prometheus_scrapes_the_listener_on_loopback(machine):
    machine.worker(job="train", limit="2G")("start()")
    ours, theirs = free_port(), free_port()
    scrape = {
        "job_name": "gpuguard",
        "honor_labels": True,
        "static_configs": [{"targets": [f"127.0.0.1:{ours}"]}],
    }
    config = machine.folder / "prometheus.yml"
    config.write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [scrape]}))
    listener = subprocess.Popen([COMMAND, "metrics", "--listen", str(ours)], env=machine.environment())
    flags = [f"--config.file={config}", f"--web.listen-address=127.0.0.1:{theirs}"]
    server = subprocess.Popen([PROMETHEUS / "prometheus", *flags], cwd=machine.folder)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        samples = []
        for _ in range(120):
            time.sleep(0.5)
            try:
                reply = direct.open(
                    f"http://127.0.0.1:{theirs}/api/v1/query?query=gpuguard_memory_limit_bytes"
                )
            except OSError:
                continue
            if samples := json.load(reply)["data"]["result"]:
                break
        assert [(sample["metric"]["job"], int(sample["value"][1])) for sample in samples] == [
            ("train", 2 * GIB)
        ]
        with open("/proc/net/tcp") as sockets:
            assert f"0100007F:{ours:04X} 00000000:0000 0A" in sockets.read()
    finally:
        for process in listener, server:
            process.kill()
            process.wait()


GO_LAUNCHER = """
package main
import ("os"; "os/exec")
func main() {
    var children []*exec.Cmd
    for range 3 {
        child := exec.Command(os.Args[1], os.Args[2:]...)
        child.Start()
        children = append(children, child)
    }
    for _, child := range children { child.Wait() }
}
"""


@pytest.mark.parametrize("linking", ["internal", "external"], ids=["static", "preloaded"])
def test_a_go_programs_children_are_one_job(machine, linking):
    (machine.folder / "launcher.go").write_text(GO_LAUNCHER)
    build = [CACHE / "go/bin/go", "build", f"-ldflags=-linkmode={linking}", "launcher.go"]
    machine.run(
        build,
        LD_PRELOAD=None,
        GOCACHE=CACHE / "go/built",
        GOTOOLCHAIN="local",
        CC="cc",
        CGO_ENABLED=int(linking == "external"),
    )
    machine.run(["./launcher", FIXTURES / "take", "1200", "500"], limit="2G")
    assert 1500 <= machine.peak() <= 2048
