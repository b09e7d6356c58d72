"""Whether a model can be served, and on how many devices, before its weights are fetched."""

import json
import os
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from huggingface_hub.utils.tqdm import disable_progress_bars
from pydantic import ByteSize, TypeAdapter, ValidationError
from rich.filesize import decimal

from actors.config import EngineSettings, ModelSource, UnsupportedModelError, has_weights
from cluster.config import Settings
from cluster.config.models import ModelSpec, located

DEVICES = ["24GB", "80GB"]
RESERVE = 2 << 30  # a guess at the CUDA context, a step's activations, graphs and adapters
KV_SHARE = 0.92  # of the rest, as a replica takes on a GPU


def specs_of(settings: Settings) -> list[ModelSpec]:
    default = settings.default_model()
    return [default, *(terms.spec(key, default) for key, terms in settings.models.items())]


def named(settings: Settings, name: str) -> ModelSpec:
    """The config's model of that name or source. Any other has the config's engine."""
    specs = specs_of(settings)
    found = [spec for spec in specs if name in spec.names]
    found += [spec for spec in specs if located(name) == spec.source.model]
    return found[0] if found else replace(specs[0], source=ModelSource(located(name)))


def check_folders(settings: Settings) -> None:
    """That each model which is a folder has its files. The hub isn't asked."""
    problems = []
    for spec in specs_of(settings):
        try:
            if Path(spec.source.model).is_absolute():
                spec.source.fetch()
        except UnsupportedModelError as error:
            problems.append(f"models.{spec.key}: {error}" if spec.key else str(error))
    if problems:
        raise UnsupportedModelError("\n".join(problems))


def fetch_if_servable(source: ModelSource, settings: EngineSettings) -> None:
    """A model that is here already is left to its replicas, so as not to hold up the start."""
    if not has_weights(folder := _fetch_config(source)):
        _preflight(folder, settings)
    source.fetch()


def describe(source: ModelSource, settings: EngineSettings, devices: list[str] | None) -> str:
    memories = {device: _bytes_of(device) for device in devices or DEVICES}
    facts = _preflight(_fetch_config(source), settings, "measure")
    return report(source.model, facts, settings, memories)


def report(
    model: str, facts: dict[str, Any], settings: EngineSettings, memories: dict[str, int]
) -> str:
    """`facts` are those of `actors.models.footprint`."""
    path = "Warmfront's own forward pass" if facts["own"] else "transformers' modules"
    (_, weights, token, fixed), length = facts["ranks"][0], facts["length"]
    each = f"{decimal(fixed)} a request for windows and recurrent state, " if fixed else ""
    lines = [
        f"{model} can {'' if facts['probed'] else 'probably '}be served, by {path}.",
        f"Weights: {decimal(weights)} on {'a CPU' if settings.device == 'cpu' else 'a GPU'}, "
        f"for {facts['parameters']:,} parameters in {facts['format']}.",
        f"KV: {decimal(token)} a token in {facts['kv_dtype']}, {each}"
        f"and {decimal(token * length + fixed)} for a request of {length:,} tokens.",
        f"tensor_parallel can be {', '.join(str(size) for size, *_ in facts['ranks'])}.",
    ]
    if "task" in facts:
        lines.insert(1, f"Its task is to {facts['task']}, with inputs of up to {length:,} tokens.")
    if not token and not fixed:  # an encoder
        return "\n".join([*lines[:3], "It keeps no KV."])
    for device, memory in memories.items():
        usable = memory * settings.gpu_fraction - RESERVE
        room = {
            size: max(0, int(((usable - held) * KV_SHARE - request) / kv))
            for size, held, kv, request in facts["ranks"]
        }
        lines.append(f"Devices of {device}: {_needs(room, length, settings.tensor_parallel)}")
    return "\n".join(lines)


def _needs(room: dict[int, int], length: int, chosen: int) -> str:
    """`room` is the tokens of KV that each number of devices has beside the weights."""
    if not (holding := [size for size, tokens in room.items() if tokens]):
        return "no tensor_parallel makes the weights fit."
    least = holding[0]
    text = f"it needs {least}, with room for {room[least]:,} tokens of KV."
    if room[least] < length:
        enough = next((size for size in holding if room[size] >= length), None)
        text += f" A request of {length:,} " + (f"needs {enough}." if enough else "never fits.")
    if chosen not in (1, least):
        outcome = f"have room for {room[chosen]:,}" if room[chosen] else "are too few"
        text += f" The config's {chosen} {outcome}."
    return text


def _bytes_of(size: str) -> int:
    try:
        memory = TypeAdapter(ByteSize).validate_python(size)
    except ValidationError:
        memory = ByteSize(0)
    if memory < 10**6:  # such as a bare 80
        raise ValueError(f"--device-memory should be a size such as 80GB, not {size!r}")
    return memory


def _fetch_config(source: ModelSource) -> Path:
    with disable_progress_bars():
        return source.fetch_config()


def _preflight(folder: Path, settings: EngineSettings, *words: str) -> dict[str, Any]:
    program = [sys.executable, "-P", "-m", "actors.models.preflight"]
    done = subprocess.run(
        [*program, str(folder), json.dumps(asdict(settings)), *words],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise UnsupportedModelError(f"can't judge {folder / 'config.json'}: {cause}")
    answer: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    if "refusal" in answer:
        raise UnsupportedModelError(answer["refusal"])
    return answer
