"""Three servers set up as in docs/multiple-servers.md, of which one is killed, restarted or replaced."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

import pylibmc
import pymemcache
import pytest
from documented import code_blocks, following_steps
from processes import HOST, PATIENCE_SECONDS, Server, eventually, reserved_port, serving, shardcached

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


def documented_config(servers: list[Server], port: int) -> str:
    config = code_blocks("multiple-servers.md", "twemproxy", "yaml")[0]
    config = config.replace("127.0.0.1:22121", f"{HOST}:{port}")
    config, count = re.subn(r"10\.0\.0\.(\d):11211", lambda host: servers[int(host[1]) - 1].address, config)
    assert count == len(servers)
    return config


@contextmanager
def twemproxy(directory: Path, port: int) -> Iterator[pymemcache.Client]:
    files = ["-c", str(directory / "nutcracker.yml"), "-o", str(directory / "log")]
    with (
        reserved_port() as stats_port,
        serving(["nutcracker", *files, "-a", HOST, "-s", str(stats_port)], port) as proxy,
    ):
        yield pymemcache.Client(proxy.address, default_noreply=False, timeout=PATIENCE_SECONDS)


def test_twemproxy_brings_no_deleted_key_back(servers: list[Server], tmp_path: Path) -> None:
    with reserved_port() as port, reserved_port() as own_port:
        command = [os.environ["SHARDCACHED_BIN"], "-l", HOST, "-p", str(own_port), "-e", f"{tmp_path}/cache"]
        with serving(command, own_port) as first:
            (tmp_path / "nutcracker.yml").write_text(documented_config([first, *servers[1:]], port))
            with twemproxy(tmp_path, port) as client:
                assert client.set_many(ITEMS) == []
                away = keys_on(first)
                assert len(ITEMS) / 10 < len(away) < len(ITEMS) / 2
                first.process.terminate()
                assert first.process.wait() == 0

                deleted = set()
                for key in ITEMS:
                    with suppress(OSError, pymemcache.MemcacheError):
                        client.delete(key)
                        deleted.add(key)
                assert deleted == set(ITEMS) - away
                with serving(command, own_port):
                    assert set(client.get_many(ITEMS)) == away


def test_replacing_a_node_behind_twemproxy(servers: list[Server], tmp_path: Path) -> None:
    fill, switch, finish = code_blocks("moving-a-cache.md", "Replacing a node", "sh")
    with reserved_port() as port, following_steps(servers[0], tmp_path) as (run_steps, _):
        (tmp_path / "nutcracker.yml").write_text(documented_config(servers, port))
        with twemproxy(tmp_path, port) as client:
            assert client.set_many(ITEMS) == []
            run_steps(fill)
            changed, deleted = list(ITEMS)[:200], list(ITEMS)[200:400]
            expected = {key: value for key, value in ITEMS.items() if key not in deleted}
            expected |= dict.fromkeys(changed, b"changed")
            assert client.set_many(dict.fromkeys(changed, b"changed")) == []
            assert client.delete_many(deleted)
            run_steps(switch)
        with twemproxy(tmp_path, port) as client:
            assert run_steps(finish) == "OK\n"
            servers[0].kill()
            assert client.get_many(ITEMS) == expected


def test_moving_from_memcached(tmp_path: Path) -> None:
    with (
        reserved_port() as port,
        serving(["memcached", "-u", "nobody", "-l", HOST, "-p", str(port)], port) as old,
        following_steps(old, tmp_path) as (run_steps, address),
    ):
        assert pymemcache.Client(old.address, default_noreply=False).set_many(ITEMS) == []
        fill, _, finish = code_blocks("moving-a-cache.md", "Replacing a node", "sh")
        run_steps(fill)
        deleted, *kept = ITEMS
        assert pymemcache.Client(old.address, default_noreply=False).delete(deleted)
        assert run_steps(finish) == "OK\n"
        old.kill()
        assert pymemcache.Client(address).get_many(ITEMS) == {key: ITEMS[key] for key in kept}


def test_failing_over_to_a_standby_behind_twemproxy(servers: list[Server], tmp_path: Path) -> None:
    config = tmp_path / "nutcracker.yml"
    with reserved_port() as port, shardcached("--warm-from", servers[0].address) as standby:
        config.write_text(documented_config(servers, port))
        with twemproxy(tmp_path, port) as client:
            assert client.set_many(ITEMS) == []
            own = keys_on(servers[0])
            eventually(lambda: keys_on(standby) == own)
            latest, replaced_at = dict(ITEMS), {}
            for number, key in enumerate(list(ITEMS) * 5):
                old, latest[key] = latest[key], f"version {number}".encode()
                assert client.set(key, latest[key])
                replaced_at[key, old] = time.monotonic()
            # The standby's own word on the last moment of the source.
            asked_at = time.monotonic()
            lag = float(pymemcache.Client(standby.address).stats()[b"warm_lag"])
            servers[0].kill()
        config.write_text(documented_config([standby, *servers[1:]], port))
        with twemproxy(tmp_path, port) as client:
            found = client.get_many(ITEMS)
    assert set(found) == set(ITEMS)
    old_values = [(key, value) for key, value in found.items() if value != latest[key]]
    print(f"{len(old_values)} of the {len(own)} values are old, at a lag of {lag} s")
    assert all(replaced_at[old] > asked_at - lag for old in old_values)


def test_pymemcache_hash_client(servers: list[Server]) -> None:
    addresses = [server.address for server in servers]
    client = pymemcache.HashClient(addresses, retry_attempts=0, dead_timeout=300, default_noreply=False)
    check_losing_a_server(client, servers)


def test_pylibmc_ketama(servers: list[Server]) -> None:
    behaviors = {"ketama": True, "remove_failed": 1, "retry_timeout": 1, "dead_timeout": 300}
    check_losing_a_server(
        pylibmc.Client([server.address for server in servers], behaviors=behaviors), servers
    )
