"""Scripts a random model's output, by a grammar that allows one text. All else is the real thing.

It makes the call in `call.json`, and answers with the secret once a tool's result has shown it.
"""

import json
import re
from functools import cache
from pathlib import Path

from actors.engine.core import Engine

real_add = Engine.add


@cache
def tokenizer():
    from tokenizers import Tokenizer

    return Tokenizer.from_file("model/tokenizer.json")


def add(engine, request):
    prompt, call = (
        tokenizer().decode(request.prompt, False),
        json.loads(Path("call.json").read_text()),
    )
    if secret := re.search(r"<tool_response>.*?(secret-\d+)", prompt, re.DOTALL):
        text = f"It says {secret[1]}."
    elif "<tool_response>" not in prompt and f'"name": "{call["name"]}"' in prompt:
        text = f"<tool_call>\n{json.dumps(call)}\n</tool_call>"
    else:
        text = "I can't tell."
    with Path("prompts.jsonl").open("a") as log:
        print(json.dumps({"tenant": request.tenant, "prompt": prompt, "output": text}), file=log)
    request.grammar = request.grammar or f"start: {json.dumps(text)}"
    real_add(engine, request)


Engine.add = add
