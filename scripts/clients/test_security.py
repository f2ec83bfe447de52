"""TLS and logins, with clients that share no code with the server."""

import socket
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


def issue(key: Path, authority: Path, *options: str | Path) -> Path:
    """A certificate from plain `openssl x509 -req`, which is X.509 v1 before OpenSSL 3.2."""
    request = run("openssl", "req", "-new", "-key", key, "-subj", f"/CN={key.stem}")
    path = key.with_suffix(".crt")
    signer: list[str | Path] = ["-CA", authority, "-CAkey", authority.with_name("key.pem")]
    run("openssl", "x509", "-req", *signer, "-out", path, *options, stdin=request)
    return path


@pytest.mark.parametrize(
    "generator",
    [
        "genrsa 3072",
        "genrsa -traditional 2048",
        "ecparam -genkey -name prime256v1",
        "ecparam -genkey -name secp384r1",
        "ecparam -genkey -name secp521r1",
        "genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256",
        "genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-521",
        "genpkey -algorithm ed25519",
    ],
)
def test_server_keys_and_certificates_as_openssl_makes_them(certificate: Path, generator: str) -> None:
    key = certificate.with_name("server.key")
    key.write_text(run("openssl", *generator.split()))
    with shardcached("-Z", "-o", f"ssl_chain_cert={issue(key, certificate)},ssl_key={key}") as server:
        for version in ["-tls1_2", "-tls1_3"]:
            options = f"-quiet -crlf -verify_return_error {version} -connect {server.address}"
            replies = run("openssl", "s_client", *options.split(), "-CAfile", certificate, stdin="mn\nquit\n")
            assert replies == "MN\n"


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
@pytest.mark.parametrize("generator", ["genrsa 2048", "ecparam -genkey -name secp521r1"])
def test_client_certificates_as_openssl_makes_them(
    certificate: Path, capfd: pytest.CaptureFixture[str], generator: str, version: ssl.TLSVersion
) -> None:
    directory = certificate.with_name("clients")
    directory.mkdir()
    authority, stranger, key = directory / "authority.pem", directory / "stranger.pem", directory / "web.key"
    authority_key = directory / "key.pem"
    for path in [authority_key, key]:
        path.write_text(run("openssl", *generator.split()))
    run("openssl", "req", "-x509", "-subj", "/CN=authority", "-key", authority_key, "-out", authority)
    run("openssl", "req", "-x509", "-subj", "/CN=authority", "-key", key, "-out", stranger)
    authorities = directory / "authorities.pem"
    authorities.write_text(run("openssl", "x509", "-in", authority, "-addtrust", "clientAuth"))
    files = f"ssl_chain_cert={certificate},ssl_key={certificate.with_name('key.pem')}"

    with shardcached("-Z", "-o", f"{files},ssl_ca_cert={authorities},ssl_verify_mode=2") as server:

        def ask(identity: Path, identity_key: Path) -> bytes:
            context = ssl.create_default_context(cafile=certificate)
            context.maximum_version = version
            context.load_cert_chain(identity, identity_key)
            stream = socket.create_connection((HOST, server.port), PATIENCE_SECONDS)
            with context.wrap_socket(stream, server_hostname=HOST) as client:
                client.sendall(b"mn\r\n")
                return client.recv(4)

        assert ask(issue(key, authority), key) == b"MN\r\n"
        assert ask(authority, authority_key) == b"MN\r\n"
        with pytest.raises(OSError):
            ask(stranger, key)
        assert f"refused the TLS connection of {HOST}:" in capfd.readouterr().err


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
