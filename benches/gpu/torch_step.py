"""Time eager PyTorch's DeepFM step on a file from synthetic.py, with all parameters on the device."""

import argparse
import json
import math
import time
from pathlib import Path

import torch
from torch import Tensor, nn

COUNTS, FIELDS, DIM, HIDDEN = 13, 26, 16, (64, 32)
Batch = tuple[Tensor, Tensor, Tensor]


class DeepFm(nn.Module):
    """The default model of farpull, without its L2 penalty. A row is an embedding and a linear weight."""

    def __init__(self, ids: int) -> None:
        super().__init__()
        self.rows = nn.Embedding(ids, DIM + 1)
        nn.init.uniform_(self.rows.weight, -0.01, 0.01)
        self.numeric = nn.Parameter(torch.empty(COUNTS, DIM + 1).uniform_(-0.01, 0.01))
        first, second = nn.Linear(FIELDS * DIM + COUNTS, HIDDEN[0]), nn.Linear(*HIDDEN)
        self.mlp = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Linear(HIDDEN[1], 1))

    def forward(self, ids: Tensor, numbers: Tensor) -> Tensor:
        rows = self.rows(ids)
        terms = torch.cat([rows, numbers[..., None] * self.numeric], dim=1)
        sums = terms.sum(dim=1)
        pairs = (sums.square() - terms.square().sum(dim=1))[:, :DIM].sum(dim=1) / 2
        deep: Tensor = self.mlp(torch.cat([rows[..., :DIM].flatten(1), numbers], dim=1))
        return sums[:, DIM] + pairs + deep[:, 0]


def read(path: Path, batch_size: int) -> tuple[list[Batch], int]:
    """Return the batches of ids, numbers and labels, and the number of distinct ids."""
    lines = [line.split(",") for line in path.read_text().splitlines()[1:]]
    labels = torch.tensor([float(cells[0]) for cells in lines])
    numbers = torch.tensor([[float(cell or 0) for cell in cells[1 : 1 + COUNTS]] for cells in lines]).log1p()
    raw = torch.tensor([[int(cell, 16) for cell in cells[1 + COUNTS :]] for cells in lines])
    distinct, ids = torch.unique(raw, return_inverse=True)
    parts = [torch.split(values, batch_size) for values in (ids, numbers, labels)]
    return list(zip(parts[0], parts[1], parts[2], strict=True)), len(distinct)


def samples_per_s(model: DeepFm, batches: list[Batch], steps: int, device: str, *, update: bool) -> float:
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.01)
    loss, samples, start = torch.zeros(()), 0, time.perf_counter()
    for step in range(steps):
        ids, numbers, labels = (part.to(device, non_blocking=True) for part in batches[step % len(batches)])
        optimizer.zero_grad()
        loss = nn.functional.binary_cross_entropy_with_logits(model(ids, numbers), labels)
        torch.autograd.backward(loss)
        if update:
            optimizer.step()
        samples += len(labels)
    # This is the only wait, and it covers every step.
    if not math.isfinite(loss.item()):
        raise SystemExit("the loss is not finite")
    return samples / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("batch_size", type=int)
    parser.add_argument("steps", type=int)
    parser.add_argument("device", choices=["cuda", "cpu"])
    arguments = parser.parse_args()
    batches, ids = read(arguments.path, arguments.batch_size)
    if arguments.device == "cuda":
        batches = [(a.pin_memory(), b.pin_memory(), c.pin_memory()) for a, b, c in batches]
    model, rates = DeepFm(ids).to(arguments.device), {}
    for name, update in (("gradients", False), ("with_adagrad", True)):
        for steps in (len(batches) + 2, arguments.steps):
            rates[name] = samples_per_s(model, batches, steps, arguments.device, update=update)
    print(json.dumps({"version": torch.__version__, **rates}))


if __name__ == "__main__":
    main()
