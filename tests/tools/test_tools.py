"""lm-eval and guidellm, unmodified, against the real model. `make test-tools` installs them."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml
from tokenizers import Tokenizer

from tests.servers import Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOLS = os.environ.get("WARMFRONT_TOOLS")
WINDOW = 320  # More than a replica scores in one step, and less than the longest text.

pytestmark = [
    pytest.mark.skipif(
        not TOOLS, reason="WARMFRONT_TOOLS names no folder with the tools: run `make test-tools`"
    ),
    pytest.mark.timeout(900),
]

QUESTIONS = [
    {"question": question, "choices": choices, "answer": answer}
    for question, choices, answer in [
        ("What is the capital of France?", ["Paris", "Rome", "São Paulo"], 0),
        ("What do bees make?", ["Woollen socks", "Honey", "Glass"], 1),
        ("What is 17 times 3?", ["41", "54", "51"], 2),
        ("Which of these is a fish?", ["A salmon", "A sparrow", "An oak"], 0),
        ("How is Tokyo written in Japanese?", ["北京", "東京", "大阪"], 1),
        ("What does ice become when it melts?", ["Sand", "Steam and smoke", "Water"], 2),
    ]
]
TEXTS = [
    {"text": "The ferry leaves at dawn, and the café on the pier opens an hour later."},
    {"text": "def area(width, height):\n    return width * height\n"},
    {"text": " ".join(f"Shelf {n} holds {3 * n} jars." for n in range(1, 40))},
]
ASKED = "Question: {{question}}\nAnswer:"
TASKS = {
    "choices": {
        "output_type": "multiple_choice",
        "doc_to_text": ASKED,
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
    },
    "perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
    },
    "answers": {
        "output_type": "generate_until",
        "doc_to_text": ASKED,
        "doc_to_target": " {{choices[answer]}}",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "chrf", "aggregation": "chrf", "higher_is_better": True}],
    },
}


@pytest.fixture(scope="module")
def server(tmp_path_factory, real_model):
    folder, env = tmp_path_factory.mktemp("tools"), {"CUDA_VISIBLE_DEVICES": ""}
    config = {"model": MODEL, "chat_template": "chatml-tools.jinja", "shared": {"replicas": 1}}
    with Server.configured(folder, env, **config) as server:
        yield server


def run(program, *words, folder):
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "datasets")}
    command = [Path(TOOLS).absolute() / program, *words]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


class Evaluation:
    """One run of lm-eval over all the tasks, in a folder of its own."""

    def __init__(self, folder, backend, arguments):
        self.folder = folder
        (folder / "tasks").mkdir()
        for name, task in TASKS.items():
            rows, data = TEXTS if name == "perplexity" else QUESTIONS, folder / f"{name}.jsonl"
            data.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
            source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
            config = {"task": name, "test_split": "test"} | source | task
            (folder / "tasks" / f"{name}.yaml").write_text(yaml.safe_dump(config))
        run(
            "lm-eval",
            *("--model", backend, "--model_args", arguments, "--device", "cpu"),
            *("--include_path", "tasks", "--tasks", ",".join(TASKS), "--batch_size", "4"),
            *("--log_samples", "--output_path", "out"),
            folder=folder,
        )

    def scores(self, task):
        (path,) = self.folder.glob("out/*/results_*.json")
        results = json.loads(path.read_text())["results"][task]
        names = [name for name in results if name.endswith(",none") and "stderr" not in name]
        return {name.removesuffix(",none"): results[name] for name in names}

    def responses(self, task):
        """What the back end answered to each request, in the documents' order."""
        (path,) = self.folder.glob(f"out/*/samples_{task}_*.jsonl")
        samples = sorted(map(json.loads, path.read_text().splitlines()), key=lambda s: s["doc_id"])
        return [response for sample in samples for (response,) in sample["resps"]]


@pytest.fixture(scope="module")
def served(tmp_path_factory, server):
    # The same windows as `hf`: this back end sets aside one token of context and one of output.
    arguments = f"model={MODEL},base_url={server.url}/v1/completions,max_length={WINDOW + 2}"
    return Evaluation(tmp_path_factory.mktemp("served"), "local-completions", arguments)


@pytest.fixture(scope="module")
def reference(tmp_path_factory, real_model):
    arguments = f"pretrained={real_model},dtype=float32,max_length={WINDOW}"
    return Evaluation(tmp_path_factory.mktemp("reference"), "hf", arguments)


@pytest.fixture(scope="module")
def count_tokens(real_model):
    tokenizer = Tokenizer.from_file(str(real_model / "tokenizer.json"))
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False).ids)


def largest_difference_per_token(ours, theirs, lengths):
    rows = zip(ours, theirs, lengths, strict=True)
    return max(abs(float(one) - float(other)) / length for one, other, length in rows)


def test_lm_eval_scores_choices_as_its_own_back_end_does(served, reference, count_tokens):
    ours, our_greedy = zip(*served.responses("choices"), strict=True)
    theirs, their_greedy = zip(*reference.responses("choices"), strict=True)
    lengths = [count_tokens(f" {choice}") for row in QUESTIONS for choice in row["choices"]]
    difference = largest_difference_per_token(ours, theirs, lengths)
    scores, expected = served.scores("choices"), reference.scores("choices")
    print(f"choices: {difference:.1e} per token at most; served {scores}, hf {expected}")
    assert difference < 1e-3
    assert our_greedy == their_greedy
    assert (scores, set(scores)) == (expected, {"acc", "acc_norm"})


def test_lm_eval_measures_perplexity_as_its_own_back_end_does(served, reference, count_tokens):
    lengths = [count_tokens(row["text"]) for row in TEXTS]
    assert max(lengths) > WINDOW
    ours, theirs = served.responses("perplexity"), reference.responses("perplexity")
    difference = largest_difference_per_token(ours, theirs, lengths)
    scores, expected = served.scores("perplexity"), reference.scores("perplexity")
    print(f"perplexity: {difference:.1e} per token at most; served {scores}, hf {expected}")
    assert difference < 1e-3
    assert "word_perplexity" in scores
    assert scores == pytest.approx(expected, rel=1e-4)


def test_lm_eval_gets_the_text_that_its_own_back_end_generates(served, reference):
    answers = served.responses("answers")
    print(f"answers: served {served.scores('answers')}, hf {reference.scores('answers')}")
    assert answers == reference.responses("answers")
    assert (len(answers), any(answers)) == (len(QUESTIONS), True)


def test_guidellm_completes_every_request(server, tmp_path):
    run(
        *("guidellm", "run", "--disable-progress"),
        *("--backend", f"kind=openai_http,target={server.url},request_format=/v1/chat/completions"),
        *("--profile", "kind=concurrent,streams=4"),
        *("--constraint", "kind=max_requests,count=12"),
        *("--data", "kind=synthetic_text,prompt_tokens=64,output_tokens=16"),
        *("--output", "kind=json,path=report.json"),
        folder=tmp_path,
    )
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    totals = benchmark["metrics"]["request_totals"]
    print(f"guidellm: {totals}")
    assert totals == {"successful": 12, "errored": 0, "incomplete": 0, "total": 12}
    assert [each["output_tokens"] for each in benchmark["requests"]["successful"]] == [16] * 12
