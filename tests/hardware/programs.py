"""Real programs on a real GPU, judged by an unguarded NVML reader. With no argument, lists the cases."""

import ctypes
import importlib.util
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from harness import GIB, MIB, Machine, script

LIMIT = 4 * GIB
TOLERANCE = max(LIMIT // 100, 32 * MIB)
SKIPPED = 77


def used_on_card():
    nvml, device, memory = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p(), (ctypes.c_uint64 * 3)()
    assert nvml.nvmlInit_v2() == 0
    assert nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(device)) == 0
    assert nvml.nvmlDeviceGetMemoryInfo(device, memory) == 0
    return memory[2]


def watch(machine, module, code, **settings):
    """Runs the code, and returns the card's use once it has finished, with its log."""
    if not importlib.util.find_spec(module):
        sys.exit(SKIPPED)
    baseline = used_on_card()
    log = machine.folder / "log"
    environment = machine.environment(**({"limit": LIMIT, "log_file": log} | settings))
    command = script(f"import {module}\n{code}\nprint('finished', flush=True); input()")
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as program:
        assert "finished\n" in program.stdout, "the program failed"
        time.sleep(0.1)
        used = used_on_card() - baseline
        program.communicate("\n")
    return used, log.read_text() if log.exists() else ""


def filling(make, error):
    return f"""
held = []
for size in 256 * MIB, 20 * MIB, 2 * MIB:
    try:
        while True:
            held.append({make})
    except {error}:
        pass
"""


def expect_full(used):
    print(f"fact: {sys.argv[1]} ends {(used - LIMIT) / MIB:+.0f} MiB from its limit")
    assert LIMIT * 0.95 <= used <= LIMIT + TOLERANCE


def pytorch(allocator, machine):
    code = f"assert torch.cuda.get_device_properties(0).total_memory == {LIMIT}\n"
    code += "x = torch.rand(8, 3, 64, 64, device='cuda'); torch.nn.Conv2d(3, 8, 3).cuda()(x).sum().item()\n"
    code += filling("torch.empty(size, dtype=torch.uint8, device='cuda')", "torch.cuda.OutOfMemoryError")
    expect_full(watch(machine, "torch", code, PYTORCH_CUDA_ALLOC_CONF=allocator)[0])


def pytorch_graph_capture(allocator, machine):
    code = """
import time
x, graph = torch.ones(1 << 20, device='cuda'), torch.cuda.CUDAGraph()
(x * 2).sum().item()
with torch.cuda.graph(graph):
    time.sleep(0.2)
    y = (x.repeat(64) * 2).sum()
graph.replay()
assert y.item() == 2 << 26
"""
    used, log = watch(machine, "torch", code, PYTORCH_CUDA_ALLOC_CONF=allocator)
    assert used <= LIMIT
    assert log == ""


def runtime_contexts(machine):
    _, log = watch(machine, "torch", "torch.empty(1, device='cuda')", log_level="debug")
    route = "through the hooks" if "cuDevicePrimaryCtxRetain" in log else "unseen"
    print(f"fact: the CUDA runtime makes its primary context {route}")
    assert "cuMemAlloc(" in log


def nccl(machine):
    code = f"""
torch.distributed.init_process_group('nccl', init_method='file://{machine.folder}/meet', rank=0, world_size=1)
ones = torch.ones(1 << 20, device='cuda')
torch.distributed.all_reduce(ones)
assert ones.sum().item() == 1 << 20
"""
    assert watch(machine, "torch", code, NCCL_SOCKET_IFNAME="lo")[1] == ""


def cupy(machine):
    expect_full(
        watch(machine, "cupy", filling("cupy.empty(size, 'u1')", "cupy.cuda.memory.OutOfMemoryError"))[0]
    )


def jax(machine):
    code = "x = jax.numpy.ones(4).block_until_ready(); assert jax.default_backend() == 'gpu'"
    assert LIMIT * 0.75 <= watch(machine, "jax", code)[0] <= LIMIT + TOLERANCE
    assert watch(machine, "jax", code, growth="on")[0] < 1.5 * GIB


def provoked(cause, code, machine, **settings):
    """Shows our cause beside what the driver's own log says."""
    driver_log = machine.folder / "driver.log"
    result = machine.python(code, log_format="json", CUDA_LOG_FILE=driver_log, status=None, **settings)
    found = [event["cause"] for event in result.events("diagnosis")]
    theirs = driver_log.read_text().splitlines()[:2] if driver_log.exists() else []
    print(f"fact: gpuguard says {found[:1]}; CUDA_LOG_FILE says {theirs or 'nothing'}")
    assert found[:1] == [cause], result.err


LOW_ULIMIT = "import resource; resource.setrlimit(resource.RLIMIT_AS, (GIB, GIB)); start()"
FULL_CARD = """
ready, tell = os.pipe()
if os.fork():
    start()
    for size in GIB, 16 * MIB:
        while allocate(size) == 0:
            pass
    os.write(tell, b'.'), os.wait()
else:
    os.read(ready, 1), start()
"""


def one_job(machine):
    baseline = used_on_card()
    workers = [machine.worker(limit=LIMIT, job="pair") for _ in range(2)]
    try:
        assert [worker("start()") for worker in workers] == [0, 0]
        while any([worker("allocate(32 * MIB)") == 0 for worker in workers]):
            pass
        expect_full(used_on_card() - baseline)
        workers[0].kill()
        assert workers[1]("allocate(GIB)") == 0
    finally:
        for worker in workers:
            worker.kill()


CASES = {
    "one_job": one_job,
    "bad_visible_devices": partial(provoked, "cvd-hides-all", "start()", CUDA_VISIBLE_DEVICES="/gpu:0"),
    "fork_after_init": partial(provoked, "fork-after-init", "start(); os.wait() if os.fork() else start()"),
    "low_ulimit": partial(provoked, "address-space-limit", LOW_ULIMIT),
    "full_card": partial(provoked, "other-process-memory", FULL_CARD),
    "pytorch": partial(pytorch, "backend:native"),
    "pytorch_expandable": partial(pytorch, "expandable_segments:True"),
    "pytorch_async": partial(pytorch, "backend:cudaMallocAsync"),
    "pytorch_graph": partial(pytorch_graph_capture, "backend:native"),
    "pytorch_graph_async": partial(pytorch_graph_capture, "backend:cudaMallocAsync"),
    "runtime_contexts": runtime_contexts,
    "nccl": nccl,
    "cupy": cupy,
    "jax": jax,
}

if __name__ == "__main__":
    if len(sys.argv) == 1:
        print(*CASES, sep="\n")
        sys.exit()
    with tempfile.TemporaryDirectory() as folder:
        CASES[sys.argv[1]](Machine(Path(folder), is_simulated=False))
