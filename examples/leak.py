"""Runs out of memory through a common mistake, for gpuguard report to find.

gpuguard run --limit 4G --trace leak.jsonl -- python examples/leak.py
gpuguard report leak.jsonl -o leak.html
"""

import time

import torch


def tensor(mebibytes: int) -> torch.Tensor:
    return torch.empty(mebibytes << 20, dtype=torch.uint8, device="cuda")


def load_model() -> list[torch.Tensor]:
    return [tensor(100) for _ in range(8)]


def evaluate(history: list[torch.Tensor]) -> None:
    history.append(tensor(120))  # The mistake: every result stays on the GPU.


def train_step() -> None:
    activations = [tensor(150) for _ in range(4)]
    time.sleep(0.02)
    del activations
    torch.cuda.empty_cache()


def main() -> None:
    history = load_model()
    while True:
        train_step()
        evaluate(history)
        time.sleep(0.02)


if __name__ == "__main__":
    main()
