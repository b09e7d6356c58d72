"""Multimodal checkpoints against transformers, and what their images cost."""

import io
import json
import random
import shutil
from concurrent.futures import wait
from dataclasses import replace
from functools import cache

import PIL.Image
import PIL.ImageDraw
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from actors.adapters.files import AdapterFiles
from actors.config import EngineSettings, ModelSource
from actors.engine.plan import StepPlan
from actors.kernels.check import relative_error
from actors.kernels.interface import Chunk
from actors.models.pixels import ImageProcessor
from actors.protocol import Adapter, Image, SamplingParams
from actors.worker import images
from actors.worker.loading import load
from tests.fakes import Overlap, make_scheduler, output_of, run_all, step
from tests.multimodal import FAMILIES, TEXT_ONLY, Chat, make_chat, picture, save_tiny_multimodal

SETTINGS = EngineSettings(device="cpu", kv_blocks=64, threads=1, sliding_windows="keep")
GREEDY = SamplingParams(temperature=0)
WIDE, TALL = picture(30, 14), picture(18, 27, seed=1)
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
THREE = "idefics3", "gemma3", "qwen3_vl"


def text(length, seed=0):
    return random.Random(seed + length).choices(range(3, 250), k=length)


def oracle_of(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager").eval()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda family: save_tiny_multimodal(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def work(monkeypatch):
    """Counts the images that are decoded, and the tiles that are encoded."""
    from actors.models.vision import VisionModel

    counts, pixels, encode = {"decoded": 0, "tiles": 0}, ImageProcessor.pixels, VisionModel._encode

    def decoding(self, picture):
        counts["decoded"] += 1
        return pixels(self, picture)

    def encoding(self, image, tiles):
        counts["tiles"] += len(tiles)
        encode(self, image, tiles)

    monkeypatch.setattr(ImageProcessor, "pixels", decoding)
    monkeypatch.setattr(VisionModel, "_encode", encoding)
    return counts


def prepare(runner, request, cached=0):
    def keep(prepared):
        runner.batch.prepared[request.id] = prepared

    return runner.preprocessor.prepare(request, keep, cached)


def generate(scheduler, runner, *asked, cached=0, step=step):
    assert not any(prepare(runner, each, cached).result() for each in asked if each.images)
    states = run_all(scheduler, runner, *asked, step=step)
    runner.submit(StepPlan(finished=[each.id for each in asked]))
    return states


@torch.no_grad()
def assert_greedy(oracle, chat, state):
    output = output_of(state)
    logits = oracle(**chat.inputs(output[:-1])).logits[0, len(chat.prompt) - 1 :]
    assert logits.argmax(1).tolist() == output


@torch.no_grad()
def assert_same_logits(runner, oracle, chats, size):
    """Runs all the chats together, `size` tokens of each at a time."""
    chunks, rows, layout = [], [[] for _ in chats], runner.forward.layout
    for number, chat in enumerate(chats):
        id = str(number)
        assert not prepare(runner, chat.request(id)).result()
        blocks, length = range(8 * number, 8 * number + 8), len(chat.prompt)
        chunks.append(chunk := Chunk(id, chat.prompt, length, 0, 0, [*blocks], GREEDY))
        chunk.images = runner.batch.prepared[id].images
        first = 32 + number * layout.spec.state_blocks
        chunk.state_blocks = (range(first, first + layout.spec.state_blocks),) * 2
    while running := [chunk for chunk in chunks if not chunk.samples]:
        for chunk in running:
            stop, runs = (
                min(chunk.stop + size, chunk.prompt_length),
                chats[int(chunk.request_id)].unsplit,
            )
            chunk.start, chunk.stop = chunk.stop, next((b for a, b in runs if a < stop < b), stop)
            chunk.scored = range(chunk.start, chunk.stop - chunk.samples)
        logits = runner.logits(running).split([len(chunk.wanted) for chunk in running])
        for chunk, own in zip(running, logits, strict=True):
            rows[int(chunk.request_id)].append(own)
    for chat, ours in zip(chats, rows, strict=True):
        tolerance = 1e-3 if layout.spec.state_blocks else 1e-4  # A delta net's norm is touchy.
        assert relative_error(torch.cat(ours), oracle(**chat.inputs()).logits[0]) < tolerance


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_equal_transformers_in_chunks_that_end_inside_images_beside_plain_text(
    saved, family
):
    runner, info = load(saved(family), SETTINGS)
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # on its side
    chats = [
        make_chat(family, text(5), WIDE, text(3), picture(12, 26, 2), text(9)),
        make_chat(family, text(33)),
        make_chat(family, picture(28, 12, 3, "JPEG", exif=exif), text(7)),
    ]
    for size in 7, 500:
        assert_same_logits(runner, oracle_of(saved(family)), chats, size)
    assert str(saved(family)) not in info.vision
    assert json.loads(info.vision)["config"]["model_type"] == family
    assert not any("vis" in name or "connector" in name for name in info.linears)


@pytest.mark.parametrize("family", THREE)
def test_overlapped_and_preempted_choices_encode_their_image_once(saved, family, work, monkeypatch):
    monkeypatch.setattr(images, "FEATURE_BYTES", 0)
    (runner, _), oracle = load(saved(family), SETTINGS), oracle_of(saved(family))
    chats = [make_chat(family, text(5, seed), WIDE, text(4)) for seed in range(3)]
    blocks = 2 * -(-len(chats[0].prompt) // 16) + 1
    scheduler = make_scheduler(blocks, budget=24)
    asked = [chat.request(str(n), 24, sampling=GREEDY) for n, chat in enumerate(chats)]
    for chat, state in zip(chats, generate(scheduler, runner, *asked, step=Overlap()), strict=True):
        assert_greedy(oracle, chat, state)
    assert scheduler.preemptions
    assert work == {"decoded": 1, "tiles": 3 if family == "idefics3" else 1}


@pytest.mark.parametrize("family", THREE)
def test_an_image_in_the_cached_prefix_is_neither_decoded_nor_encoded(
    saved, family, work, monkeypatch
):
    monkeypatch.setattr(images, "FEATURE_BYTES", 0)
    (runner, _), oracle = load(saved(family), SETTINGS), oracle_of(saved(family))
    scheduler, start = make_scheduler(), (text(5), TALL, text(20))
    first, second = (make_chat(family, *start, text(4, seed)) for seed in range(2))
    generate(scheduler, runner, first.request("first"))
    before, cached = dict(work), first.images[0].stop
    (warm,) = generate(scheduler, runner, second.request("warm", sampling=GREEDY), cached=cached)
    assert warm.cached_tokens >= cached
    assert work == before
    assert_greedy(oracle, second, warm)
    # Its blocks may be evicted while it waits.
    asked = second.request("cold", sampling=GREEDY)
    assert_greedy(oracle, second, *generate(make_scheduler(), runner, asked, cached=cached))


@pytest.mark.parametrize("family", THREE)
def test_a_cached_prefix_may_end_inside_an_image_and_another_image_gets_no_hit(saved, family):
    (runner, _), oracle = load(saved(family), SETTINGS), oracle_of(saved(family))
    scheduler, hits = make_scheduler(), []
    for seed, image in enumerate([TALL, TALL, picture(18, 27, seed=2)]):
        chat = make_chat(family, text(4), image, text(20, seed))
        (state,) = generate(scheduler, runner, chat.request(str(seed), sampling=GREEDY))
        assert_greedy(oracle, chat, state)
        hits.append(state.cached_tokens)
    assert hits[0] == hits[2] == 0
    assert chat.images[0].start < hits[1] < chat.images[0].stop


def test_features_are_kept_for_other_text_within_a_bound_and_never_for_another_tenant(
    saved, work, monkeypatch
):
    monkeypatch.setattr(images, "FEATURE_BYTES", 2 * 16 * 48 * 4)  # two images'
    runner, _ = load(saved("gemma3"), SETTINGS)

    def encodes(image, tenant="acme"):
        before, chat = work["tiles"], make_chat("gemma3", text(3), image, text(2))
        generate(make_scheduler(), runner, chat.request("a", 1, tenant=tenant))
        return work["tiles"] - before

    assert [encodes(WIDE), encodes(WIDE), encodes(WIDE, "other"), encodes(WIDE)] == [1, 0, 1, 0]
    assert [encodes(TALL), encodes(picture()), encodes(WIDE)] == [1, 1, 1]
    assert work["decoded"] == work["tiles"]


def test_a_tenant_decodes_no_further_ahead_than_its_bound(saved, monkeypatch):
    monkeypatch.setattr(images, "WAITING_BYTES", 1)
    runner, _ = load(saved("gemma3"), SETTINGS)
    chats = [make_chat("gemma3", picture(seed=seed), text(2)) for seed in range(3)]
    asked = [chat.request(str(n)) for n, chat in enumerate(chats)]
    first, second, third = (prepare(runner, each) for each in asked)
    assert not first.result(30)
    assert not prepare(runner, chats[1].request("other", tenant="other")).result(30)
    assert not wait([second], 0.1).done
    runner.submit(StepPlan(finished=["0"]))  # as if it was aborted
    assert not second.result(30)
    assert not third.done()
    run_all(make_scheduler(), runner, asked[1])
    assert not third.result(30)


@pytest.mark.parametrize("family", THREE)
def test_a_broken_image_or_a_wrong_count_of_tokens_is_that_requests_error(saved, family):
    runner, _ = load(saved(family), SETTINGS)
    good = make_chat(family, TALL, WIDE, text(2)).request("a")
    first, second = good.images
    for image, cause in [
        (second._replace(data=WIDE[:200]), "truncated"),
        (second._replace(data=picture(format="BMP")), "none of PNG"),
        (second._replace(stop=second.stop - 1), "and the prompt has"),
    ]:
        error = prepare(runner, replace(good, images=(first, image))).result()
        assert error[:2] == ("request", "image")
        assert error.message.startswith("image 1: ")
        assert cause in error.message
    assert not prepare(runner, good).result()


def test_an_adapter_changes_the_language_model_of_a_request_with_an_image(saved, tmp_path):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    config = LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    oracle = get_peft_model(oracle_of(saved("qwen3_vl")), config).eval()
    oracle.save_pretrained(tmp_path)
    adapter = Adapter(str(tmp_path), AdapterFiles(tmp_path).digest())
    (runner, _), chat = load(saved("qwen3_vl"), SETTINGS), make_chat("qwen3_vl", WIDE, text(5))
    asked = chat.request("a", 8, sampling=GREEDY, adapter=adapter)
    assert_greedy(oracle, chat, *generate(make_scheduler(max_adapters=1), runner, asked))


def test_experts_may_be_stored_transposed_as_qwen3_vls_are(saved, tmp_path):
    oracle = oracle_of(saved("qwen3_vl_moe"))
    folder = shutil.copytree(saved("qwen3_vl_moe"), tmp_path / "model")
    tensors = {
        name: (each.mT if ".experts." in name else each).contiguous()
        for name, each in oracle.state_dict().items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    chat = make_chat("qwen3_vl_moe", WIDE, text(5))
    assert_same_logits(load(folder, SETTINGS)[0], oracle, [chat], 500)


@pytest.mark.parametrize("family", ["gemma3", "idefics3", "qwen2_5_vl"])
def test_quantized_layers_are_found_under_their_stored_names(saved, family, tmp_path):
    plain, scaled = (shutil.copytree(saved(family), tmp_path / name) for name in "ab")
    floats, codes = (load_file(saved(family) / "model.safetensors") for _ in "ab")
    for name in [name for name in floats if name.endswith(("q_proj.weight", "lm_head.weight"))]:
        codes[name] = (floats[name] * 64).to(torch.float8_e4m3fn)
        codes[f"{name}_scale"], floats[name] = torch.tensor([1 / 64]), codes[name].float() / 64
    for folder, tensors in (plain, floats), (scaled, codes):
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((plain / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8"}
    (scaled / "config.json").write_text(json.dumps(config))
    chat = make_chat(family, WIDE, text(5))
    assert_same_logits(load(scaled, SETTINGS)[0], oracle_of(plain), [chat], 500)


def test_the_real_smolvlm_answers_as_transformers_does(tmp_path):
    for file in ModelSource(SMOLVLM).fetch().iterdir():
        (tmp_path / file.name).symlink_to(file)
    settings = json.loads((path := tmp_path / "preprocessor_config.json").read_text())
    path.unlink()
    path.write_text(json.dumps(settings | {"do_image_splitting": False}))  # 1 tile, and not 17
    drawing = PIL.Image.new("RGB", (200, 150), "white")
    PIL.ImageDraw.Draw(drawing).ellipse((50, 25, 150, 125), "red")
    drawing.save(file := io.BytesIO(), "PNG")
    processor = AutoProcessor.from_pretrained(tmp_path)
    content = [{"type": "image"}, {"type": "text", "text": "What color is the circle?"}]
    turn = [{"role": "user", "content": content}]
    rendered = processor.apply_chat_template(turn, add_generation_prompt=True)
    inputs = dict(processor(images=[drawing], text=rendered, return_tensors="pt"))
    prompt = inputs.pop("input_ids")[0].tolist()
    del inputs["attention_mask"]
    start = prompt.index(processor.image_token_id)
    chat = Chat(prompt, (Image(start, start + 64, b"", file.getvalue()),), (), inputs, "idefics3")
    runner, _ = load(tmp_path, replace(SETTINGS, threads=torch.get_num_threads()))
    (state,) = generate(make_scheduler(budget=48), runner, chat.request("a", 5, sampling=GREEDY))
    assert "red" in processor.decode(output_of(state)).lower()
    del runner
    oracle = AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    assert_greedy(oracle, chat, state)


def assert_serves_only_text(folder, oracle, family):
    runner, info = load(folder, SETTINGS)
    assert info.vision == ""
    assert_same_logits(runner, oracle, [make_chat(family, text(40))], 17)
    kept = [name for name, _ in runner._model._modules.named_parameters()]
    assert not any("vision_tower" in name or "vision_model" in name for name in kept)
    error = prepare(runner, make_chat("gemma3", WIDE).request("a")).result()
    assert error == ("request", "image", "this model takes no images")


@pytest.mark.parametrize("family", TEXT_ONLY)
def test_other_multimodal_checkpoints_serve_text_without_their_towers(saved, family):
    assert_serves_only_text(saved(family), oracle_of(saved(family)), family)


def test_a_checkpoint_without_its_processor_or_its_tower_serves_text(saved, tmp_path):
    oracle = oracle_of(saved("gemma3"))
    folder = shutil.copytree(saved("gemma3"), tmp_path / "no processor")
    (folder / "preprocessor_config.json").unlink()
    assert_serves_only_text(folder, oracle, "gemma3")
    folder = shutil.copytree(saved("gemma3"), tmp_path / "no tower")
    tensors = load_file(saved("gemma3") / "model.safetensors")
    text_only = {name: each for name, each in tensors.items() if "language_model" in name}
    save_file(text_only, folder / "model.safetensors", {"format": "pt"})
    assert_serves_only_text(folder, oracle, "gemma3")
