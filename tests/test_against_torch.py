"""The binary against PyTorch and scikit-learn, on synthetic clicks. FARPULL_BIN names the binary."""

import csv
import json
import math
import os
import random
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import saved_model
import torch
from sklearn.metrics import log_loss, roc_auc_score
from torch_model import Row, TorchModel

BATCH = 32
# Ten steps an epoch, the last with five rows.
TRAIN_ROWS, EPOCHS = 9 * BATCH + 5, 10
TOLERANCE = 2e-5


def farpull(*args: object) -> str:
    command = [os.environ["FARPULL_BIN"], *map(str, args)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=120).stdout


def write_clicks(path: Path, count: int, users: int) -> list[Row]:
    rng, rows = random.Random(count), []
    for _ in range(count):
        user, item, price = rng.randrange(users), rng.randrange(20), rng.random()
        logit = 2 * (user % 2 == item % 2) + 2 * (user % 3) + price - 3.5
        rows.append(
            {
                "label": str(int(rng.random() < 1 / (1 + math.exp(-logit)))),
                "User": f"u{user}",
                "item": str(item),
                "tags": "|".join(rng.sample("abcdef", rng.randrange(4))),
                "price": f"{price:.3f}" if rng.random() < 0.9 else "",
                "views": f"{rng.paretovariate(0.5):.1f}",
            }
        )
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return rows


def labels_of(rows: list[Row]) -> torch.Tensor:
    return torch.tensor([float(row["label"]) for row in rows], dtype=torch.float64)


def torch_optimizer(parameter: torch.Tensor, rule: dict[str, dict[str, float]]) -> torch.optim.Optimizer:
    if "sgd" in rule:
        return torch.optim.SGD([parameter], lr=rule["sgd"]["lr"])
    return torch.optim.Adagrad([parameter], lr=rule["adagrad"]["lr"], eps=rule["adagrad"]["eps"])


def train_in_torch(model: TorchModel, rows: list[Row], settings: dict[str, Any]) -> list[float]:
    """Returns each epoch's mean log loss."""
    inputs, labels, losses = model.encode(rows), labels_of(rows), [0.0] * EPOCHS
    rules = [(model.table, settings["optimizer"]), (model.dense, settings["dense_optimizer"])]
    optimizers = [torch_optimizer(parameter, rule) for parameter, rule in rules]
    for epoch in range(EPOCHS):
        for batch in (slice(start, start + BATCH) for start in range(0, len(rows), BATCH)):
            logits = model.logits(inputs[batch])
            loss = torch.nn.functional.binary_cross_entropy_with_logits(
                logits, labels[batch], reduction="sum"
            )
            losses[epoch] += loss.item() / len(rows)
            torch.autograd.backward((loss + model.penalty(inputs[batch])) / BATCH)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    return losses


@pytest.mark.parametrize(("optimizer", "dense"), [("adagrad", "ps"), ("adagrad", "allreduce"), ("sgd", "ps")])
@pytest.mark.parametrize("kind", ["lr", "fm", "deepfm"])
def test_100_steps_follow_pytorch(tmp_path: Path, kind: str, optimizer: str, dense: str) -> None:
    torch.set_num_threads(1)
    train_rows = write_clicks(tmp_path / "train.csv", TRAIN_ROWS, users=30)
    test_rows = write_clicks(tmp_path / "test.csv", 400, users=40)

    def train(steps: int) -> tuple[dict[str, Any], saved_model.SavedModel]:
        flags = f"--model {kind} --optimizer {optimizer} --dense {dense} --dim 5 --hidden 12,7 --seed 3 "
        flags += f"--workers 2 --shards 2 --batch-size {BATCH} --epochs {EPOCHS} --max-steps {steps}"
        paths = ["--data", tmp_path / "train.csv", "--test", tmp_path / "test.csv", "--out", tmp_path]
        report = json.loads(farpull("train", *flags.split(), "--no-shuffle", "--json", *paths))
        assert report["steps"] == steps
        return report, saved_model.load(tmp_path)

    _, start = train(0)
    model = TorchModel(start, train_rows + test_rows)
    losses = train_in_torch(model, train_rows, start.metadata["settings"])
    assert losses[-1] < losses[0] - 0.1
    for epoch in (1, 5, EPOCHS):
        report, end = train(10 * epoch)
        assert report["train_logloss"] == pytest.approx(losses[epoch - 1], abs=TOLERANCE)

    assert set(end.rows) == {id_ for row in train_rows for bag in model.bags(row) for id_ in bag}
    table = np.stack([end.row(id_) for id_ in model.ids])
    np.testing.assert_allclose(table, model.table.detach().numpy(), rtol=0, atol=TOLERANCE)
    np.testing.assert_allclose(end.dense, model.dense.detach().numpy(), rtol=0, atol=TOLERANCE)

    lines = farpull("predict", "--from", tmp_path, "--data", tmp_path / "test.csv").split()
    predicted, labels = np.array(lines, np.float32), labels_of(test_rows).numpy()
    expected = model.logits(model.encode(test_rows)).sigmoid().detach().numpy()
    np.testing.assert_allclose(predicted, expected, rtol=0, atol=TOLERANCE)
    assert report["test_auc"] == pytest.approx(roc_auc_score(labels, predicted), abs=1e-4)
    assert report["test_logloss"] == pytest.approx(log_loss(labels, predicted), abs=1e-6)
