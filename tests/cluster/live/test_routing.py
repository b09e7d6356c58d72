from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.servers import eventually


def test_follow_ups_find_their_document_through_the_directory(server, tenant, tokens):
    documents = [tokens(320) for _ in range(4)]
    homes = [server.complete(document, tenant)["replica"] for document in documents]
    assert len(set(homes)) == 2
    eventually(lambda: server.cached_blocks(tenant) == 80)
    server.kill_and_wait(*server.status()["gateways"])  # New ones remember nothing.
    for document, home in reversed(list(zip(documents, homes, strict=True))):
        answer = server.complete(document + tokens(10), tenant)
        assert (answer["replica"], answer["cached"]) == (home, 320)


def test_a_repeated_32_token_prompt_gives_the_same_output(server, tenant, tokens):
    prompt = tokens(32)
    cold, warm = server.complete(prompt, tenant), server.complete(prompt, tenant)
    assert (warm["text"], cold["cached"], warm["cached"]) == (cold["text"], 0, 31)


def test_a_burst_on_a_new_document_prefills_it_once_per_replica(server, tenant, tokens):
    document = tokens(1600)
    prompts = [document + tokens(8) for _ in range(32)]
    with ThreadPoolExecutor(32) as threads:
        answers = list(threads.map(lambda prompt: server.complete(prompt, tenant), prompts))
    computed = Counter()
    for answer in answers:
        computed[answer["replica"]] += 1600 - answer["cached"]
    assert max(computed.values()) == 1600  # The second may pull as much as the first has by then.
