"""TLS and logins, with clients that share no code with the server."""

import ssl
from collections.abc import Iterator
from pathlib import Path

import bmemcached
import pymemcache
import pytest
from processes import HOST, PATIENCE_SECONDS, Server, run, shardcached


@pytest.fixture
def certificate(tmp_path: Path) -> Path:
    path = tmp_path / "cert.pem"
    options = f"-x509 -newkey rsa:2048 -nodes -subj /CN=cache -addext subjectAltName=IP:{HOST}"
    run("openssl", "req", *options.split(), "-out", path, "-keyout", path.with_name("key.pem"))
    return path


@pytest.fixture
def tls_server(certificate: Path) -> Iterator[Server]:
    files = f"ssl_chain_cert={certificate},ssl_key={certificate.with_name('key.pem')}"
    with shardcached("-Z", "-o", files) as server:
        yield server


def test_pymemcache_over_tls(tls_server: Server, certificate: Path) -> None:
    context = ssl.create_default_context(cafile=certificate)
    client = pymemcache.Client(tls_server.address, tls_context=context, timeout=PATIENCE_SECONDS)
    items = {f"key:{number}": bytes([number]) * number * 5000 for number in range(100)}
    assert client.set_many(items) == []
    assert client.get_many(items) == items


@pytest.mark.parametrize("version", ["-tls1_2", "-tls1_3"])
def test_openssl_s_client(tls_server: Server, certificate: Path, version: str) -> None:
    options = f"-quiet -crlf -verify_return_error {version} -connect {tls_server.address}"
    requests = "set k 0 0 2\nhi\nget k\nquit\n"
    replies = run("openssl", "s_client", *options.split(), "-CAfile", certificate, stdin=requests)
    assert replies == "STORED\nVALUE k 0 2\nhi\nEND\n"


def test_python_binary_memcached_with_sasl(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    passwords = tmp_path / "passwords"
    passwords.write_text("alice:wonder-1and\n")
    monkeypatch.setenv("MEMCACHED_SASL_PWDB", str(passwords))
    with shardcached("-S") as server:
        client = bmemcached.Client([server.address], "alice", "wonder-1and")
        assert client.set("k", "private")
        with pytest.raises(bmemcached.exceptions.MemcachedException, match="Code: 32"):
            bmemcached.Client([server.address], "alice", "guess").get("k")
        with pytest.raises(bmemcached.exceptions.MemcachedException, match="Code: 32"):
            bmemcached.Client([server.address]).get("k")
        assert client.get("k") == "private"
