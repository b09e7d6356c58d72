"""Time to the first token of a cold and of a warm 1,024-token prompt, from a running server."""

import argparse
import os
import time

import httpx

from benchmarks.harness import alternate, random_tokens, report


def first_token_ms(client: httpx.Client, model: str, prompt: list[int]) -> float:
    body = {"model": model, "prompt": prompt, "max_tokens": 4, "temperature": 0, "stream": True}
    began = time.perf_counter()
    with client.stream("POST", "/completions", json=body) as response:
        moments = [time.perf_counter() for _ in response.raise_for_status().iter_lines()]
    return (moments[0] - began) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()
    headers = {"authorization": f"Bearer {os.environ.get('OPENAI_API_KEY', 'unused')}"}
    client = httpx.Client(base_url=args.url, headers=headers, timeout=300)
    model = client.get("/models").raise_for_status().json()["data"][0]["id"]
    prompt: list[int] = []

    def cold() -> float:
        prompt[:] = random_tokens(1024)
        return first_token_ms(client, model, prompt)

    sides = {"cold": cold, "warm": lambda: first_token_ms(client, model, prompt)}
    report("first_token", {"first token (ms)": alternate(sides, args.repeats)}, model=model)


if __name__ == "__main__":
    main()
