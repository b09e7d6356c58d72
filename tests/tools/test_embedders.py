"""Real embedders and a reranker, through their usual clients, against sentence-transformers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.servers import ROOT, Server

ENVIRONMENT = Path(os.environ.get("WARMFRONT_EMBEDDERS", ""))
MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
)

pytestmark = pytest.mark.skipif(
    not ENVIRONMENT.name, reason="WARMFRONT_EMBEDDERS is unset: run `make test-tools`"
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """That of the example, with one more embedder."""
    config = yaml.safe_load((ROOT / "configs/rag.yaml").read_text())["applications"][0]["args"]
    config["models"]["e5"] = {"model": MODELS[1]}
    for key, model in config["models"].items():
        model["served_model_name"] = [key, model["model"]]
    with Server.configured(tmp_path_factory.mktemp("embedders"), **config) as server:
        yield server


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout


def test_they_agree_with_sentence_transformers(server):
    script = Path(__file__).with_name("embedders") / "compare.py"
    differences = json.loads(output_of(ENVIRONMENT / "bin/python", script, server.url))
    print(json.dumps(differences, indent=2))
    assert tuple(differences) == MODELS
    assert max(value for cases in differences.values() for value in cases.values()) < 1e-3


def test_the_example_answers_from_the_passage_that_it_found(server):
    printed = output_of(sys.executable, ROOT / "examples/rag.py", "--url", server.url)
    print(printed)
    best, *_, answer = printed.strip().splitlines()
    assert "6:40" in best
    assert "6:40" in answer
