import logging
import shutil

import pytest

# Fixtures import what they need, so that the engine's tests run where only torch is installed.
CLUSTERS = ("test_chaos.py", "test_lifecycle.py", "_cluster.py", "/live/")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker runs the clusters in turn, the most sensitive last, and another all the rest."""

    def place(item):
        return next((n for n, part in enumerate(CLUSTERS) if part in item.nodeid), len(CLUSTERS))

    items.sort(key=place)
    for item in items:
        item.add_marker(
            pytest.mark.xdist_group("clusters" if place(item) < len(CLUSTERS) else "rest")
        )


@pytest.fixture(scope="session")
def real_model():
    from cluster.config import Settings

    return Settings().source().fetch()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, real_model):
    """Random weights behind the real tokenizer."""
    from tests.tiny import save_tiny_model

    folder = tmp_path_factory.mktemp("tiny")
    save_tiny_model(folder, vocab_size=49152, max_position_embeddings=8192, eos_token_id=2)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(real_model / name, folder)
    return folder


@pytest.fixture
def redis_server(tmp_path):
    from tests.servers import RedisServer

    server = RedisServer(tmp_path).start()
    yield server
    server.stop()


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def serve_log(caplog):
    """What our code logs. Ray keeps its logger from passing records up to pytest's."""
    logger = logging.getLogger("ray.serve")
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, logger.name):
        yield caplog
    logger.removeHandler(caplog.handler)
