"""Add a column of answers to a Ray Data dataset, through a running Warmfront (`make serve`).

It needs `pip install "ray[data]"`.
"""

import ray
from ray import serve

NOTES = " ".join(f"Row {n} holds {3 * n} jars." for n in range(1, 30))


class Ask:
    def __init__(self) -> None:
        self.app = serve.get_app_handle("warmfront")

    def __call__(self, batch: dict) -> dict:
        system = {"role": "system", "content": NOTES}
        # All are sent before any is awaited. The flex tier gives way to interactive requests.
        asked = [
            self.app.generate.remote(
                [system, {"role": "user", "content": str(question)}],
                tenant="acme",
                max_tokens=16,
                temperature=0,
                service_tier="flex",
            )
            for question in batch["question"]
        ]
        results = [each.result() for each in asked]
        return batch | {
            name: [each[name] for each in results] for name in ("text", "cached_tokens")
        }


ray.init(address="auto", log_to_driver=False)
questions = ray.data.from_items([{"question": f"What is in row {n}?"} for n in range(1, 17)])
pool = ray.data.ActorPoolStrategy(size=1)
for row in questions.map_batches(Ask, batch_size=8, compute=pool, num_cpus=0).take_all():
    print(f"{row['question']} ({row['cached_tokens']} tokens cached) {row['text']}")
