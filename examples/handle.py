"""Call a running Warmfront (`make serve`) from Python, through its Serve handle."""

import ray
from ray import serve

ray.init(address="auto", log_to_driver=False)
app = serve.get_app_handle("warmfront")

notes = " ".join(f"Shelf {n} holds {3 * n} jars." for n in range(1, 30))
for question in "What do the shelves hold?", "How many jars are on shelf 2?":
    messages = [{"role": "system", "content": notes}, {"role": "user", "content": question}]
    result = app.generate.remote(messages, tenant="acme", max_tokens=24, temperature=0).result()
    print(f"{result['cached_tokens']} of {result['prompt_tokens']} cached: {result['text']}")

for piece in app.options(stream=True).stream.remote("Once upon", tenant="acme", max_tokens=24):
    print(piece["text"], end="", flush=True)

print("\nShared replicas:", len(app.status.remote().result()["pools"]["shared"]["replicas"]))
