"""Failed starts on a real driver. Each is staged in one process or its private mounts, never on the card."""

import sys
from functools import partial

from cases import SKIPPED, compiled, main
from harness import script
from stage import NAMESPACE, can_stage


def expect(cause, machine, command, **settings):
    """Shows our cause beside what the driver's own log says."""
    driver_log = machine.folder / "driver.log"
    result = machine.run(command, log_format="json", CUDA_LOG_FILE=driver_log, status=None, **settings)
    found = [event["cause"] for event in result.events("diagnosis")]
    theirs = driver_log.read_text().splitlines()[:1] if driver_log.exists() else []
    print(f"fact: gpuguard says {found[:1]}; CUDA_LOG_FILE says {[t.split('] ')[-1] for t in theirs]}")
    assert found[:1] == [cause], result.out + result.err


def in_python(cause, code, machine, **settings):
    expect(cause, machine, script(code), **settings)


def with_mounts(cause, mounts, machine, **settings):
    if not can_stage():
        sys.exit(SKIPPED)
    unprivileged = 'exec setpriv --bounding-set=-all --inh-caps=-all "$@"'
    command = [*NAMESPACE, "sh", "-ec", f"{mounts}; {unprivileged}", "-", *script("start()")]
    expect(cause, machine, command, **settings)


def only_nodes(*names):
    return (
        f"mkdir dev; for n in null urandom {' '.join(names)}; do "
        "touch dev/$n; mount -B /dev/$n dev/$n; done; "
        "mount --rbind dev /dev"
    )


def with_cudnn(cause, code, machine, **settings):
    if machine.python("CDLL('libcudnn.so.9')", status=None).status != 0:
        sys.exit(SKIPPED)
    in_python(cause, code, machine, **settings)


def other_architecture(machine):
    source = "__global__ void idle() {}\nint main() { idle<<<1, 1>>>(); return cudaGetLastError() != 0; }"
    # No card that can run the first can run the second.
    for architecture in 75, 80:
        program = compiled(
            machine, "nvcc", source, f"-gencode=arch=compute_{architecture},code=sm_{architecture}"
        )
        if machine.run([program], status=None).status != 0:
            break
    expect("gpu-arch-not-in-binary", machine, [program])


def address_sanitizer(machine):
    source = """#include <dlfcn.h>
        int main() { return ((int (*)(int))dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuInit"))(0); }"""
    expect(
        "asan-shadow-gap",
        machine,
        [compiled(machine, "g++", source, "-fsanitize=address")],
    )


FILL = """
def fill():
    for size in GIB, 16 * MIB, MIB:
        while allocate(size) == 0:
            pass
"""
FULL_CARD = f"""{FILL}
ready, tell = os.pipe()
if os.fork():
    start(), fill(), os.write(tell, b'.'), os.wait()
else:
    os.read(ready, 1), start()
"""
NO_ROOM_FOR_CUDNN = f"{FILL}\nstart(), fill(), create_handle('libcudnn.so.9')"
LOW_ULIMIT = "import resource; resource.setrlimit(resource.RLIMIT_AS, (GIB, GIB)); start()"
FUTURE_PTX = r"""
start()
exit(cuda().cuModuleLoadData(byref(c_void_p()), b'.version 99.0\n.target sm_75\n.address_size 64\n') != 0)
"""
# A seccomp filter that answers socket with EPERM.
NO_SOCKETS = """
import struct
call = 41 if os.uname().machine == 'x86_64' else 198
steps = (0x20, 0, 0, 0), (0x15, 0, 1, call), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)
program = ctypes.create_string_buffer(b''.join(struct.pack('HBBI', *step) for step in steps))
prctl = CDLL(None).prctl
assert prctl(38, 1, 0, 0, 0) == prctl(22, 2, struct.pack('HP', 4, ctypes.addressof(program))) == 0
start()
"""

CASES = {
    "bad_visible_devices": partial(in_python, "cvd-hides-all", "start()", CUDA_VISIBLE_DEVICES="/gpu:0"),
    "visible_device_too_high": partial(in_python, "cvd-out-of-range", "start()", CUDA_VISIBLE_DEVICES=63),
    "ordinal_too_high": partial(in_python, "ordinal-out-of-range", "start(63)"),
    "fork_after_init": partial(in_python, "fork-after-init", "start(); os.wait() if os.fork() else start()"),
    "low_ulimit": partial(in_python, "address-space-limit", LOW_ULIMIT),
    "address_sanitizer": address_sanitizer,
    "sandbox": partial(in_python, "sandbox-blocks-syscall", NO_SOCKETS),
    "full_card": partial(in_python, "other-process-memory", FULL_CARD),
    "full_card_under_a_limit": partial(
        in_python,
        "other-process-memory",
        "CDLL('libnvidia-ml.so.1').nvmlInit_v2()" + FULL_CARD,
        limit="100%",
        scope="process",
    ),
    "no_room_for_cudnn": partial(with_cudnn, "own-preallocation", NO_ROOM_FOR_CUDNN),
    "limit_leaves_cudnn_no_room": partial(with_cudnn, "limit-too-small", NO_ROOM_FOR_CUDNN, limit="2G"),
    "future_ptx": partial(in_python, "ptx-newer-than-driver", FUTURE_PTX),
    "other_architecture": other_architecture,
    "no_nodes": partial(with_mounts, "container-without-gpu", only_nodes(), APPTAINER_NAME="test"),
    "no_uvm_node": partial(with_mounts, "uvm-not-loaded", only_nodes("nvidiactl", "nvidia0")),
    "stale_uvm_node": partial(with_mounts, "uvm-wrong-major", "mount -B /dev/null /dev/nvidia-uvm"),
    "closed_node": partial(
        with_mounts, "device-node-permission", "install -m0 /dev/null x; mount -B x /dev/nvidiactl"
    ),
    "closed_card_node": partial(
        with_mounts,
        "device-node-permission",
        "install -m0 /dev/null x; for n in /dev/nvidia[0-9]*; do mount -B x $n; done",
    ),
}

if __name__ == "__main__":
    main(CASES)
