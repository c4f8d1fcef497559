"""Writes long traces by hand, for tests and benchmarks of the report."""

import json
import random


def write_trace(path, events, processes=4, live=2000, stacks=500):
    chance = random.Random(1)
    held, used = [[] for _ in range(processes)], [0] * processes
    with open(path, "w") as trace:

        def line(event, process, time, **fields):
            trace.write(json.dumps({"event": event, "process": process, "time": time, **fields}) + "\n")

        for process in range(processes):
            about = {"pid": process, "host": "host", "name": "python", "job": "long", "job_key": "long"}
            line("start", process, 0, format="gpuguard-trace", version=1, **about)
            line("gpu", process, 0, gpu=0, uuid="GPU-1", total=80 << 30, limit=40 << 30)
            for stack in range(stacks):
                python = [f"module{stack % (depth + 2)}.py:{depth} in f{stack}" for depth in range(30)]
                line("stack", process, 0, stack=stack, native=["f (libx.so+0x1)"] * 30, python=python)
        for time in range(1, events):
            process = time % processes
            if chance.random() < len(held[process]) / live / 2:
                event, (number, size) = "free", held[process].pop()
                used[process] -= size
            else:
                event, number, size = "alloc", time, chance.randrange(1, 4 << 20)
                held[process].append((number, size))
                used[process] += size
            trace.write(
                f'{{"event":"{event}","process":{process},"time":{time},"gpu":0,"used":{used[process]},'
                f'"size":{size},"stack":{time * 7 % stacks},"kind":"linear","id":{number}}}\n'
            )
