"""How a model embeds or reranks, by its configs and its sentence-transformers files."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from actors.config import ST_CONFIG, ST_INPUT, EngineSettings, read_modules
from actors.models.checkpoint import read_json, read_whole_config
from actors.models.schemes import quantization_of
from actors.models.support import has_vision, unsupported

# By the flag that older files have for each, in the order in which their results are joined.
MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
ACTIVATIONS = {"Identity", "Sigmoid", "Tanh", "ReLU", "GELU", "SiLU"}  # of `torch.nn`
AFTER_POOLING = {"Dense", "LayerNorm", "Normalize", "Dropout"}


@dataclass(frozen=True)
class Module:
    kind: str
    path: str = ""
    config: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Recipe:
    """A reranker's score is its `classifier`'s, or its `modules`', or that of its `answers`."""

    task: Literal["embed", "rerank"]
    causal: bool
    modes: tuple[str, ...]  # of pooling
    modules: tuple[Module, ...] = ()  # that follow
    classifier: bool = False  # whether the checkpoint has a head for sequence classification
    answers: Module | None = None  # of a decoder that is asked whether the document is relevant
    activation: str = "Identity"
    max_length: int | None = None
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    lowercase: bool = False


def read_recipe(folder: Path, settings: EngineSettings) -> Recipe | None:
    """None for a model that generates. Raises `UnsupportedModelError`, and needs no weights."""
    config, listed, saved = (
        read_whole_config(folder),
        read_modules(folder),
        _read(folder, ST_CONFIG),
    )
    classifier = any(n.endswith("ForSequenceClassification") for n in config.architectures or ())
    task = settings.task
    if task == "auto" and (listed or classifier):
        pooled = any(name.endswith(".Pooling") for name, _ in listed)
        scores = saved.get("model_type") == "CrossEncoder" or (classifier and not pooled)
        task = "rerank" if scores else "embed"
    if task != "embed" and task != "rerank":
        return None
    causal, inputs = _is_causal(config), _read(folder, ST_INPUT)
    _check_settings(config, settings, causal)
    prompts = {name: text or "" for name, text in (saved.get("prompts") or {}).items()}
    recipe = Recipe(
        task,
        causal,
        modes=("lasttoken" if causal else "mean",),
        # As other servers do for a checkpoint that doesn't say.
        modules=(Module("Normalize"),) if task == "embed" and not listed else (),
        max_length=inputs.get("max_seq_length"),
        prompts=prompts,
        default_prompt=prompts.get(saved.get("default_prompt_name"), ""),
        lowercase=bool(inputs.get("do_lower_case")),
    )
    for name, path in listed:
        own = _read(folder / path, "config.json") if path else {}
        recipe = _with_module(recipe, config, name, Module(name.rpartition(".")[2], path, own))
    if task == "rerank":
        recipe = _scoring(recipe, config, saved, classifier)
    if causal and recipe.modes != ("lasttoken",):
        modes = " and ".join(recipe.modes)
        raise unsupported(config, f"it pools by {modes}, and a decoder is pooled by its last token")
    return recipe


def _read(folder: Path, name: str) -> dict[str, Any]:
    return read_json(folder / name) if (folder / name).exists() else {}


def _is_causal(config: Any) -> bool:
    """Loading it then shows whether its layers agree."""
    from transformers.models.auto import modeling_auto  # which a Llama that generates is spared

    if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        return False
    decodes = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    encodes = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return decodes and not encodes and bool(getattr(config, "is_causal", True))


def _check_settings(config: Any, settings: EngineSettings, causal: bool) -> None:
    quantized = settings.quantization != "auto" or quantization_of(config.to_dict())
    refused = {
        "an encoder-decoder can't embed or rerank": config.is_encoder_decoder,
        "a model that takes images can't embed or rerank": has_vision(config),
        "tensor_parallel can't go with embedding or reranking": settings.tensor_parallel > 1,
        "quantization can't go with an encoder": quantized and not causal,
    }
    if cause := next(filter(refused.get, refused), None):
        raise unsupported(config, cause)


def _with_module(recipe: Recipe, config: Any, name: str, module: Module) -> Recipe:
    kind, own = module.kind if name.startswith("sentence_transformers.") else "", module.config
    if kind == "Transformer" and not module.path:
        return recipe
    if kind == "LogitScore" and recipe.task == "rerank" and recipe.causal:
        return replace(recipe, answers=module)
    if kind == "Pooling":
        if not own:
            raise unsupported(config, f"it has no {module.path}/config.json")
        flagged = [mode for flag, mode in MODES.items() if own.get(f"pooling_mode_{flag}")]
        modes = own.get("pooling_mode") or flagged or "mean"
        modes = (modes,) if isinstance(modes, str) else tuple(modes)
        if unknown := [mode for mode in modes if mode not in MODES.values()]:
            raise unsupported(config, f"it pools by {unknown[0]}")
        prompted = any(recipe.prompts.values())
        if prompted and not own.get("include_prompt", True) and modes != ("lasttoken",):
            raise unsupported(config, "its pooling leaves out the prompt (include_prompt)")
        return replace(recipe, modes=modes)
    of_tokens = own.get("module_input_name") == "token_embeddings"
    if kind not in AFTER_POOLING or of_tokens or own.get("use_residual"):
        raise unsupported(config, f"its sentence-transformers module {name} is not supported")
    if kind == "Dense":
        activation = _activation(config, own.get("activation_function", "Tanh"))
        module = replace(module, config=own | {"activation_function": activation})
    return recipe if kind == "Dropout" else replace(recipe, modules=(*recipe.modules, module))


def _scoring(recipe: Recipe, config: Any, saved: dict[str, Any], classifier: bool) -> Recipe:
    name = (
        saved.get("activation_fn")
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    recipe = replace(recipe, activation=_activation(config, name or "Sigmoid"))
    if classifier:
        if config.num_labels != 1:
            cause = f"it classifies into {config.num_labels} labels, and a reranker has one score"
            raise unsupported(config, cause)
        mode = "lasttoken" if recipe.causal else getattr(config, "classifier_pooling", "cls")
        return replace(recipe, classifier=True, modes=(mode,))
    if any(each.config.get("out_features") == 1 for each in recipe.modules[-1:]):
        return recipe
    if not recipe.causal or recipe.modules:
        raise unsupported(config, "it is to rerank, and has no head that gives a score")
    return replace(recipe, answers=recipe.answers or Module("LogitScore"))


def _activation(config: Any, name: str) -> str:
    if (last := name.rpartition(".")[2]) not in ACTIVATIONS:
        raise unsupported(config, f"its activation {name} is not supported")
    return last
