import json

import pytest
from typer.testing import CliRunner

from cluster.cli import batch, model, models
from cluster.cli.main import main
from cluster.config import Settings
from tests.servers import write_config


def run(*words):
    return CliRunner().invoke(main, list(map(str, words)))


@pytest.fixture
def sent(monkeypatch):
    calls = []
    monkeypatch.setattr(models, "ask", lambda url, key, *call: calls.append(call) or {})
    return calls


def test_add_resolves_the_paths_of_the_machine_that_it_runs_on(sent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    fields = "chat_template=chat.jinja", "revision=1234", "engine.threads=2", "replicas={max: 2}"
    assert run("models", "add", "org/new", "./weights", *fields).exit_code == 0
    body = {"name": "org/new", "model": str(tmp_path / "weights"), "revision": "1234"}
    body |= {"chat_template": "{{ messages }}", "engine": {"threads": 2}, "replicas": {"max": 2}}
    assert sent == [("POST", "/admin/models", body)]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["add", "new", "replicas=1"], "say which model"),
        (["set", "old", "chat_template=/no/such.jinja"], "chat_template: should be"),
        (["set", "old", "engine=3", "engine.threads=1"], "can't go with"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_sent(sent, words, cause):
    result = run("models", *words)
    assert (result.exit_code, cause in result.output, sent) == (1, True, [])


def test_check_names_every_model_whose_folder_is_wrong(tmp_path, tiny_model):
    listed = {"good": {"model": str(tiny_model)}}
    assert "Other models: good." in run("check", write_config(tmp_path, 80, models=listed)).output
    listed |= {"gone": {"model": str(tmp_path / "gone")}, "empty": {"model": str(tmp_path)}}
    result = run("check", write_config(tmp_path, 80, models=listed))
    named = [name for name in listed if f"models.{name}:" in result.output]
    assert (result.exit_code, named) == (1, ["gone", "empty"])


def test_check_judges_a_model_of_the_config_by_its_own_settings():
    large = {"model": "org/large", "revision": "v2", "engine": {"tensor_parallel": 2}}
    settings = Settings.parse({"revision": "v1", "models": {"large": large}})
    found = [model.named(settings, name) for name in ("large", "org/large", "org/other")]
    seen = [(s.source.model, s.source.revision, s.engine.settings.tensor_parallel) for s in found]
    assert seen == [("org/large", "v2", 2), ("org/large", "v2", 2), ("org/other", None, 1)]


def test_a_batchs_model_goes_only_into_the_lines_that_name_none():
    assert json.loads(batch._naming("b", b'{"body": {}}\n')) == {"body": {"model": "b"}}
    for line in b'{"body": {"model": "a"}}\n', b'{"body": 1}\n', b"[]\n", b"\n", b"\xff\n":
        assert batch._naming("b", line) == line
