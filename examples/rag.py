"""Answer a question from a few notes: embed, retrieve, rerank, and ask the chat model.

Start the models first, with `make serve CONFIG=configs/rag.yaml`.
"""

import argparse
from typing import Any

import httpx
import numpy as np

NOTES = [
    "The first ferry to Skarvoy leaves the north pier at 6:40 in the morning.",
    "The last ferry back from Skarvoy leaves at 21:15, and at 19:30 on Sundays.",
    "Bicycles travel free on the ferry, but a car needs a booking.",
    "The lighthouse on Skarvoy was built in 1874, and is open from May to September.",
    "The harbour bakery opens at 7:00 and is known for its cardamom buns.",
    "Puffins nest on the western cliffs from April until early August.",
    "The island's only cash machine is in the post office.",
    "The campsite by the south beach has forty pitches and hot showers.",
    "The bus from the airport reaches the north pier in 25 minutes.",
    "Fishing from the pier needs no licence, but the lake does.",
]
RETRIEVED, KEPT = 5, 2

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question", nargs="?", default="When does the first ferry to Skarvoy leave?")
parser.add_argument("--url", default="http://127.0.0.1:8000")
args = parser.parse_args()


def post(route: str, **body: object) -> Any:
    response = httpx.post(f"{args.url}/v1/{route}", json=body, timeout=300)
    if response.is_error:
        raise SystemExit(response.json()["error"]["message"])
    return response.json()


def embed(texts: list[str]) -> Any:
    data = post("embeddings", model="embed", input=texts)["data"]
    return np.array([each["embedding"] for each in data])


# The vectors have length 1, so their dot product is their cosine similarity.
similarity = embed(NOTES) @ embed([args.question])[0]
found = [NOTES[index] for index in np.argsort(-similarity)[:RETRIEVED]]

# A reranker reads the question and a note together, which is slower and more exact.
ranked = post("rerank", model="rerank", query=args.question, documents=found, top_n=KEPT)["results"]
for result in ranked:
    print(f"{result['relevance_score']:6.2f}  {found[result['index']]}")

context = "\n".join(found[result["index"]] for result in ranked)
prompt = f"{context}\n\nAnswer in one sentence, from the text above: {args.question}"
messages = [{"role": "user", "content": prompt}]
reply = post("chat/completions", model="chat", messages=messages, temperature=0, max_tokens=60)
print("\n" + reply["choices"][0]["message"]["content"])
