"""DeepFM on synthetic Criteo-shaped data: 26 id and 13 numeric fields, dim 16, MLP 64-32, batch 1,024."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from report import Comparison, binary, print_table, run_json
from torch import Tensor, nn

ROWS = 1_000_000
FIELDS, COUNTS, DIM, BATCH = 26, 13, 16, 1024
HIDDEN = (64, 32)
TURNS = 3
TORCH_STEPS = 100
CORES = min(2, len(os.sched_getaffinity(0)))


class DeepFm(nn.Module):
    """Our model, with one sparse table for all fields and their linear weights: one lookup a step."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.table = nn.Embedding(rows, DIM + 1, sparse=True)
        nn.init.uniform_(self.table.weight, -0.01, 0.01)
        self.numeric = nn.Parameter(torch.empty(COUNTS, DIM + 1).uniform_(-0.01, 0.01))
        first, second = HIDDEN
        inputs = FIELDS * DIM + COUNTS
        layers = (
            nn.Linear(inputs, first),
            nn.ReLU(),
            nn.Linear(first, second),
            nn.ReLU(),
            nn.Linear(second, 1),
        )
        self.mlp = nn.Sequential(*layers)

    def forward(self, ids: Tensor, counts: Tensor) -> Tensor:
        rows = self.table(ids)
        sums = rows.sum(1) + counts @ self.numeric
        squares = rows.square().sum(1) + counts.square() @ self.numeric.square()
        pairs = 0.5 * (sums.square() - squares)[:, :DIM].sum(1)
        deep: Tensor = self.mlp(torch.cat([rows[:, :, :DIM].flatten(1), counts], 1))
        logits: Tensor = sums[:, DIM] + pairs + deep.squeeze(1)
        return logits


class TorchJob:
    """PyTorch starts from tensors in memory, ids already numbered, so it parses and hashes nothing."""

    def __init__(self, path: Path) -> None:
        frame = pd.read_csv(path, nrows=BATCH * TORCH_STEPS, dtype={f"C{n + 1}": str for n in range(FIELDS)})
        codes = [pd.factorize(frame[f"C{n + 1}"], use_na_sentinel=False)[0] for n in range(FIELDS)]
        starts = np.cumsum([0] + [field.max() + 1 for field in codes])
        ids = torch.from_numpy(np.stack(codes, 1) + starts[:-1])
        counts = torch.tensor(frame.iloc[:, 1 : 1 + COUNTS].fillna(0).to_numpy(np.float32)).abs().log1p()
        labels = torch.tensor(frame["label"].to_numpy(np.float32))
        parts = ids.contiguous(), ((counts - counts.mean(0)) / counts.std(0)).contiguous(), labels
        self.batches = list(zip(*(torch.split(part, BATCH) for part in parts), strict=True))
        self.model = DeepFm(int(starts[-1]))
        dense = [self.model.numeric, *self.model.mlp.parameters()]
        self.optimizers = (
            torch.optim.Adagrad(self.model.table.parameters(), lr=0.05, eps=1e-4),
            torch.optim.Adagrad(dense, lr=0.01, eps=1e-4, fused=True),
        )

    def rate(self, threads: int) -> float:
        torch.set_num_threads(threads)
        began = time.perf_counter()
        for ids, counts, labels in self.batches:
            self.model.zero_grad()
            loss = nn.functional.binary_cross_entropy_with_logits(self.model(ids, counts), labels)
            torch.autograd.backward(loss)
            for optimizer in self.optimizers:
                optimizer.step()
        return len(self.batches) * BATCH / (time.perf_counter() - began) / 1e3


def our_rate(path: Path, workers: int, shards: int) -> float:
    """From the file: reading, shuffling, parsing and hashing are in the time."""
    job = f"--model deepfm --dim {DIM} --batch-size {BATCH} --epochs 1 --workers {workers} --shards {shards}"
    numeric = ["--numeric", *(f"I{n + 1}" for n in range(COUNTS))]
    hidden = ["--hidden", ",".join(map(str, HIDDEN))]
    result = run_json([binary("farpull"), "train", "--json", "--data", path, *job.split(), *hidden, *numeric])
    return float(result["samples_per_s"]) / 1e3


def measure() -> list[Comparison]:
    os.sched_setaffinity(0, sorted(allowed := os.sched_getaffinity(0))[:CORES])
    torch.sparse.check_sparse_tensor_invariants.disable()  # type: ignore[no-untyped-call]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "synthetic.csv"
        generator = Path(__file__).with_name("synthetic.py")
        subprocess.run([sys.executable, generator, path, "--rows", str(ROWS)], check=True)
        peer = TorchJob(path)
        peer.rate(1)
        turns = [
            (our_rate(path, 2, 2), our_rate(path, 8, 8), peer.rate(1), peer.rate(CORES)) for _ in range(TURNS)
        ]
    os.sched_setaffinity(0, allowed)
    ours, crowded, *by_threads = map(statistics.median, zip(*turns, strict=True))
    theirs, threads = max(zip(by_threads, (1, CORES), strict=True))
    unit = "k samples/s"
    return [
        Comparison("2 workers, 2 shards", "PyTorch", unit, ours, theirs, (CORES, threads), 3),
        Comparison("8 workers, 8 shards", "2 workers, 2 shards", unit, crowded, ours, (CORES, CORES), 0.5),
    ]


if __name__ == "__main__":
    print_table(measure())
