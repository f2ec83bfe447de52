"""Real clients as tenants of one server: by login, by certificate and through twemproxy."""

import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import bmemcached
import pymemcache
import pytest
from documented import code_blocks
from processes import HOST, PATIENCE_SECONDS, Server, reserved_port, run, shardcached
from test_multiple_servers import twemproxy

# The longest key among them.
KEYS = ["k" * 250, *(f"key:{number}" for number in range(50))]


@contextmanager
def with_tenants(directory: Path, tenants: str, *flags: str) -> Iterator[Server]:
    (directory / "tenants.toml").write_text(tenants)
    with shardcached("--tenants", str(directory / "tenants.toml"), *flags) as server:
        yield server


def check_apart(first: pymemcache.Client, second: pymemcache.Client) -> None:
    for key in KEYS:
        assert first.set(key, b"first" * 2000) and second.get(key) is None and second.set(key, b"second")
    assert first.get_multi(KEYS) == dict.fromkeys(KEYS, b"first" * 2000)
    assert all(map(first.delete, KEYS))
    assert first.get_multi(KEYS) == {}
    assert second.get_multi(KEYS) == dict.fromkeys(KEYS, b"second")


def test_by_login_with_the_documented_file(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    (tmp_path / "passwords").write_text("shop:pw\nreports:pw\nother:pw\n")
    monkeypatch.setenv("MEMCACHED_SASL_PWDB", str(tmp_path / "passwords"))
    with reserved_port() as port:
        tenants = code_blocks("tenants.md", "The file", "toml")[0].replace("11212", str(port))
        with with_tenants(tmp_path, tenants, "-S") as server:
            shop, reports, other = (
                bmemcached.Client([server.address], user, "pw") for user in ["shop", "reports", "other"]
            )
            batch = pymemcache.Client((HOST, port), default_noreply=False)
            check_apart(batch, other)
            check_apart(batch, shop)
            with pytest.raises(bmemcached.exceptions.MemcachedException, match="Permission denied"):
                reports.set("key:1", b"changed")
            assert other.flush_all() and other.get("key:1") is None
            assert reports.get("key:1") == b"second"
            assert reports.stats()[server.address]["curr_items"] == str(len(KEYS)).encode()


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
@pytest.mark.parametrize("has_passwords", [False, True])
def test_by_certificate(tmp_path: Path, version: ssl.TLSVersion, has_passwords: bool) -> None:
    def make(name: str, options: str) -> Path:
        path = tmp_path / f"{name}.pem"
        path.write_text(run(*f"openssl req -x509 -newkey ed25519 -nodes -keyout - {options}".split()))
        return path

    authority = make("authority", f"-subj /CN=cache -addext subjectAltName=IP:{HOST}")
    signed = f"-CA {authority} -CAkey {authority}"
    identities = [
        make("shop", f"{signed} -subj /O=Firm/CN=shop"),
        make("blog", f"{signed} -subj /CN=host7 -addext subjectAltName=URI:spiffe://firm/blog"),
        make("reports", f"{signed} -subj /CN=host8 -addext subjectAltName=DNS:reports.firm"),
        make("stranger", f"{signed} -subj /CN=stranger"),
    ]
    tenants = "[tenants.shop]\nusers = ['shop']\nread_only_users = ['reports.firm']\n"
    tenants += "[tenants.blog]\nusers = ['spiffe://firm/blog']"
    (tmp_path / "passwords").write_text("shop:pw\n")
    flags = ["-Z", "-o", f"ssl_chain_cert={authority},ssl_ca_cert={authority},ssl_verify_mode=2"]
    flags += ["-Y", str(tmp_path / "passwords")] if has_passwords else []
    with with_tenants(tmp_path, tenants, *flags) as server:

        def connect(identity: Path) -> pymemcache.Client:
            context = ssl.create_default_context(cafile=authority)
            context.maximum_version = version
            context.load_cert_chain(identity)
            options = {"tls_context": context, "default_noreply": False, "timeout": PATIENCE_SECONDS}
            return pymemcache.Client(server.address, **options)

        shop, blog, reports, stranger = map(connect, identities)
        assert blog.set("first", b"no login")
        check_apart(blog, shop)
        with pytest.raises(pymemcache.MemcacheClientError, match="read-only"):
            reports.touch("key:1", 1)
        assert reports.get("key:1") == b"second"
        if has_passwords:
            with pytest.raises(pymemcache.MemcacheClientError, match="unauthenticated"):
                stranger.get("key:1")
            # A client that logs in all the same does not leave its password in the cache.
            assert connect(identities[0]).set("login", b"shop pw") and shop.get("login") is None
        else:
            assert stranger.get("key:1") is None


def test_through_twemproxy_and_with_stock_tools(tmp_path: Path) -> None:
    with reserved_port() as blog_port, reserved_port() as shop_port, reserved_port() as blog_front:
        tenants = f"[tenants.blog]\nlisten = ['{HOST}:{blog_port}']\n"
        tenants += f"[tenants.shop]\nlisten = ['{HOST}:{shop_port}']"
        with reserved_port() as shop_front, with_tenants(tmp_path, tenants):
            pools = [("blog", blog_front, blog_port), ("shop", shop_front, shop_port)]
            pool = "{}:\n  listen: 127.0.0.1:{}\n  servers:\n    - 127.0.0.1:{}:1\n"
            (tmp_path / "nutcracker.yml").write_text("".join(pool.format(*it) for it in pools))
            with twemproxy(tmp_path, shop_front) as shop:
                check_apart(pymemcache.Client((HOST, blog_front), default_noreply=False), shop)
            run("memcflush", f"--servers={HOST}:{blog_port}")
            for port, count in [(blog_port, 0), (shop_port, len(KEYS))]:
                assert f"curr_items: {count}\n" in run("memcstat", f"--servers={HOST}:{port}")
                assert (
                    len(re.findall("^add ", run("memcached-tool", f"{HOST}:{port}", "dump"), re.M)) == count
                )
            _heading, *classes = run("memcached-tool", f"{HOST}:{shop_port}", "display").splitlines()
            assert sum(int(row.split()[4]) for row in classes) == len(KEYS)
