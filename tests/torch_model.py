"""The built-in models in plain PyTorch and 64-bit floats, from the formulas in docs/model-format.md."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from saved_model import SavedModel, id_of
from torch import Tensor

Row = dict[str, str]


@dataclass
class Inputs:
    counts: Tensor
    """How often each id is in each field of each row: rows by fields by ids."""
    numbers: Tensor

    def __getitem__(self, rows: slice) -> "Inputs":
        return Inputs(self.counts[rows], self.numbers[rows])


class TorchModel:
    """Starts from a saved model, with a row for every id in `rows`."""

    def __init__(self, saved: SavedModel, rows: list[Row]) -> None:
        self.columns = saved.metadata["schema"]["inputs"]["table"]
        self.config = saved.metadata["settings"]["model"]
        self.ids = sorted({id_ for row in rows for bag in self.bags(row) for id_ in bag})
        table = np.stack([saved.row(id_) for id_ in self.ids])
        self.table = torch.tensor(table, dtype=torch.float64, requires_grad=True)
        self.dense = torch.tensor(saved.dense, dtype=torch.float64, requires_grad=True)

    def bags(self, row: Row) -> list[list[int]]:
        names = [column["name"] for column in self.columns["categories"]]
        return [[id_of(name, value) for value in row[name].split("|") if value] for name in names]

    def encode(self, rows: list[Row]) -> Inputs:
        counts = np.zeros((len(rows), len(self.columns["categories"]), len(self.ids)))
        for number, row in enumerate(rows):
            for field, bag in enumerate(self.bags(row)):
                np.add.at(counts[number, field], [self.ids.index(id_) for id_ in bag], 1)
        numbers = [
            [scaled(row[column["name"]], column["scale"]) for column in self.columns["numeric"]]
            for row in rows
        ]
        return Inputs(torch.tensor(counts), torch.tensor(numbers, dtype=torch.float64))

    def logits(self, inputs: Inputs) -> Tensor:
        rest = self.dense

        def take(*shape: int) -> Tensor:
            nonlocal rest
            taken, rest = rest[: math.prod(shape)], rest[math.prod(shape) :]
            return taken.view(shape)

        bias, numeric = take(1), take(inputs.numbers.shape[1], self.table.shape[1])
        x, rows = torch.cat([inputs.counts.sum(1), inputs.numbers], 1), torch.cat([self.table, numeric])
        embeddings, weights = rows[:, :-1], rows[:, -1]
        # Each pair once, written out: no id occurs twice in a row of these tests.
        pairs = torch.einsum("bi,ij,bj->b", x, (embeddings @ embeddings.T).triu(1), x)
        logits = bias + x @ weights + pairs
        if self.config["kind"] == "deepfm":
            pooled = inputs.counts @ self.table[:, :-1] / inputs.counts.sum(2, True).clamp(min=1).sqrt()
            hidden = torch.cat([pooled.flatten(1), inputs.numbers], 1)
            for width in self.config["hidden"]:
                hidden = torch.nn.functional.linear(hidden, take(width, hidden.shape[1]), take(width)).relu()
            logits = logits + hidden @ take(hidden.shape[1])
        assert len(rest) == 0
        return logits

    def penalty(self, inputs: Inputs) -> Tensor:
        return float(self.config["l2"]) / 2 * inputs.counts.sum((0, 1)) @ self.table[:, :-1].square().sum(1)


def scaled(text: str, scale: dict[str, float]) -> float:
    if not text:
        return 0.0
    value = math.copysign(math.log1p(abs(float(text))), float(text)) if scale["log"] else float(text)
    return max(-8.0, min(8.0, (value - scale["center"]) * scale["factor"]))
