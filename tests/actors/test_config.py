from actors.config import ModelSource


def test_a_pinned_model_keeps_its_commit_after_a_push(tmp_path, monkeypatch):
    repository = tmp_path / "models--acme--chat"

    def push(commit):
        for folder in "refs", f"snapshots/{commit}":
            (repository / folder).mkdir(parents=True, exist_ok=True)
        for name in "config.json", "model.safetensors":
            (repository / "snapshots" / commit / name).touch()
        (repository / "refs" / "main").write_text(commit)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    push("a" * 40)
    pinned = (source := ModelSource("acme/chat")).pinned()
    push("b" * 40)
    assert (pinned.fetch().name, source.fetch().name) == ("a" * 40, "b" * 40)
    assert pinned == source, "so a gateway accepts the replicas"
