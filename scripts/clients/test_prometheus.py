"""`--metrics`, as Prometheus and its linter see it."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pymemcache
from processes import HERE, HOST, PATIENCE_SECONDS, eventually, reserved_port, run, serving, shardcached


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


def test_promtool_has_no_complaint() -> None:
    with used_server() as address:
        page = fetch(f"http://{address}/metrics")
    assert "memcached_slab_current_items" in page
    run("promtool", "check", "metrics", stdin=page)


def test_prometheus_scrapes_and_answers_a_dashboards_queries(tmp_path: Path) -> None:
    with used_server() as address, reserved_port() as port:
        config = "global: {scrape_interval: 1s}\n" + documented("yaml").replace("127.0.0.1:9150", address)
        (tmp_path / "prometheus.yml").write_text(config)
        command = [
            "prometheus",
            f"--config.file={tmp_path}/prometheus.yml",
            f"--storage.tsdb.path={tmp_path}/data",
            f"--web.listen-address={HOST}:{port}",
        ]

        def query(expression: str) -> list[float]:
            try:
                answer = fetch(f"http://{HOST}:{port}/api/v1/query?{urlencode({'query': expression})}")
            except HTTPError as error:
                assert error.code == 503, "only a Prometheus that is still starting may refuse"
                return []
            return [float(series["value"][1]) for series in json.loads(answer)["data"]["result"]]

        with serving(command, port):
            eventually(lambda: query("up * memcached_up") == [1])
            assert query("memcached_current_items") == query("sum(shardcached_shard_items)") == [100]
            gets = 'sum(memcached_commands_total{command="get",status=~"%s"})'
            assert query(f"{gets % 'hit'} / {gets % 'hit|miss'}") == [0.8]
            [median] = query(
                'histogram_quantile(0.5, shardcached_command_duration_seconds_bucket{kind="set"})'
            )
            assert 0 < median < PATIENCE_SECONDS
            eventually(lambda: all(map(query, documented("promql").split("\n\n"))))
