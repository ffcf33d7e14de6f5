"""Options and fixtures for every lab test. See tests/lab/README.md."""

import pytest

pytest.register_assert_rewrite("harness")

from harness import debian, guests, install, kubernetes_chart, shards
from harness.fabric import Fabric
from harness.kubernetes import Kubernetes
from harness.machines import Lab
from harness.rollout import Rollout
from harness.runtimes import Runtimes


def pytest_addoption(parser):
    parser.addoption("--release", type=int, choices=debian.SUITES, default=debian.DEFAULT_RELEASE)
    parser.addoption("--shard", type=shards.Shard.parse, metavar="N/COUNT")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if shard := config.getoption("shard"):
        ours = shard.files([item.path for item in items])
        config.hook.pytest_deselected(items=[item for item in items if item.path not in ours])
        items[:] = [item for item in items if item.path in ours]


def pytest_report_header(config):
    return f"guests: Debian {config.getoption('release')}"


@pytest.fixture(scope="session")
def release(request):
    return request.config.getoption("release")


def fixtures_of(shape, name, prepare=lambda _: None):
    """The guests with the product: as they are, under `name`, and restored after each case."""

    @pytest.fixture(scope="session", name=name)
    def as_it_is(release):
        install.product()  # Builds before anybody has to wait for the lock.
        with guests.locked():
            was_up = shape.running()
            try:
                lab = shape.up(release)
                install.install(lab)
                prepare(lab)
                yield lab
            finally:
                if not was_up:
                    guests.down(keep_logs=True)

    @pytest.fixture
    def restored(request):
        lab = request.getfixturevalue(name)
        yield lab
        lab.each(lambda node: node.restore())

    return as_it_is, restored


cluster, lab = fixtures_of(Lab, "cluster")
fabric_as_it_is, fabric = fixtures_of(Fabric, "fabric_as_it_is")
rollout_as_it_is, rollout = fixtures_of(Rollout, "rollout_as_it_is")
runtimes_as_it_is, runtimes = fixtures_of(Runtimes, "runtimes_as_it_is")
# At their baseline, these nodes have containerd's low limit.
kubernetes_as_it_is, kubernetes = fixtures_of(
    Kubernetes, "kubernetes_as_it_is", kubernetes_chart.load_image
)
