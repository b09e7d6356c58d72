import json
import random
import shutil
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from actors.config import EngineSettings
from actors.protocol import PRIORITY, Adapter
from actors.worker.loading import load
from actors.worker.preprocessor import RequestPreprocessor
from cluster.errors import RequestError
from cluster.tenants.adapters import identify
from tests.fakes import Greedy, PagedEcho, make_request, make_scheduler, step
from tests.tiny import save_tiny_adapter, save_tiny_model

VARIETY = [
    {},
    {"r": 8, "lora_alpha": 3, "use_rslora": True},
    {"r": 2, "rank_pattern": {"q_proj": 6, "c_fc": 6}, "alpha_pattern": {r"1\..*proj": 20}},
    {"target_modules": r".*\.1\..*(v_proj|down_proj|c_attn)"},
    {"r": 16},
]


def preprocessor_of(info, adapter_cache=1 << 20):
    settings = replace(info.settings, adapter_cache=adapter_cache)
    return RequestPreprocessor(replace(info, settings=settings), dict)


def prepare(preprocessor, request):
    """Its weights, or else the error."""
    kept = []
    return preprocessor.prepare(request, kept.append).result() or kept[0].weights


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("llama"))
    return folder, load(folder, EngineSettings(kv_blocks=8, threads=1, max_adapter_rank=8))[1]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("family", "kernels"), [("llama", "cpu"), ("qwen3", "reference"), ("gpt2", "cpu")]
)
def test_logits_equal_pefts_in_a_mixed_batch_with_too_few_slots_and_a_pause(
    tmp_path, family, kernels
):
    folder = save_tiny_model(tmp_path / "model", family)
    runner, info = load(folder, EngineSettings(kernels=kernels, kv_blocks=13, threads=1))
    scheduler, rng = make_scheduler(13, budget=100, max_adapters=3), random.Random(0)
    oracles = {"base": AutoModelForCausalLM.from_pretrained(folder).eval()}
    for name, config in [("base", None), *enumerate(VARIETY)]:
        adapter = None
        if config is not None:
            name = str(name)
            oracles[name] = save_tiny_adapter(tmp_path / name, folder, int(name), **config)
            adapter = identify(name, str(tmp_path / name), info)
        order = make_request(name, rng.choices(range(257), k=20), 40, adapter=adapter)
        assert runner.prepare(order).result() is None
        scheduler.add(order)
    requests, batches, rows = dict(scheduler.requests), [], {name: [] for name in oracles}
    preempted, greedy = set(), Greedy(runner)
    while scheduler.requests:
        plan = scheduler.schedule()
        waiting = [r for r in scheduler.requests.values() if r not in scheduler.running]
        assert not any(request.lora_slot is not None for request in waiting)
        preempted |= {r.id for r in waiting if r.generated and r.adapter}
        sampling = [
            each.id for each in plan.scheduled if each.stop == len(requests[each.id].tokens)
        ]
        scheduler.commit(plan, greedy.submit(plan).result())
        for row, id in zip(greedy.logits, sampling, strict=True):
            rows[id].append(row)
        batches.append({each.id for each in plan.scheduled})
    assert preempted
    assert {"base", "0", "1", "2"} in batches
    assert max(len(batch - {"base"}) for batch in batches) == scheduler.adapters.loaded == 3
    for name, oracle in oracles.items():
        tokens = torch.tensor([requests[name].tokens[:-1]])
        with torch.no_grad():
            expected, plain = (m(tokens).logits[0, 19:] for m in (oracle, oracles["base"]))
        assert (torch.stack(rows[name]) - expected).abs().max() < 1e-4 * expected.abs().max()
        assert name == "base" or (expected - plain).abs().max() > 0.01


def with_adapter(name, digest, tenant="acme", **more):
    prompt = [ord(name[0])] * 8
    return make_request(name, prompt, 50, tenant, adapter=Adapter("", digest), **more)


def test_waiting_for_a_slot_holds_up_no_other_tenants_base_request():
    scheduler = make_scheduler(max_adapters=1)
    scheduler.add(with_adapter("a", "one"))
    scheduler.add(with_adapter("b", "two"))
    scheduler.add(make_request("c", [1] * 40, 50, "other"))
    step(scheduler, PagedEcho())
    assert {request.id for request in scheduler.running} == {"a", "c"}


def test_a_higher_tier_takes_a_slot_from_an_adapters_request_and_preempts_no_other():
    scheduler, model = make_scheduler(max_adapters=1), PagedEcho()
    scheduler.add(with_adapter("a", "one"))
    scheduler.add(make_request("b", [1] * 8, 50))
    step(scheduler, model)
    scheduler.add(with_adapter("c", "two", service_tier=PRIORITY))
    step(scheduler, model)
    assert {request.id for request in scheduler.running} == {"b", "c"}


@pytest.mark.parametrize(("tenants", "left"), [("xy", 6), ("xx", 4)])
def test_a_newcomer_has_a_whole_slot_freed_by_a_tenant_with_several_or_preempts_nobody(
    tenants, left
):
    scheduler, model = make_scheduler(max_adapters=2), PagedEcho()
    for n in range(6):
        scheduler.add(with_adapter(str(n), f"adapter {n % 2}", tenants[n % 2]))
    for _ in range(3):
        step(scheduler, model)
    newcomer = scheduler.add(with_adapter("n", "third", "newcomer"))
    step(scheduler, model)
    assert (len(scheduler.running), newcomer in scheduler.running) == (left, tenants == "xx")


@pytest.mark.parametrize(
    ("model", "config", "cause"),
    [
        ({"hidden_size": 64}, {}, r"another model.*\(\d+, \d+\), not"),
        ({"num_hidden_layers": 3}, {}, "another model.*layers.2"),
        ({"num_hidden_layers": 1}, {"target_modules": ["q_proj"]}, "another model.*layers.1"),
        ({}, {"r": 9}, "max_adapter_rank"),
        ({}, {"use_dora": True}, "use_dora"),
        ({}, {"target_modules": ["embed_tokens"]}, "embed_tokens"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_does_not_fit_is_refused_with_the_cause(
    tmp_path, llama, model, config, cause
):
    save_tiny_adapter(tmp_path / "a", save_tiny_model(tmp_path / "model", **model), **config)
    with pytest.raises(RequestError, match=cause):
        identify("a", str(tmp_path / "a"), llama[1])


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("adapter_model.safetensors", None, "only safetensors"),
        ("adapter_model.safetensors", b"short", "can't be read"),
        ("adapter_config.json", b"[]", "can't be read"),
        ("adapter_config.json", json.dumps({"peft_type": "IA3"}).encode(), "IA3"),
        ("adapter_config.json", None, "no folder with an adapter_config"),
    ],
)
def test_broken_files_are_refused_with_the_cause(tmp_path, llama, file, content, cause):
    save_tiny_adapter(tmp_path, llama[0])
    (tmp_path / file).write_bytes(content) if content else (tmp_path / file).unlink()
    with pytest.raises(RequestError, match=cause):
        identify("a", str(tmp_path), llama[1])


def test_only_initializations_that_are_known_to_keep_the_base_are_taken(tmp_path, llama):
    def taken(start):
        folder = shutil.copytree(tmp_path / "a", tmp_path / f"with {start}")
        config = json.loads((folder / "adapter_config.json").read_text())
        (folder / "adapter_config.json").write_text(
            json.dumps(config | {"init_lora_weights": start})
        )
        try:
            return bool(identify("a", str(folder), llama[1]))
        except RequestError as error:
            return f"{start}, which may have changed the base" not in str(error)

    save_tiny_adapter(tmp_path / "a", llama[0])
    assert all(map(taken, [True, False, "Gaussian", "eva", "orthogonal", "mica", "nora"]))
    assert not any(map(taken, ["astra", "OLoRA", "pissa_niter_4", "loftq", "not_invented_yet"]))


def test_an_adapter_is_known_by_its_content_and_the_host_keeps_only_so_many(tmp_path, llama):
    folder, info = llama
    for seed in 0, 1:
        save_tiny_adapter(tmp_path / str(seed), folder, seed)
    shutil.copytree(tmp_path / "0", tmp_path / "copy")
    first, second, copy = (identify("a", str(tmp_path / n), info) for n in ("0", "1", "copy"))
    assert first.digest == copy.digest != second.digest
    preprocessor = preprocessor_of(info, 30_000)  # for one of them
    orders = [make_request("a", [1], adapter=adapter) for adapter in (first, second)]
    weights = prepare(preprocessor, orders[0])
    save_tiny_adapter(tmp_path / "0", folder, seed=2)
    assert identify("a", first.source, info).digest != first.digest
    assert prepare(preprocessor, orders[0]) is weights
    prepare(preprocessor, orders[1])
    assert "changed" in prepare(preprocessor, orders[0]).message


def test_a_hub_id_is_pinned_to_the_commit_that_was_checked(tmp_path, llama, monkeypatch):
    repository, commit = tmp_path / "models--acme--legal", "c" * 40
    save_tiny_adapter(repository / "snapshots" / commit, llama[0])
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    adapter = identify("legal", "acme/legal", llama[1])
    assert adapter.source == f"acme/legal@{commit}"
    assert isinstance(
        prepare(preprocessor_of(llama[1]), make_request("a", [1], adapter=adapter)), dict
    )
    with pytest.raises(RequestError, match="the hub didn't give it"):
        identify("absent", "acme/absent", llama[1])
