"""The first token of a first and a second question about an image, on the real SmolVLM."""

import argparse
import base64
import io
import json
import random
import time
from collections import defaultdict
from typing import Any, NamedTuple

import httpx
from PIL import Image, ImageDraw

from benchmarks.cluster import running_cluster
from benchmarks.harness import Samples, report

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = "What color is the circle?", "What is the shape in the middle?"
SIZE = 1024, 768


class Reply(NamedTuple):
    first_token: float  # seconds
    text: str
    prompt_tokens: int
    cached_tokens: int


def drawing(color: str) -> str:
    """A `data:` URL that no cache has seen."""
    image, (width, height) = Image.new("RGB", SIZE, "white"), SIZE
    ImageDraw.Draw(image).circle((width / 2, height / 2), height / 3, color)
    image.paste(Image.frombytes("RGB", (4, 1), random.randbytes(12)))
    image.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def ask(client: httpx.Client, url: str, question: str) -> Reply:
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 12, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    began, moments, text, usage = time.perf_counter(), [], "", dict[str, Any]()
    with client.stream("POST", "/v1/chat/completions", json=body) as response:
        if response.is_error:
            raise RuntimeError(response.read().decode())
        for line in response.iter_lines():
            event = json.loads(line.removeprefix("data: ")) if line.startswith("data: {") else {}
            usage = event.get("usage") or usage
            if more := "".join(c["delta"].get("content") or "" for c in event.get("choices", ())):
                moments.append(time.perf_counter())
                text += more
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return Reply(moments[0] - began, text, usage["prompt_tokens"], cached)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    seconds: Samples = defaultdict(list)
    cached: Samples = defaultdict(list)
    with running_cluster(model=MODEL) as url, httpx.Client(base_url=url, timeout=600) as client:
        for _ in range(repeats):
            red = drawing("red")
            for side, image, question in (
                ("first", red, QUESTIONS[0]),
                ("second", red, QUESTIONS[1]),
                ("another image", drawing("blue"), QUESTIONS[0]),
            ):
                reply = ask(client, image, question)
                print(f"{side}: {question} {reply.text.strip()}")
                seconds[side].append(reply.first_token)
                cached[side].append(reply.cached_tokens)
    results = {"first token (s)": seconds, "cached tokens": cached}
    report("images", results, model=MODEL, size=SIZE, prompt_tokens=reply.prompt_tokens)


if __name__ == "__main__":
    main()
