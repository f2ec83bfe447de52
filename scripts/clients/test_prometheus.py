"""`--metrics`, the alert rules and the dashboard, as Prometheus and its tools see them."""

import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pymemcache
from processes import HERE, HOST, PATIENCE_SECONDS, eventually, reserved_port, run, serving, shardcached

MONITORING = HERE / "../monitoring"


def fetch(url: str) -> str:
    with build_opener(ProxyHandler({})).open(url, timeout=PATIENCE_SECONDS) as response:
        return str(response.read().decode())


def documented(language: str) -> str:
    block = re.search(f"```{language}\n(.*?)```", (HERE / "../../docs/monitoring.md").read_text(), re.DOTALL)
    assert block
    return block[1]


@contextmanager
def used_server() -> Iterator[str]:
    """The metrics address of a server that holds 100 items, and has had 100 hits and 25 misses."""
    with reserved_port() as port, shardcached("--metrics", f"{HOST}:{port}") as server:
        client = pymemcache.Client(server.address)
        assert client.set_many({f"k{number}": b"x" * number**2 for number in range(100)}, noreply=False) == []
        assert len(client.get_many([f"k{number}" for number in range(125)])) == 100
        yield f"{HOST}:{port}"


def test_promtool_complains_only_of_the_names_that_the_exporter_chose() -> None:
    with used_server() as address:
        page = fetch(f"http://{address}/metrics")
    assert "memcached_slab_current_items" in page
    for name in ["uptime_seconds", "slab_items_evicted_time_seconds", "slab_mem_requested_bytes"]:
        page = page.replace(f"memcached_{name}", f"memcached_{name}_total")
    run("promtool", "check", "metrics", stdin=page)


@contextmanager
def prometheus(address: str, home: Path) -> Iterator[Callable[[str], list[float]]]:
    """Runs queries on a Prometheus that has scraped `address`."""
    config = "global: {scrape_interval: 1s}\n" + documented("yaml").replace("127.0.0.1:9150", address)
    (home / "prometheus.yml").write_text(config)
    with reserved_port() as port:
        command = [
            "prometheus",
            f"--config.file={home}/prometheus.yml",
            f"--storage.tsdb.path={home}/data",
            f"--web.listen-address={HOST}:{port}",
        ]

        def query(expression: str) -> list[float]:
            try:
                answer = fetch(f"http://{HOST}:{port}/api/v1/query?{urlencode({'query': expression})}")
            except HTTPError as error:
                assert error.code == 503, f"only a Prometheus that is still starting may refuse {expression}"
                return []
            return [float(series["value"][1]) for series in json.loads(answer)["data"]["result"]]

        with serving(command, port):
            eventually(lambda: query("up * memcached_up") == [1])
            yield query


def test_prometheus_scrapes_and_answers_the_documented_queries(tmp_path: Path) -> None:
    with used_server() as address, prometheus(address, tmp_path) as query:
        assert query("memcached_current_items") == query("sum(shardcached_shard_items)") == [100]
        gets = 'sum(memcached_commands_total{command="get",status=~"%s"})'
        assert query(f"{gets % 'hit'} / {gets % 'hit|miss'}") == [0.8]
        [median] = query('histogram_quantile(0.5, shardcached_command_duration_seconds_bucket{kind="set"})')
        assert 0 < median < PATIENCE_SECONDS
        eventually(lambda: all(map(query, documented("promql").split("\n\n"))))


def test_the_alert_rules_pass_their_tests() -> None:
    run("promtool", "test", "rules", MONITORING / "alerts.test.yml")
    tests = (MONITORING / "alerts.test.yml").read_text()
    for alert in re.findall(r"alert: (\w+)", (MONITORING / "alerts.yml").read_text()):
        assert f'alertname="{alert}"' in tests


def test_every_dashboard_query_and_every_alerts_metric_has_data(tmp_path: Path) -> None:
    dashboard = (MONITORING / "dashboard.json").read_text()
    dashboard = dashboard.replace("$instance", ".+").replace("$tenant", "default")
    panels = json.loads(dashboard.replace("$__rate_interval", "1m"))["panels"]
    unanswered = {target["expr"] for panel in panels for target in panel["targets"]}
    unanswered |= set(re.findall(r"label_values\((\w+)", dashboard))
    unanswered |= set(re.findall(r"\b(?:mem|shard)cached_\w+", (MONITORING / "alerts.yml").read_text()))

    pem = tmp_path / "server.pem"
    pem.write_text(run(*"openssl req -x509 -newkey ed25519 -nodes -subj /CN=cache -keyout -".split()))
    with reserved_port() as metrics_port, reserved_port() as plain_port, reserved_port() as no_source:
        flags = ["-Z", "-o", f"ssl_chain_cert={pem}", "-l", f"notls:{HOST}:{plain_port}", "-m", "8"]
        flags += ["--warm-from", f"{HOST}:{no_source}", "--tenants", str(tmp_path / "tenants.toml")]
        (tmp_path / "tenants.toml").write_text("[tenants.idle]")
        address = f"{HOST}:{metrics_port}"
        with shardcached(*flags, "--metrics", address), prometheus(address, tmp_path) as query:
            client = pymemcache.Client((HOST, plain_port))
            keys = [f"k{number}" for number in range(4000)]

            def has_data(expression: str) -> bool:
                return not all(map(math.isnan, query(expression)))

            def all_have_data() -> bool:
                client.set_many(dict.fromkeys(keys, b"x" * 1000))
                client.get_many(keys)
                unanswered.difference_update([query for query in unanswered if has_data(query)])
                return not unanswered

            eventually(all_have_data)
