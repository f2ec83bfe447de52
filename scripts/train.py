#!/usr/bin/env python3
"""Plays mixed traffic to an instrumented server, for build-release. Usage: train.py BINARY

The compiler optimises for size whatever has not run, so each path whose speed matters must be here.
"""

import asyncio
import json
import os
import random
import socket
import ssl
import struct
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from itertools import cycle

HOST = "127.0.0.1"
KEYS = 150_000
CLIENTS = 36
ROUNDS = 500
PATIENCE_SECONDS = 600
WORDS = "account basket colour delivery express feature garden harbour invoice journey kitchen".split()
NOISE = random.Random(0).randbytes(1 << 20)


def pick_item(rng: random.Random) -> tuple[bytes, Callable[[], bytes]]:
    """A key by its popularity, and a maker of its value, whose kind and size go with the key."""
    number = int(KEYS ** rng.random()) if rng.random() < 0.7 else rng.randrange(KEYS)
    key = b"%s:%s%d" % (WORDS[number % 11].encode(), b"v2/" * (number % 7) ** 2, number)

    def value() -> bytes:
        if number % 3 == 0:
            return json.dumps({word: rng.choice(WORDS) for word in WORDS[: 4 + number % 8]}).encode()
        size = 2 ** rng.uniform(12, 18.5) if number % 50 == 49 else 2 ** rng.uniform(2, 11)
        start = rng.randrange(1 << 19)
        return NOISE[start : start + int(size)]

    return key, value


def classic(rng: random.Random, writes: bool) -> bytes:
    key, value = pick_item(rng)
    if writes:
        verb, data = rng.choices([b"set", b"add", b"replace", b"append"], [30, 2, 1, 1])[0], value()
        ttl, silence = rng.choice([0, 0, 2, 3600]), rng.choice([b"", b"", b"", b" noreply"])
        return b"%s %s %d %d %d%s\r\n%s\r\n" % (verb, key, len(key) % 2, ttl, len(data), silence, data)
    if rng.random() < 0.08:
        return b"get %s\r\n" % b" ".join(pick_item(rng)[0] for _ in range(rng.randint(2, 40)))
    forms = [b"get %s", b"gets %s", b"gat 600 %s", b"touch %s 60", b"delete %s"]
    return rng.choices(forms, [50, 3, 1, 1, 1])[0] % key + b"\r\n"


def meta(rng: random.Random, writes: bool) -> bytes:
    key, value = pick_item(rng)
    if writes:
        data = value()
        return b"ms %s %d T%d F1\r\n%s\r\n" % (key, len(data), rng.choice([0, 900]), data)
    forms = [b"mg %s v f", b"mg %s v c t k q O7", b"mg %s v N30 R10", b"md %s q", b"ma n%s N0 v"]
    return rng.choices(forms, [20, 10, 2, 1, 2])[0] % key + b"\r\n"


def packet(
    opcode: int, key: bytes = b"", extras: bytes = b"", value: bytes = b"", magic: int = 0x80
) -> bytes:
    body = extras + key + value
    return struct.pack(">BBHB3xI12x", magic, opcode, len(key), len(extras), len(body)) + body


def binary(rng: random.Random, writes: bool) -> bytes:
    key, value = pick_item(rng)
    if writes:
        return packet(rng.choice([0x01, 0x11]), key, bytes(8), value())
    return packet(rng.choices([0x00, 0x0D, 0x04], [20, 20, 1])[0], key)


# Each with a request that ends a round, and its reply.
DIALECTS = [
    (classic, b"mn\r\n", b"MN\r\n"),
    (meta, b"mn\r\n", b"MN\r\n"),
    (classic, b"mn\r\n", b"MN\r\n"),
    (binary, packet(0x0A), packet(0x0A, magic=0x81)),
]


async def play_client(number: int, port: int, tls: ssl.SSLContext | None) -> None:
    rng, (request, last, last_reply) = random.Random(port + number), DIALECTS[number % len(DIALECTS)]
    depth, write_share = [1, 1, 5, 1, 24][number % 5], [0.02, 0.15, 0.7][number % 3]
    for _ in range(20):
        reader, writer = await asyncio.open_connection(HOST, port, ssl=tls, limit=64 << 20)
        for _ in range(ROUNDS // 20):
            requests = [request(rng, rng.random() < write_share) for _ in range(depth)]
            # A plain get always has a reply, and so can be a round of its own.
            is_lone = depth == 1 and requests[0].startswith(b"get ")
            writer.write(b"".join(requests) + (b"" if is_lone else last))
            await reader.readuntil(b"END\r\n" if is_lone else last_reply)
        writer.close()


async def play(port: int, tls_port: int) -> None:
    tls = ssl.create_default_context(cafile="cert.pem")
    doors = cycle([(port, None)] * 6 + [(tls_port, tls)])
    await asyncio.gather(*(play_client(number, *next(doors)) for number in range(CLIENTS)))


def free_ports() -> tuple[int, int]:
    with socket.create_server((HOST, 0)) as one, socket.create_server((HOST, 0)) as other:
        return one.getsockname()[1], other.getsockname()[1]


@asynccontextmanager
async def serving(program: str, ports: tuple[int, int], flags: str) -> AsyncIterator[None]:
    """Only a server that ends well writes its counts."""
    listen = f"-l notls:{HOST}:{ports[0]},{HOST}:{ports[1]} -Z -o ssl_chain_cert=cert.pem,ssl_key=key.pem"
    server = await asyncio.create_subprocess_exec(
        program, *f"{listen} {flags}".split(), stderr=subprocess.PIPE
    )
    try:
        assert server.stderr
        log = b""
        while b"listening on" not in log:
            line = await server.stderr.readline()
            if not line:
                sys.exit(f"the server did not start with {flags}:\n{log.decode()}")
            log += line
        rest = asyncio.create_task(server.stderr.read())
        yield
    finally:
        if server.returncode is None:
            server.terminate()
        await server.wait()
    if server.returncode != 0:
        sys.exit(f"the server failed with {flags}:\n{(await rest).decode()}")


async def train(program: str) -> None:
    ports, follower_ports = free_ports(), free_ports()
    for flags in ["-t 1 -m 256 -e saved", "-t 2 -m 16 -e saved", "-t 8 -m 32 --io epoll"]:
        async with serving(program, ports, flags):
            await play(*ports)
    async with serving(program, ports, "-t 2 -m 16 -o ext_path=flash:64M"):
        await play(*ports)
    async with serving(program, ports, "-t 2 -m 64 --handover handover"):
        await play(*ports)
        async with serving(program, ports, "-t 4 -m 64 --handover handover"):
            async with serving(program, follower_ports, f"-t 2 -m 64 --warm-from {HOST}:{ports[0]}"):
                await play(*ports)


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    program = os.path.abspath(sys.argv[1])
    # Beside the binary, since /tmp may not take the flash file's direct I/O.
    with tempfile.TemporaryDirectory(dir=os.path.dirname(program)) as directory:
        os.chdir(directory)
        certificate = (
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
        )
        names = f"-subj /CN=training -addext subjectAltName=IP:{HOST}"
        subprocess.run(f"openssl {certificate} {names}".split(), check=True, capture_output=True)
        asyncio.run(asyncio.wait_for(train(program), PATIENCE_SECONDS))


if __name__ == "__main__":
    main()
