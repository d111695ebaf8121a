import os

import pytest
from hypothesis import settings

from tests.cluster_of_two import HOST
from warmpod.api.settings import Settings
from warmpod.snapshot.manifest import RULES, Manifest
from warmpod.store.local import Store

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def node(tmp_path):
    """Settings whose folders are all under the test's own."""
    folders = {"state_dir": str(tmp_path / "state"), "run_dir": str(tmp_path / "run")}
    return Settings(**folders, containerd=str(tmp_path / "no.sock"))


@pytest.fixture
def store(node):
    return Store(node.store_dir)


@pytest.fixture
def publish(store):
    def publish(workload="0" * 32, host=HOST, created=1.0, facts=(), **fields):
        key = {"namespace": "prod", "container": "server", **fields}
        manifest = Manifest(
            created=created,
            donor="llm-0",
            image="llm:1",
            key=key,
            host=host,
            cold_start_seconds=60,
            pause_seconds=2,
            **{"rules": RULES, **dict(facts)},
        )
        with store.staging() as staged:
            os.mkdir(staged.images)
            for path in (
                f"{staged.images}/pages-1.img",
                f"{staged.images}/files.img",
                staged.inputs,
            ):
                with open(path, "wb") as file:
                    file.write(os.urandom(1000))
            return store.publish(staged, manifest, workload)

    return publish
