from collections.abc import Iterator

import pytest
from processes import Server, shardcached


@pytest.fixture
def server() -> Iterator[Server]:
    with shardcached() as started:
        yield started
