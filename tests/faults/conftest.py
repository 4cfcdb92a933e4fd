import contextlib

import pytest


@pytest.fixture(scope="session")
def full(request):
    return request.config.getoption("--full")


@pytest.fixture(scope="session")
def workers(request):
    return f"--workers={request.config.getoption('--workers')}"


@pytest.fixture(scope="package")
def shared_cluster(tmp_path_factory, workers):
    from faults.cluster import Cluster

    with Cluster.start(tmp_path_factory.mktemp("cluster"), workers) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """Whatever a test does to it, it must come to rest afterwards."""
    shared_cluster.wait_until_whole()
    yield shared_cluster
    shared_cluster.check_at_rest()


@pytest.fixture
def clients(loop):
    """Makes clients of the blocking SDK for even numbers, and of the asyncio one for odd."""
    import gatrack
    from blocking import Blocking

    def make(address, number=0, **options):
        if number % 2:
            client = Blocking(gatrack.AsyncClient(address, **options), loop)
        else:
            client = gatrack.Client(address, **options)
        stack.callback(client.close)
        return client

    with contextlib.ExitStack() as stack:
        yield make


@pytest.fixture
def report(request):
    """Prints a row's figures. Call it before asserting on them, so that a miss shows them too."""

    def report(**figures):
        print(f"\n{request.node.name.removeprefix('test_').replace('_', ' ')}")
        for name, value in figures.items():
            shown = round(value, 3) if isinstance(value, float) else value
            print(f"    {name.replace('_', ' '):<36}{shown}", flush=True)

    return report
