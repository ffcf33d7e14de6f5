"""Options and fixtures for every lab test. See docs/lab.md."""

from contextlib import contextmanager

import pytest

pytest.register_assert_rewrite("harness")

from harness import debian, guests, install, kubernetes_chart
from harness.fabric import Fabric
from harness.kubernetes import Kubernetes
from harness.machines import Lab
from harness.rollout import Rollout
from harness.runtimes import Runtimes


def pytest_addoption(parser):
    parser.addoption("--release", type=int, choices=debian.SUITES, default=debian.DEFAULT_RELEASE)


def pytest_report_header(config):
    return f"guests: Debian {config.getoption('release')}"


@pytest.fixture(scope="session")
def release(request):
    return request.config.getoption("release")


@contextmanager
def installed(shape, release):
    """Boots the guests unless they are up already."""
    install.product()  # Builds before anybody has to wait for the lock.
    with guests.locked():
        was_up = shape.running()
        try:
            lab = shape.up(release)
            install.install(lab)
            yield lab
        finally:
            if not was_up:
                guests.down(keep_logs=True)


@pytest.fixture(scope="session")
def cluster(release):
    """The lab, with nothing restored between cases."""
    with installed(Lab, release) as lab:
        yield lab


@pytest.fixture
def lab(cluster):
    """The lab at its healthy baseline, to which it returns after the case."""
    yield cluster
    cluster.each(lambda node: node.restore())


@pytest.fixture(scope="session")
def fabric_as_it_is(release):
    with installed(Fabric, release) as fabric:
        yield fabric


@pytest.fixture
def fabric(fabric_as_it_is):
    """The fabric at its healthy baseline, to which it returns after the case."""
    yield fabric_as_it_is
    fabric_as_it_is.each(lambda node: node.restore())


@pytest.fixture(scope="session")
def rollout_as_it_is(release):
    with installed(Rollout, release) as lab:
        yield lab


@pytest.fixture
def rollout(rollout_as_it_is):
    """The lab with Python at its baseline, to which it returns after the case."""
    yield rollout_as_it_is
    rollout_as_it_is.each(lambda node: node.restore())


@pytest.fixture(scope="session")
def runtimes_as_it_is(release):
    with installed(Runtimes, release) as runtimes:
        yield runtimes


@pytest.fixture
def runtimes(runtimes_as_it_is):
    """The node with the runtimes at its baseline, to which it returns after the case."""
    yield runtimes_as_it_is
    runtimes_as_it_is.node.restore()


@pytest.fixture(scope="session")
def kubernetes_as_it_is(release):
    with installed(Kubernetes, release) as kubernetes:
        kubernetes_chart.load_image(kubernetes)
        yield kubernetes


@pytest.fixture
def kubernetes(kubernetes_as_it_is):
    """Both nodes at their baseline, with the package and the image, and containerd's low limit."""
    yield kubernetes_as_it_is
    kubernetes_as_it_is.each(lambda node: node.restore())
