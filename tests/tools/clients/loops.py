"""A tool loop in each Python client: python loops.py CLIENT API URL KEY"""

import json
import sys
from pathlib import Path

client, api, url, key = sys.argv[1:]
ASKED = [{"role": "user", "content": Path("task.txt").read_text()}]


def read(path: str) -> str:
    """Read a file."""
    return Path(path).read_text()


def anthropic():
    import anthropic

    messages = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0).beta.messages
    fields = {"model": "tiny", "max_tokens": 256, "tools": [anthropic.beta_tool(read)]}
    return messages.tool_runner(messages=ASKED, stream=True, **fields).until_done().content[0].text


def litellm():
    import litellm

    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "read", "parameters": schema}}]
    provider, base = ("anthropic", url) if api == "messages" else ("openai", f"{url}/v1")
    fields = {"model": f"{provider}/tiny", "api_base": base, "api_key": key, "tools": tools}
    chunks = list(litellm.completion(messages=ASKED, stream=True, **fields))
    said = litellm.stream_chunk_builder(chunks).choices[0].message
    (call,) = said.tool_calls
    text = read(**json.loads(call.function.arguments))
    history = [*ASKED, said, {"role": "tool", "tool_call_id": call.id, "content": text}]
    try:
        litellm.completion(messages=[ASKED[0] | {"content": "a " * 140_000}], **fields)
    except litellm.ContextWindowExceededError:  # on which an agent would compact
        return litellm.completion(messages=history, **fields).choices[0].message.content


def langchain():
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    fields = {"model": "tiny", "api_key": key, "max_retries": 0, "streaming": True}
    if api == "messages":
        model = ChatAnthropic(base_url=url, **fields)
    else:
        model = ChatOpenAI(base_url=f"{url}/v1", use_responses_api=api == "responses", **fields)
    return create_agent(model, [read]).invoke({"messages": ASKED})["messages"][-1].text


print(globals()[client]())
