"""Reads a saved model as docs/model-format.md describes it, with none of farpull's code."""

import json
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

MASK = 2**64 - 1


@dataclass
class SavedModel:
    metadata: dict[str, Any]
    dense: NDArray[np.float32]
    table: dict[str, Any]
    rows: dict[int, NDArray[np.float32]]

    def row(self, id_: int) -> NDArray[np.float32]:
        return self.rows[id_] if id_ in self.rows else first_values(self.table, id_)


def load(directory: Path) -> SavedModel:
    data = (directory / "model.farpull").read_bytes()
    magic, version, manifest_bytes = struct.unpack_from("<8sII", data)
    assert (magic, version) == (b"FARPULLM", 1)
    head, body = data[: 16 + manifest_bytes], data[24 + manifest_bytes : -8]
    assert struct.unpack_from("<Q", data, len(head))[0] == xxhash.xxh3_64_intdigest(head)
    assert struct.unpack("<Q", data[-8:])[0] == xxhash.xxh3_64_intdigest(body)
    manifest = json.loads(head[16:])
    (dense_entry,), (table,) = manifest["dense"], manifest["tables"]
    dense = np.frombuffer(body, "<f4", dense_entry["len"])
    records = np.frombuffer(body[dense.nbytes :], [("id", "<u8"), ("row", "<f4", (table["dim"],))])
    assert len(records) == table["rows"]
    rows = dict(zip(records["id"].tolist(), records["row"], strict=True))
    return SavedModel(manifest["metadata"], dense, table, rows)


def id_of(column: str, value: str) -> int:
    return xxhash.xxh3_64_intdigest(value.encode(), xxhash.xxh3_64_intdigest(column.lower().encode()))


def mix(bits: int) -> int:
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & MASK
    return bits ^ bits >> 31


def first_values(table: dict[str, Any], id_: int) -> NDArray[np.float32]:
    init = table["init"]["uniform"]
    state = mix(id_ ^ xxhash.xxh3_64_intdigest(table["name"].encode(), init["seed"]))
    words = [mix(state + (k + 1) * 0x9E3779B97F4A7C15 & MASK) for k in range(table["dim"])]
    halves = np.array(words, "<u8").view("<u4")[: table["dim"]]
    return (np.float32(init["scale"]) * ((halves >> 8) / 2**23 - 1)).astype(np.float32)
