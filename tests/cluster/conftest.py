import pytest

from cluster.autoscaled import Pool
from cluster.kube import Load
from cluster.namespace import new_namespace


@pytest.fixture(scope="session")
def cluster():
    with new_namespace() as own:
        yield own


@pytest.fixture(scope="session")
def pool(cluster):
    release = Pool(cluster)
    yield release.wait()
    release.helm("uninstall", "--ignore-not-found")


@pytest.fixture(scope="session")
def load(pool):
    return Load(pool, "load", clients=64, http_clients=8)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and (cluster := item.funcargs.get("cluster")):
        for words in (
            ("get", "pods,speculativeautoscalers", "--output=wide"),
            ("get", "events", "--field-selector=type=Warning"),
            ("logs", "--selector=app.kubernetes.io/name=specpool", "--prefix", "--tail=25", "--ignore-errors"),
        ):
            report.sections.append((" ".join(words[:2]), cluster.kubectl(*words, check=False).stdout))
    return report
