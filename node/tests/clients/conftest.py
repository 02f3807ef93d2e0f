import itertools
import os
import shutil

import pytest

from harness import Swarm, dunlin

BUCKET_NUMBERS = itertools.count()


@pytest.fixture(scope="session", autouse=True)
def only_loopback(tmp_path_factory):
    """Cuts every client off from the developer's own accounts, swarms and proxies."""
    binary = os.environ["DUNLIN_BIN"]
    for name in list(os.environ):
        if name.startswith(("AWS_", "DUNLIN_", "RCLONE_")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    nowhere = str(tmp_path_factory.mktemp("home") / "none")
    for name in ["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "RCLONE_CONFIG", "NETRC"]:
        os.environ[name] = nowhere
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", DUNLIN_BIN=binary)


def swarms(tmp_path_factory):
    folders = []

    def start(*settings, nodes=3):
        folders.append(tmp_path_factory.mktemp("swarm"))
        return Swarm(folders[-1], nodes, settings)

    yield start
    for folder in folders:
        dunlin("--swarm", folder, "swarm", "down")
        shutil.rmtree(folder)


start_for_all = pytest.fixture(scope="session")(swarms)
start = pytest.fixture()(swarms)


@pytest.fixture(scope="session")
def swarm(start_for_all):
    """Three nodes that no test harms."""
    return start_for_all()


@pytest.fixture
def s3(swarm):
    return swarm.s3()


@pytest.fixture
def bucket(s3):
    name = f"bucket-{next(BUCKET_NUMBERS)}"
    s3.create_bucket(Bucket=name)
    return name
