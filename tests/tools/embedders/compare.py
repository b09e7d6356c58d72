"""Runs in the clients' environment. Prints their largest differences from sentence-transformers.

`compare.py URL` needs a cluster that serves the models under their own names. `compare.py fetch`
downloads them.
"""

import json
import sys

import cohere
import numpy as np
from langchain_openai import OpenAIEmbeddings
from openai import OpenAI
from sentence_transformers import CrossEncoder, SentenceTransformer

EMBEDDERS = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How long does sourdough take to rise?"
TEXTS = [
    "Bread",
    "A sourdough loaf rises for four to twelve hours, depending on the warmth of the room.",
    "  Leading spaces,\ttabs\nand a trailing newline\n",
    "Ünïcödé, 北京的面包, and an emoji 🍞",
    "A special token such as [SEP] or [CLS], spelled out.",
    *("The ferry leaves the north pier at dawn, and calls at three islands. " * n for n in (3, 14)),
]
OVERLONG = [*TEXTS, "Rye needs less kneading than wheat. " * 200, "Let it rest. " * 9000]
CUT = {"truncate_prompt_tokens": -1}


def distance(ours, theirs):
    assert np.shape(ours) == np.shape(theirs)
    return float(np.abs(np.array(ours) - theirs).max())


def embedder_differences(url, name):
    client, oracle = OpenAI(base_url=f"{url}/v1", api_key="unused"), SentenceTransformer(name)

    def embed(texts, **options):
        answer = client.embeddings.create(model=name, input=texts, **options)
        return [each.embedding for each in answer.data]

    expected = oracle.encode(TEXTS)
    shortened = oracle.encode(TEXTS, truncate_dim=64, normalize_embeddings=True)
    langchain = OpenAIEmbeddings(
        model=name, base_url=f"{url}/v1", api_key="unused", check_embedding_ctx_length=False
    )
    return {
        "base64": distance(embed(TEXTS), expected),
        "floats": distance(embed(TEXTS, encoding_format="float"), expected),
        "token ids": distance(embed(oracle.tokenizer(TEXTS)["input_ids"]), expected),
        "dimensions": distance(embed(TEXTS, dimensions=64), shortened),
        "truncated": distance(embed(OVERLONG, extra_body=CUT), oracle.encode(OVERLONG)),
        "langchain": distance(langchain.embed_documents(TEXTS), expected),
        "langchain's query": distance(langchain.embed_query(TEXTS[1]), expected[1]),
    }


def reranker_differences(url):
    oracle = CrossEncoder(RERANKER)
    first, second = (kind("unused", base_url=url) for kind in (cohere.Client, cohere.ClientV2))

    def difference(client, query, texts, **options):
        results = client.rerank(model=RERANKER, query=query, documents=texts, **options).results
        scores = [each.relevance_score for each in results]
        assert sorted(each.index for each in results) == list(range(len(texts)))
        assert scores == sorted(scores, reverse=True)
        return distance(scores, oracle.predict([(query, texts[each.index]) for each in results]))

    cut = {"request_options": {"additional_body_parameters": CUT}}
    return {
        "cohere v1": difference(first, QUERY, TEXTS, return_documents=True),
        "cohere v2": difference(second, QUERY, TEXTS),
        "max_tokens_per_doc": difference(second, QUERY, OVERLONG, max_tokens_per_doc=4096),
        "a long query": difference(second, QUERY * 40, OVERLONG, **cut),
    }


if (argument := sys.argv[1]) == "fetch":
    [*map(SentenceTransformer, EMBEDDERS), CrossEncoder(RERANKER)]
else:
    differences = {name: embedder_differences(argument, name) for name in EMBEDDERS}
    print(json.dumps(differences | {RERANKER: reranker_differences(argument)}))
