"""A real tiny encoder, added to the running cluster."""

import numpy as np
import pytest
from torch.nn.functional import normalize
from transformers import AutoTokenizer

from tests.pooling import alone, save_tiny_pooling


@pytest.fixture
def folder(server, tmp_path):
    fields = {"name": "embed", "model": str(save_tiny_pooling(tmp_path))}
    server.http.post("/admin/models", json=fields).raise_for_status()
    yield tmp_path
    server.http.delete("/admin/models/embed").raise_for_status()


def test_both_doors_embed_as_transformers_does(server, tenant, folder):
    server.wait_until_ready()
    texts = ["a" * 90 + " " + "b c " * 210, *(f"Text {n} " + "word " * n for n in range(80))]
    inputs = AutoTokenizer.from_pretrained(folder)(texts)["input_ids"]
    expected = np.array([normalize(each.mean(0), dim=0) for each in alone(folder, "embed", inputs)])
    assert len(inputs[0]) == 512  # all of the context

    answer = server.openai(tenant).embeddings.create(model="embed", input=texts)
    np.testing.assert_allclose([each.embedding for each in answer.data], expected, atol=1e-4)
    assert answer.usage.prompt_tokens == sum(map(len, inputs))

    result = server.handle.embed.remote(inputs[:3], tenant, model="embed").result()
    np.testing.assert_allclose(result["embeddings"], expected[:3], atol=1e-4)
    with pytest.raises(ValueError, match="can only embed, and not rerank"):
        server.handle.rerank.remote("a", ["b"], tenant, model="embed").result()
