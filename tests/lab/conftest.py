"""Options and fixtures for every lab test. See docs/lab.md."""

import pytest

pytest.register_assert_rewrite("harness")

from harness import debian, install, machines


def pytest_addoption(parser):
    parser.addoption("--release", type=int, choices=debian.SUITES, default=debian.DEFAULT_RELEASE)


def pytest_report_header(config):
    return f"guests: Debian {config.getoption('release')}"


@pytest.fixture(scope="session")
def release(request):
    return request.config.getoption("release")


@pytest.fixture(scope="session")
def cluster(release):
    """The lab, with nothing restored between cases. Boots it unless it is up already."""
    install.product()  # Builds before anybody has to wait for the lock.
    with machines.locked():
        was_up = machines.running()
        try:
            lab = machines.up(release)
            install.install(lab)
            yield lab
        finally:
            if not was_up:
                machines.down(keep_logs=True)


@pytest.fixture
def lab(cluster):
    """The lab at its healthy baseline, to which it returns after the case."""
    yield cluster
    cluster.each(lambda node: node.restore())
