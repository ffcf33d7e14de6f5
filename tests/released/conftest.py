import pytest

import hosts


@pytest.fixture(params=hosts.KINDS)
def host(request, tmp_path):
    """Runs a test once for each kind of made-up host."""
    return hosts.make(request.param, tmp_path)


@pytest.fixture
def fleet(tmp_path):
    """One host of each kind."""
    return [hosts.make(kind, tmp_path) for kind in hosts.KINDS]
