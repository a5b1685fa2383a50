"""What every side-by-side run shares: finding our programs, and printing ratios against their targets."""

import json
import os
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Comparison:
    """Our figure beside a peer's, from the same run."""

    work: str
    peer: str
    unit: str
    ours: float
    theirs: float
    cores: tuple[float, float]
    """The cores that we and the peer used."""
    target: float | None = None
    """The bound on ours / theirs."""
    lower_is_better: bool = False

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    @property
    def verdict(self) -> str:
        if self.target is None:
            return ""
        met = self.ratio <= self.target if self.lower_is_better else self.ratio >= self.target
        return f"{'<=' if self.lower_is_better else '>='} {self.target:g}: {'met' if met else 'MISSED'}"


def binary(name: str) -> Path:
    """One of our programs, as `make bench` builds it."""
    return Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release" / name


def run_json(command: Sequence[str | Path], timeout_s: float = 600) -> Any:
    """Runs a program that prints one JSON value."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout_s, check=False)
    if done.returncode != 0:
        raise RuntimeError(f"{command[0]} ended with status {done.returncode}:\n{done.stderr}")
    return json.loads(done.stdout)


def print_table(comparisons: Iterable[Comparison]) -> None:
    """Prints a Markdown table."""
    rows = [["work", "peer", "unit", "farpull", "peer's", "ratio", "cores (ours, peer's)", "target"]]
    for each in comparisons:
        figures = [f"{each.ours:.4g}", f"{each.theirs:.4g}", f"{each.ratio:.2f}"]
        cores = f"{each.cores[0]:.2g}, {each.cores[1]:.2g}"
        rows.append([each.work, each.peer, each.unit, *figures, cores, each.verdict])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    for row in rows:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |", flush=True)
