"""PHP, Ruby and Node. Each program beside this file makes its own assertions."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from processes import HERE, HOST, Server, run


@pytest.mark.parametrize("protocol", ["text", "binary"])
def test_php_memcached(server: Server, protocol: str) -> None:
    assert run("php", "-d", "zend.assertions=1", HERE / "cache.php", HOST, str(server.port), protocol) == "ok"


def test_php_session_locking_loses_no_update(server: Server) -> None:
    def visit(times: int) -> int:
        return int(run("php", HERE / "session.php", server.address, str(times)))

    with ThreadPoolExecutor(6) as browsers:
        assert max(browsers.map(visit, [25] * 6)) == 150
    assert visit(1) == 151


def test_ruby_dalli(server: Server) -> None:
    assert run("ruby", HERE / "dalli.rb", server.address) == "ok\n"


def test_node_memjs(server: Server) -> None:
    assert run("node", HERE / "memjs.js", server.address) == "ok\n"
