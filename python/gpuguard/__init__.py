"""Caps a program's GPU memory. This module prepares launches and reads figures; the library does the work."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

_COMMAND = str(Path(__file__).parent / "bin" / "gpuguard")
# Ray keeps worker_process_setup_hook in this variable. It takes the option itself only from ray.init.
_RAY_HOOK = "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR"
# The limit that was worked out from num_gpus. A GPUGUARD_LIMIT that differs from it is the user's choice.
_RAY_LIMIT = "_GPUGUARD_RAY_LIMIT"


def _ask(arguments: list[str], environment: dict[str, str] | None = None) -> str:
    done = subprocess.run([_COMMAND, *arguments], env=environment, capture_output=True, check=False)
    if done.returncode != 0:
        raise ValueError(os.fsdecode(done.stderr).strip())
    return os.fsdecode(done.stdout)


def env(
    limit: str | float | None = None, growth: bool | str | None = None, **settings: object
) -> dict[str, str]:
    """Returns the variables to add to a program's environment, to start it as a job of its own.

    Each keyword is a setting's name in lower case. A bad value raises ValueError.

        subprocess.run(["python", "train.py"], env={**os.environ, **gpuguard.env(limit="8G")})
    """
    if "gpus" in settings:
        raise ValueError(
            "a claim on cards belongs to a process, so start the program with gpuguard run --gpus"
        )
    chosen = {"limit": limit, "growth": growth, **settings}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in chosen.items() if value is not None]
    preload = {name: os.environ[name] for name in ("LD_PRELOAD",) if name in os.environ}
    listing = _ask(["run", *flags, "--", "/usr/bin/env", "-0"], {**preload, "GPUGUARD_TREE": "new"})
    variables = dict(entry.split("=", 1) for entry in listing.split("\0") if entry)
    # Each launch is a job of its own, even if the launcher is in one. The pid keeps this marker apart
    # from the one that the launcher was started with: a child whose parent had the same marker joins it.
    own_job = {"GPUGUARD_JOB": str(settings.get("job") or ""), "GPUGUARD_TREE": f"new-{os.getpid()}"}
    return {**variables, **own_job}


def _limit_for(num_gpus: float) -> str:
    # The trailing zeros tell this from the same fraction as a user would type it.
    return f"{min(num_gpus, 1):.6f}"


def ray_options(num_gpus: float, **settings: Any) -> dict[str, Any]:
    """Returns the options for a Ray actor or task whose fraction of a GPU is enforced.

    The tasks and actors that it starts are held to their own num_gpus.

        @ray.remote(**gpuguard.ray_options(num_gpus=0.25))
    """
    variables = env(limit=_limit_for(num_gpus), **settings)
    variables[_RAY_LIMIT] = variables["GPUGUARD_LIMIT"]
    variables[_RAY_HOOK] = "gpuguard._ray.set_up_worker"
    return {"num_gpus": num_gpus, "runtime_env": {"env_vars": variables}}


def usage() -> list[dict[str, Any]]:
    """Returns an entry for each running job and card, and each waiting job, as in `gpuguard ps --json`."""
    jobs: list[dict[str, Any]] = json.loads(_ask(["ps", "--json"]))["jobs"]
    return jobs


def _main() -> None:
    # Python ignores these two, and the program would inherit that.
    for name in ("SIGPIPE", "SIGXFSZ"):
        signal.signal(getattr(signal, name), signal.SIG_DFL)
    os.execv(_COMMAND, [_COMMAND, *sys.argv[1:]])
