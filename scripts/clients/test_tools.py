"""The command-line tools of libmemcached and memcached."""

import re
import socket
import subprocess

import pymemcache
from processes import HOST, PATIENCE_SECONDS, Server, run, shardcached

ITEMS = {f"key/{number}": b"x" * (10 if number % 2 else 5000) for number in range(100)}


def fill(server: Server) -> None:
    assert pymemcache.Client(server.address).set_many(ITEMS, noreply=False) == []


def test_memccapable_binary(server: Server) -> None:
    output = run("memccapable", "-h", HOST, "-p", str(server.port), "-t", "30", "-b")
    assert output.count("[pass]") == 27


def test_memccapable_text(server: Server) -> None:
    command = ["memccapable", "-h", HOST, "-p", str(server.port), "-t", "30", "-a"]
    output = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS).stdout
    # memcached 1.6.45 fails these two as well: it ignores surplus words after `delete KEY`.
    allowed = {"ascii delete", "ascii delete noreply"}
    passed = set(re.findall(r"(ascii [a-z ]+?) +\[pass\]", output))
    assert len(passed | allowed) == 27, output


def test_libmemcached_tools(server: Server) -> None:
    fill(server)
    servers = f"--servers={server.address}"
    run("memcping", servers)
    run("memcexist", servers, "key/1")
    assert "curr_items: 100\n" in run("memcstat", servers)
    assert run("memccat", servers, "key/1").strip() == "x" * 10
    run("memcflush", servers)
    assert pymemcache.Client(server.address).get_many(ITEMS) == {}


def test_memcached_tool_displays_classes_stats_and_settings(server: Server) -> None:
    fill(server)
    _heading, *classes = run("memcached-tool", server.address, "display").splitlines()
    assert [row.split()[4] for row in classes] == ["50", "50"]
    assert re.search(r"curr_items +100\s", run("memcached-tool", server.address, "stats"))
    assert re.search(r"maxconns +1024\s", run("memcached-tool", server.address, "settings"))


def test_memcached_tool_dump_restores_into_another_server(server: Server) -> None:
    fill(server)
    dump = run("memcached-tool", server.address, "dump").replace("\n", "\r\n")
    with shardcached() as copy, socket.create_connection((HOST, copy.port), PATIENCE_SECONDS) as connection:
        connection.sendall(dump.encode() + b"quit\r\n")
        assert connection.makefile("rb").read() == b"STORED\r\n" * len(ITEMS)
        assert pymemcache.Client(copy.address).get_many(ITEMS) == ITEMS
