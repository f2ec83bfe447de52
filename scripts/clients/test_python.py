"""Python's clients, over the text, meta and binary protocols."""

from concurrent.futures import ThreadPoolExecutor

import bmemcached
import meta_memcache as meta
import pylibmc
import pymemcache
import pytest
from django.core.cache.backends.memcached import PyLibMCCache, PyMemcacheCache
from processes import HOST, PATIENCE_SECONDS, Server

ITEMS = {f"key:{number}": f"value {number}".encode() for number in range(500)}
LARGE = bytes(range(256)) * 3900
OVERSIZED = LARGE * 2


def test_pymemcache(server: Server) -> None:
    client = pymemcache.Client(server.address, timeout=PATIENCE_SECONDS)
    assert client.set_many(ITEMS) == []
    # A request line of over 300 kB.
    assert client.get_many([*ITEMS, *(f"absent:{number:0100}" for number in range(3000))]) == ITEMS

    client.set("large", LARGE)
    assert client.get("large") == LARGE
    client.set("large", OVERSIZED)  # With noreply, which is the default, not even an error may come back.
    assert client.get("large") is None

    _, token = client.gets("key:1")
    assert client.cas("key:1", "41", token) is True
    assert client.cas("key:1", "0", token) is False
    assert client.incr("key:1", 1) == 42
    assert client.add("key:1", "0", noreply=False) is False
    client.append("key:2", "!")
    assert client.get("key:2") == b"value 2!"
    assert client.stats()[b"curr_items"] == len(ITEMS)
    client.delete_many(ITEMS)
    assert client.get_many(ITEMS) == {}


@pytest.mark.parametrize("binary", [False, True], ids=["text", "binary"])
def test_pylibmc(server: Server, binary: bool) -> None:
    client = pylibmc.Client([server.address], binary=binary, behaviors={"cas": True})
    assert client.set_multi(ITEMS) == []
    assert client.get_multi([*ITEMS, "absent"]) == ITEMS
    assert client.set("large", LARGE) and client.get("large") == LARGE
    with pytest.raises(pylibmc.TooBig):
        client.set("large", OVERSIZED)

    client.set("counter", 41)
    assert client.incr("counter") == 42
    value, token = client.gets("counter")
    assert value == 42  # An int again, so incr has kept the flags.
    assert client.cas("counter", {"now": "a dict"}, token)
    assert not client.cas("counter", 0, token)
    assert client.get("counter") == {"now": "a dict"}
    with pytest.raises(pylibmc.NotFound):
        client.incr("absent")

    assert client.touch("counter", 100) and not client.touch("absent", 100)
    assert client.delete("counter") and not client.delete("counter")
    [(_, stats)] = client.get_stats()
    assert int(stats["curr_items"]) == len(ITEMS)
    assert client.flush_all() and client.get_multi([*ITEMS]) == {}


def test_python_binary_memcached(server: Server) -> None:
    # Given credentials, it asks for SASL and carries on when the server has none.
    client = bmemcached.Client([server.address], "user", "password")
    assert client.set_multi(ITEMS) == []
    assert client.get_multi([*ITEMS, "absent"]) == ITEMS
    assert client.incr("counter", 1, default=7) == 7
    assert client.incr("counter", 1) == 8
    assert int(client.stats()[server.address]["curr_items"]) == len(ITEMS) + 1
    assert int(client.stats("settings")[server.address]["maxconns"]) == 1024


def meta_client(server: Server) -> meta.CacheApi:
    pools = meta.connection_pool_factory_builder(recv_timeout=PATIENCE_SECONDS)
    return meta.CacheClient.cache_client_from_servers([meta.ServerAddress(HOST, server.port)], pools)


def test_meta_memcache(server: Server) -> None:
    client = meta_client(server)
    for key, value in ITEMS.items():
        client.set(key, value, ttl=300, no_reply=True)
    assert {key.key: value for key, value in client.multi_get(ITEMS).items()} == ITEMS
    assert client.set("a key that needs base64: é", [1, 2], ttl=300)
    assert client.get("a key that needs base64: é") == [1, 2]
    assert client.delta_initialize_and_get("counter", 5, initial_value=10, initial_ttl=300) == 10
    assert client.delta_and_get("counter", 5) == 15
    _, token = client.get_cas("key:1")
    assert client.set("key:1", "first", ttl=300, cas_token=token)
    assert not client.set("key:1", "second", ttl=300, cas_token=token)


def test_meta_memcache_gives_a_lease_to_one_of_a_herd(server: Server) -> None:
    policy = meta.LeasePolicy(miss_retries=PATIENCE_SECONDS * 10, miss_retry_wait=0.1, wait_backoff_factor=1)

    def recomputes(version: str) -> bool:
        client = meta_client(server)
        value, token = client.get_or_lease_cas("report", policy)
        if value is None:
            assert client.set("report", version, ttl=300, cas_token=token)
        else:
            assert value in ("first", version)
        return value is None

    client = meta_client(server)
    with ThreadPoolExecutor(12) as herd:
        assert sum(herd.map(recomputes, ["first"] * 12)) == 1
        # A stale item is still served, while one client recomputes it.
        assert client.delete("report", stale_policy=meta.StalePolicy(mark_stale_on_deletion_ttl=300))
        assert sum(herd.map(recomputes, ["second"] * 12)) == 1
    assert client.get("report") == "second"


@pytest.mark.parametrize("backend", [PyMemcacheCache, PyLibMCCache])
def test_django(server: Server, backend: type) -> None:
    cache = backend(server.address, {})
    assert cache.set_many(ITEMS) == []
    assert cache.get_many(ITEMS) == ITEMS
    assert cache.add("lock", 1) and not cache.add("lock", 2)
    assert cache.incr("lock", 10) == 11 and cache.decr("lock") == 10
    assert cache.get_or_set("page", {"title": "é"}) == cache.get("page") == {"title": "é"}

    # Django sends a timeout of over 30 days as a Unix time, and one of 0 as -1, which pylibmc itself refuses.
    cache.set("lasting", "x", timeout=60 * 86400)
    assert cache.get("lasting") == "x"
    if backend is PyMemcacheCache:
        cache.set("brief", "x", timeout=0)
        assert cache.touch("lasting", 0) and cache.get_many(["brief", "lasting"]) == {}
    cache.clear()
    assert cache.get_many(ITEMS) == {}
