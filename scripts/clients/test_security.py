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


@pytest.mark.parametrize("kind", ["v1", "authority"])
def test_a_refused_client_certificate_is_logged_with_a_cure_that_works(
    certificate: Path, capfd: pytest.CaptureFixture[str], kind: str
) -> None:
    key, extensions = certificate.with_name("client.key"), certificate.with_name("extensions")
    key.write_text(run("openssl", "genrsa", "2048"))
    extensions.write_text("basicConstraints=CA:FALSE\n")
    trusted = certificate.read_text()
    if kind == "v1":
        refused = issue(key, certificate).rename(key.with_name("refused.crt"))
        if "Version: 1" not in run("openssl", "x509", "-text", "-in", refused):
            pytest.skip("this OpenSSL no longer makes v1 certificates")
        cured = issue(key, certificate, "-extfile", extensions)
    else:
        refused, cured = key.with_name("refused.crt"), key.with_name("cured.crt")
        for path, is_authority in [(refused, "TRUE"), (cured, "FALSE")]:
            options = f"-x509 -subj /CN={path.stem} -addext basicConstraints=critical,CA:{is_authority}"
            run("openssl", "req", *options.split(), "-key", key, "-out", path)
            trusted += path.read_text()
    authorities = key.with_name("authorities.pem")
    authorities.write_text(trusted)
    files = f"ssl_chain_cert={certificate},ssl_key={certificate.with_name('key.pem')}"

    with shardcached("-Z", "-o", f"{files},ssl_ca_cert={authorities},ssl_verify_mode=2") as server:

        def connect(identity: Path) -> ssl.SSLSocket:
            context = ssl.create_default_context(cafile=certificate)
            context.load_cert_chain(identity, key)
            stream = socket.create_connection((HOST, server.port), PATIENCE_SECONDS)
            return context.wrap_socket(stream, server_hostname=HOST)

        with connect(cured) as client:
            client.sendall(b"mn\r\n")
            assert client.recv(4) == b"MN\r\n"
        with connect(refused) as client:
            peer = f"{HOST}:{client.getsockname()[1]}"
            with pytest.raises(OSError):
                client.recv(1)
        assert any(
            peer in line and kind in line and "CA:FALSE" in line
            for line in capfd.readouterr().err.splitlines()
        )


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
