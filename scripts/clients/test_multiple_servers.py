"""Three servers set up as in docs/multiple-servers.md. One is killed, and the others keep their keys."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import pylibmc
import pymemcache
import pytest
from processes import HERE, HOST, PATIENCE_SECONDS, Server, eventually, reserved_port, serving, shardcached

# The number comes first, since fnv1a_64 spreads keys that differ only at the end poorly.
ITEMS = {f"{number}:user": f"value {number}".encode() for number in range(900)}


class Cache(Protocol):
    def get(self, key: str) -> object: ...
    def set(self, key: str, value: bytes) -> object: ...


@pytest.fixture
def servers() -> Iterator[list[Server]]:
    with shardcached() as first, shardcached() as second, shardcached() as third:
        yield [first, second, third]


def keys_on(server: Server) -> set[str]:
    return set(pymemcache.Client(server.address).get_many(ITEMS))


def check_losing_a_server(cache: Cache, servers: list[Server]) -> None:
    assert all(cache.set(key, value) for key, value in ITEMS.items())
    lost, *kept = shares = [keys_on(server) for server in servers]
    assert sum(map(len, shares)) == len(ITEMS)
    assert all(len(share) > len(ITEMS) / 10 for share in shares)
    servers[0].kill()

    def moves(key: str) -> bool:
        # Requests for the dead server fail until it has been ejected.
        with suppress(OSError, pymemcache.MemcacheError, pylibmc.Error):
            return bool(cache.set(key, ITEMS[key])) and cache.get(key) == ITEMS[key]
        return False

    eventually(lambda: all(map(moves, lost)))
    assert {key: cache.get(key) for key in ITEMS} == ITEMS
    now_kept = [keys_on(server) for server in servers[1:]]
    assert [share - lost for share in now_kept] == kept


def test_twemproxy(servers: list[Server], tmp_path: Path) -> None:
    documented = re.search(
        r"```yaml\n(.*?)```", (HERE / "../../docs/multiple-servers.md").read_text(), re.DOTALL
    )
    assert documented
    with reserved_port() as port, reserved_port() as stats_port:
        config = documented[1].replace("127.0.0.1:22121", f"{HOST}:{port}")
        config, count = re.subn(
            r"10\.0\.0\.(\d):11211", lambda host: servers[int(host[1]) - 1].address, config
        )
        assert count == len(servers)
        path = tmp_path / "nutcracker.yml"
        path.write_text(config)
        files = ["-c", str(path), "-o", str(tmp_path / "log"), "-p", str(tmp_path / "pid")]
        with serving(["nutcracker", *files, "-a", HOST, "-s", str(stats_port)], port) as proxy:
            client = pymemcache.Client(proxy.address, default_noreply=False, timeout=PATIENCE_SECONDS)
            check_losing_a_server(client, servers)
            assert client.get_many(ITEMS) == ITEMS


def test_pymemcache_hash_client(servers: list[Server]) -> None:
    addresses = [server.address for server in servers]
    client = pymemcache.HashClient(addresses, retry_attempts=0, dead_timeout=300, default_noreply=False)
    check_losing_a_server(client, servers)


def test_pylibmc_ketama(servers: list[Server]) -> None:
    behaviors = {"ketama": True, "remove_failed": 1, "retry_timeout": 1, "dead_timeout": 300}
    check_losing_a_server(
        pylibmc.Client([server.address for server in servers], behaviors=behaviors), servers
    )
