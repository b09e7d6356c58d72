"""A chat with images has the tokens that transformers' processor gives it."""

import io
import random
import zlib
from dataclasses import replace
from pathlib import Path

import PIL.Image
import pytest
import transformers
from huggingface_hub import snapshot_download

from actors.config import export_tokenizer
from actors.models.pixels import describe_vision
from cluster.errors import RequestError
from cluster.requests.sharing import shared_key
from cluster.text.tokenizer import ServedModel, Tokenizer
from tests.cluster.images.chats import asked, request_of, url, user
from tests.fakes import make_model
from tests.multimodal import picture

CAT, DOG = picture(seed=1), picture(seed=2)
ANSWER = user("A cat.", role="assistant")


def theirs(processor, *messages):
    def part(each):
        if each["type"] == "text":
            return each
        return {
            "type": "image",
            "image": transformers.image_utils.load_image(each["image_url"]["url"]),
        }

    chat = [m | {"content": list(map(part, m["content"]))} for m in messages]
    inputs = processor.apply_chat_template(chat, tokenize=True, add_generation_prompt=True)
    return list(inputs[0])


@pytest.mark.parametrize(
    "family", ["idefics3", "unresized", "whole", "gemma3", "qwen3_vl", "qwen2_5_vl"]
)
def test_the_tokens_are_the_processors_at_any_size(pair, family):
    (model, processor), rng = pair(family), random.Random(0)
    sizes = [(1, 1), (28, 28), (29, 28), (100, 56), (57, 100), (150, 2), (4, 12), (20, 20)]
    sizes += [(rng.randint(4, 150), rng.randint(4, 150)) for _ in range(30)]
    for size in sizes:
        chat = user(picture(*size), "What? ", " Say."), ANSWER, user("And", CAT, CAT)
        ours = asked(model, *chat)
        assert ours.prompt == theirs(processor, *chat), size
        places = [at for at, token in enumerate(ours.prompt) if token == model.layout.token]
        spans = [[at for at in places if start <= at < stop] for start, stop, *_ in ours.images]
        assert [at for span in spans for at in span] == places
        assert [(span[0], span[-1] + 1) for span in spans] == [each[:2] for each in ours.images]
        assert [each.data for each in ours.images] == [picture(*size), CAT, CAT]
        assert ours.unsplit == tuple(each[:2] for each in ours.images if family == "gemma3")


def test_the_real_smolvlm_gets_its_processors_tokens():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    folder = Path(
        snapshot_download(name, allow_patterns=["*.json", "*.txt"], ignore_patterns="*/*")
    )
    vision = describe_vision(folder, transformers.AutoConfig.from_pretrained(folder))
    info = replace(make_model(49_280), vision=vision)
    model = ServedModel(info, Tokenizer(export_tokenizer(folder)))
    processor = transformers.AutoProcessor.from_pretrained(folder)
    for chat in (
        [user(picture(64, 48), "What is it?")],
        [user("Look: ", picture(9, 40)), ANSWER, user("Sure?")],
        [user(picture(2049, 513), picture(200, 3))],
        [user("Only text.")],
    ):
        assert asked(model, *chat).prompt == theirs(processor, *chat)


def _turned(format):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    if format != "late":
        return picture(90, 20, format=format, exif=exif)
    chunk, plain = b"eXIf" + exif.tobytes()[6:], picture(90, 20)
    chunk = (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    return plain[:-12] + chunk + plain[-12:]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "late"])
def test_an_image_is_measured_upright_and_never_decoded(pair, format, monkeypatch):
    (model, processor), chat = pair("idefics3"), user(_turned(format))
    expected = theirs(processor, chat)
    assert expected == theirs(processor, user(picture(20, 90)))
    monkeypatch.setattr(PIL.Image, "_getdecoder", None)
    assert asked(model, chat).prompt == expected


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen3_vl"])
@pytest.mark.parametrize("control", [False, True])
def test_a_typed_placeholder_is_text(pair, family, control):
    model = pair(family, control_tokens_in_messages=control).model
    typed, token = "<image><start_of_image><image_soft_token><|image_pad|>", model.layout.token
    plain, ours = asked(model, user("a", CAT)), asked(model, user(typed, CAT))
    assert ours.prompt.count(token) == plain.prompt.count(token)
    assert ours.images[0].start == plain.images[0].start + len(typed) - 1
    assert token not in asked(model, user(typed)).prompt


def test_templates_that_know_only_strings_or_only_lists_are_served(pair):
    strings = "{% for m in messages %}{{ m.content + '.' }}{% endfor %}"
    model = pair("qwen3_vl", strings).model
    text = model.tokenizer.decode(asked(model, user("a", picture(24, 24), "b")).prompt)
    assert text == "a<|vision_start|>" + "<|image_pad|>" * 9 + "<|vision_end|>b."
    lists = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
    model = pair("qwen3_vl", lists).model
    assert model.tokenizer.decode(asked(model, {"role": "user", "content": "Hi"}).prompt) == "Hi"


def test_a_template_that_drops_an_image_is_named(pair):
    model = pair("gemma3", "{{ messages[-1].content }}").model
    with pytest.raises(RequestError, match="has places for 1 of the 2 images"):
        asked(model, user(CAT), ANSWER, user(DOG))


def test_the_template_in_a_processors_file_wins(pair, tmp_path):
    pair("gemma3").processor.tokenizer.save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text('{"chat_template": "theirs"}')
    assert Tokenizer(export_tokenizer(tmp_path)).render([user("Hi")], [], {}) == "theirs"


def test_another_image_shares_only_the_blocks_before_it(served):
    terms = {"result_cache": True, "cache_reuse": 16}
    served = replace(served, info=replace(served.info, can_shift=True))
    cat, again, dog = (
        asked(served, user("x" * 300, each, "y" * 300), terms=terms, temperature=0)
        for each in (CAT, CAT, DOG)
    )
    same = [ours == other for ours, other in zip(cat.keys, dog.keys, strict=True)]
    assert same == [block < cat.images[0].start // 16 for block in range(len(same))]
    assert (cat.prompt, cat.keys, cat.cache_reuse) == (dog.prompt, again.keys, 0)
    request = request_of(user("-"), terms=terms)
    assert shared_key(request, [cat]) == shared_key(request, [again]) != shared_key(request, [dog])


def test_a_truncation_drops_an_image_whole_or_is_refused(served):
    whole = asked(served, chat := user(CAT, "then", DOG, "end"))
    first, second = whole.images
    kept = asked(served, chat, truncate_prompt_tokens=len(whole.prompt) - first.stop)
    assert kept.prompt == whole.prompt[first.stop :]
    moved = {"start": second.start - first.stop, "stop": second.stop - first.stop}
    assert kept.images == (second._replace(**moved),)
    for cut in first.start, first.stop - 1:
        with pytest.raises(RequestError, match=r"would cut the image at messages\.0\.content\.0"):
            asked(served, chat, truncate_prompt_tokens=len(whole.prompt) - cut)


def test_base64_may_be_long_wrapped_or_unpadded(served):
    PIL.Image.new("P", (5, 5)).save(gif := io.BytesIO(), "GIF")
    for data in picture(400, 300), gif.getvalue(), CAT + b"1", CAT + b"12":
        head, text = url(data).split(",")
        wrapped = "\r\n".join(text[at : at + 76] for at in range(0, len(text), 76))
        for each in text, wrapped, text.rstrip("="):
            part = {"type": "image_url", "image_url": f"{head},{each}"}
            assert asked(served, user(part)).images[0].data == data
