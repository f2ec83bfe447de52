"""Starts the servers and the client programs of a test."""

import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

HOST = "127.0.0.1"
HERE = Path(__file__).parent
PATIENCE_SECONDS = 60


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int

    @property
    def address(self) -> str:
        return f"{HOST}:{self.port}"

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


def eventually(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)


@contextmanager
def reserved_port() -> Iterator[int]:
    """A port that stays ours: the socket never listens, so a server can bind beside it."""
    with socket.socket() as reservation:
        reservation.bind((HOST, 0))
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield reservation.getsockname()[1]


@contextmanager
def serving(command: list[str], port: int) -> Iterator[Server]:
    server = Server(subprocess.Popen(command), port)

    def listens() -> bool:
        assert server.process.poll() is None, f"{command} did not start"
        with socket.socket() as probe:
            return probe.connect_ex((HOST, port)) == 0

    try:
        eventually(listens)
        yield server
        killed_by_the_test = server.process.returncode is not None
        assert killed_by_the_test or server.process.poll() is None, f"{command} died"
    finally:
        server.kill()


@contextmanager
def shardcached(*flags: str) -> Iterator[Server]:
    with reserved_port() as port:
        command = [os.environ["SHARDCACHED_BIN"], "-l", HOST, "-p", str(port), "-t", "4", *flags]
        with serving(command, port) as server:
            yield server


def run(*command: str | Path, stdin: str = "") -> str:
    """The output of a program that must succeed."""
    result = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
