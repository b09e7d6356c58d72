import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from cluster.text.incremental import StopStrings
from cluster.text.output import Ending, Output, Written

seeded = settings(derandomize=True, deadline=None, database=None)
WORDS = ["</s>", "▁Good", "▁morning", "▁all", "ok▁E", "N", "D!"]
VOCABULARY = {word: n for n, word in enumerate([*WORDS, *(f"<0x{b:02X}>" for b in range(256))])}


def sentencepiece():
    tokenizer = Tokenizer(models.BPE(VOCABULARY, [], byte_fallback=True))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


def ids(*words):
    return [VOCABULARY[word] for word in words]


def bytes_of(text):
    return [len(WORDS) + byte for byte in text.encode()]


def stream(tokens, stops=(), tokenizer=None, prompt=(1,)):
    output, written = Output(tokenizer or sentencepiece(), prompt, Ending(stops, {0})), []
    for count, token in enumerate(tokens, 1):
        written.append(output.write([token], "length" if count == len(tokens) else None))
        if written[-1].finish_reason:
            break
    return [piece.text for piece in written], written[-1].finish_reason


@pytest.fixture(scope="module")
def byte_level(real_model):
    return Tokenizer.from_file(str(real_model / "tokenizer.json"))


def test_the_first_word_keeps_its_space():
    assert "".join(stream(ids("▁morning", "▁all"))[0]) == " morning all"


def test_a_character_in_byte_tokens_comes_whole():
    assert [text for text in stream(bytes_of("鱻🦩"))[0] if text] == ["鱻", "🦩"]


@pytest.mark.parametrize("limit", range(1, 7))
def test_output_cut_inside_a_character_equals_the_unstreamed_text(byte_level, limit):
    tokens = byte_level.encode("鱻🦩").ids[:limit]
    assert "".join(stream(tokens, tokenizer=byte_level)[0]) == byte_level.decode(tokens)


def test_a_prompt_that_ends_inside_a_character_is_not_repeated(byte_level):
    tokens = byte_level.encode("secret鱻 b").ids
    texts, _ = stream(tokens[2:], tokenizer=byte_level, prompt=tokens[:2])
    assert "".join(texts) == byte_level.decode(tokens[2:])


@seeded
@given(st.lists(st.integers(3, 400), min_size=1, max_size=30))
def test_any_bytes_stream_to_what_they_decode_to(byte_level, tokens):
    texts, _ = stream(tokens, tokenizer=byte_level, prompt=[])
    assert "".join(texts) == byte_level.decode(tokens)


@seeded
@given(st.lists(st.sampled_from([2, 3, *bytes_of("鱻é!")]), min_size=1, max_size=12))
def test_stray_fallback_bytes_lose_and_repeat_no_word(tokens):
    text = "".join(stream(tokens)[0])
    assert (text.count("morning"), text.count("all")) == (tokens.count(2), tokens.count(3))


def test_a_stop_string_across_tokens_is_never_shown():
    assert stream(ids("ok▁E", "N", "D!", "N"), ["END"]) == (["ok ", "", ""], "stop")


def test_the_start_of_a_stop_string_is_released_at_the_limit():
    assert stream(ids("ok▁E", "N"), ["END"]) == (["ok ", "EN"], "length")


def test_tokens_after_a_stop_string_or_the_end_token_are_not_text():
    bundle = ids("ok▁E", "N", "D!", "▁all")
    assert (
        Output(sentencepiece(), [1], Ending(["END"], {0})).write(bundle, None).tokens == bundle[:3]
    )
    assert Output(sentencepiece(), [1], Ending([], {0})).write([3, 0], "stop") == Written(
        " all", [3, 0], "stop"
    )


@seeded
@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=4)))
def test_stopping_does_not_depend_on_how_the_text_is_split(parts, stops):
    def run(parts):
        matcher, text = StopStrings(stops), ""
        for part in parts:
            text += "" if matcher.stopped else matcher.push(part)
        return text + matcher.flush(), matcher.stopped

    text, stopped = run(parts)
    assert (text, stopped) == run("".join(parts))
    assert bool(stopped) == any(stop in "".join(parts) for stop in stops)
    assert not any(stop in text for stop in stops)


def test_tokens_that_give_no_text_do_not_pile_up(byte_level):
    stray = byte_level.encode("鱻").ids[1]
    texts, _ = stream([stray] * 1000, tokenizer=byte_level)
    assert ("".join(texts), max(map(len, texts))) == ("\N{REPLACEMENT CHARACTER}" * 1000, 64)
