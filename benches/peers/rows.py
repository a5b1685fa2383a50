"""Pull and push on one shard thread: 4 M rows of 32 floats, uniform synthetic ids, 4,096 a batch."""

import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from report import Comparison, binary, print_table, run_json

TURNS = 7
BATCHES_PER_TURN = 20
# Pipelined commands in flight, so that the server never waits for the client.
REDIS_DEPTH = 4


def command(*words: bytes) -> bytes:
    return b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%b\r\n" % (len(word), word) for word in words)


def receive(connection: socket.socket, into: memoryview) -> None:
    while into:
        received = connection.recv_into(into)
        if received == 0:
            raise ConnectionError("Redis closed the connection")
        into = into[received:]


@contextmanager
def redis() -> Iterator[socket.socket]:
    """A server without persistence on a Unix socket, which is its fastest."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as connection:
        path = str(Path(folder) / "socket")
        settings = ["--port", "0", "--unixsocket", path, "--save", "", "--dir", folder, "--disable-thp", "no"]
        with subprocess.Popen(["redis-server", *settings], stdout=subprocess.DEVNULL) as server:
            try:
                connection.settimeout(60)
                deadline = time.monotonic() + 30
                while connection.connect_ex(path) != 0 and time.monotonic() < deadline:
                    time.sleep(0.05)
                yield connection
            finally:
                server.kill()


def redis_rate(rows: int, dim: int, batch: int) -> float:
    """Commands are encoded beforehand and replies are not parsed, so the client costs next to nothing."""
    random = np.random.default_rng(1)
    keys = random.integers(0, 2**63, rows).view("V8")
    value = bytes(4 * dim)
    expected = b"*%d\r\n" % batch + b"$%d\r\n%b\r\n" % (len(value), value) * batch
    reply = memoryview(bytearray(len(expected)))
    rates = []
    with redis() as connection:
        for start in range(0, rows, batch):
            pairs = (word for key in keys[start : start + batch].tolist() for word in (key, value))
            connection.sendall(command(b"MSET", *pairs))
            receive(connection, reply[: len(b"+OK\r\n")])
        for _ in range(TURNS):
            drawn = random.choice(keys, (BATCHES_PER_TURN, batch)).tolist()
            commands = [command(b"MGET", *each) for each in drawn]
            began = time.perf_counter()
            for index in range(BATCHES_PER_TURN + REDIS_DEPTH):
                if index < BATCHES_PER_TURN:
                    connection.sendall(commands[index])
                if index >= REDIS_DEPTH:
                    receive(connection, reply)
            rates.append(BATCHES_PER_TURN * batch / (time.perf_counter() - began) / 1e6)
            if reply != expected:
                raise RuntimeError("Redis returned other rows")
    return statistics.median(rates)


def torch_rate(rows: int, dim: int, batch: int) -> tuple[float, int]:
    """The optimizer's step alone, on ready row numbers. Also returns the best thread count."""
    torch.sparse.check_sparse_tensor_invariants.disable()  # type: ignore[no-untyped-call]
    weights = torch.nn.Parameter(torch.zeros(rows, dim))
    optimizer = torch.optim.Adagrad([weights], lr=0.05)
    values = torch.rand(batch, dim)

    def turn() -> float:
        drawn = torch.randint(rows, (BATCHES_PER_TURN, 1, batch))
        gradients = [torch.sparse_coo_tensor(ids, values, (rows, dim)) for ids in drawn]
        began = time.perf_counter()
        for weights.grad in gradients:
            optimizer.step()
        return BATCHES_PER_TURN * batch / (time.perf_counter() - began) / 1e6

    def rate(threads: int) -> tuple[float, int]:
        torch.set_num_threads(threads)
        return statistics.median(turn() for _ in range(TURNS)), threads

    return max(rate(threads) for threads in (1, 2))


def measure() -> list[Comparison]:
    ours, gathered, direct, tcp = (
        run_json([binary("rows"), *arguments])
        for arguments in ([], ["gathered"], ["direct"], ["auto", "tcp"])
    )
    shape = ours["rows"], ours["dim"], ours["batch"]
    mget, (adagrad, threads) = redis_rate(*shape), torch_rate(*shape)
    unit, overhead = "M rows/s", ours["overhead_bytes_per_row"]
    return [
        Comparison("pull, shm", "bare loop", unit, ours["pull"], ours["bare_pull"], (2, 1), 0.6),
        Comparison("pull, shm", "Redis MGET", unit, ours["pull"], mget, (2, 2), 10),
        Comparison("gathered pull, shm", "bare loop", unit, gathered["pull"], gathered["bare_pull"], (2, 1)),
        Comparison("direct pull, shm", "bare loop", unit, direct["pull"], direct["bare_pull"], (1, 1)),
        Comparison("pull, tcp", "Redis MGET", unit, tcp["pull"], mget, (2, 2)),
        Comparison("Adagrad push, shm", "bare loop", unit, ours["push"], ours["bare_push"], (2, 1), 0.5),
        Comparison("Adagrad push, shm", "torch.optim.Adagrad", unit, ours["push"], adagrad, (2, threads), 8),
        Comparison("memory beyond values and state", "the limit", "bytes/row", overhead, 32, (1, 1), 1, True),
    ]


if __name__ == "__main__":
    print_table(measure())
