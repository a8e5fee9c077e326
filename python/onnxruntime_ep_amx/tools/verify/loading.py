"""A checkpoint or an adapter, as transformers and PEFT load it in float32."""

import inspect
import json
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import huggingface_hub
import torch
import transformers
from transformers.modeling_utils import load_state_dict
from transformers.models.auto import tokenization_auto

# A checkpoint's code is never run, and of a pickle only the tensors are read.
OPTIONS: dict[str, Any] = {"weights_only": True, "dtype": torch.float32}
_SAFETENSORS, _PICKLED = "model*.safetensors", "pytorch_model*.bin"
_ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class Files:
    model: Path
    adapter: Path | None

    def nearest(self, *names: str) -> Path:
        """The adapter's folder if it holds one of these files, and else the model's."""
        if self.adapter and any((self.adapter / name).exists() for name in names):
            return self.adapter
        return self.model

    @property
    def tokenizer(self) -> Path:
        return self.nearest("tokenizer.json", "vocab.json", "vocab.txt")


def find_files(
    source: str,
    revision: str | None,
    base: str | None,
    base_revision: str | None,
    scratch: Path,
    own_adapter: str | None = None,
) -> Files:
    folder = _fetch(source, revision)
    if not (folder / _ADAPTER_CONFIG).exists():
        return Files(_loadable(folder, scratch), folder / own_adapter if own_adapter else None)
    if base is None and any([*folder.glob(_SAFETENSORS), *folder.glob(_PICKLED)]):
        # Merged weights. transformers would add the adapter beside them a second time.
        return Files(_linked(folder, scratch, but="adapter_*"), None)
    options = _adapter_options(folder)
    named = options["base_model_name_or_path"]
    revision = options.get("revision") if base in (None, named) else None
    return Files(_loadable(_fetch(base or named, base_revision or revision), scratch), folder)


def _linked(folder: Path, scratch: Path, but: str) -> Path:
    for file in folder.iterdir():
        if not file.match(but):
            (scratch / file.name).symlink_to(file.absolute())
    return scratch


def _loadable(folder: Path, scratch: Path) -> Path:
    """The checkpoint, for transformers' copy of its own code if it names any."""
    file = folder / "config.json"  # A Router keeps its model in a subfolder.
    config = json.loads(file.read_bytes()) if file.exists() else {}
    code = config.get("auto_map") or {}
    own = code.get("AutoConfig")
    if own and config.get("model_type") == "new":
        config = _as_gte(config)
    elif code.get("AutoModel", "").endswith("modeling_qwen.Qwen2Model"):
        config = {"is_causal": False, **config, "auto_map": {}}
    elif own and not hasattr(transformers, own.rpartition(".")[2]):
        raise ValueError(f"Only its own code runs it ({own}), and that is never run.")
    else:
        return folder
    copy = _linked(folder, scratch, but="config.json")
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def _as_gte(config: dict[str, Any]) -> dict[str, Any]:
    """transformers knows neither the model_type `new`, nor its NTK scaling by that name."""
    rope = {"rope_type": "default", "rope_theta": config.pop("rope_theta", 10_000)}
    if scaling := config.pop("rope_scaling", None):
        factor, pairs = scaling["factor"], config["hidden_size"] / config["num_attention_heads"] / 2
        theta = rope["rope_theta"] * factor
        rope = {"rope_type": "linear", "rope_theta": theta, "factor": factor ** (1 / pairs)}
    return config | {"model_type": "gte", "auto_map": {}, "rope_parameters": rope}


def load_tokenizer(files: Files, **arguments: Any) -> Any:
    """AutoTokenizer would keep only the vocabulary of a tokenizer.json, and rebuild the rest."""
    folder, arguments = files.tokenizer, arguments | {"trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(files.model, trust_remote_code=False)
    if not (folder / "tokenizer.json").exists():
        return transformers.AutoTokenizer.from_pretrained(folder, config=config, **arguments)
    stored = tokenization_auto.get_tokenizer_config(folder)
    name = stored.get("tokenizer_class") or getattr(config, "tokenizer_class", None)
    whole: Any = transformers.TokenizersBackend
    kind = tokenization_auto.tokenizer_class_from_name(
        name or tokenization_auto.TOKENIZER_MAPPING_NAMES.get(config.model_type) or whole.__name__
    )
    tokenizer = whole.from_pretrained(folder, **arguments)
    if stored.get("add_eos_token") and "tokenization_qwen." in str(stored.get("auto_map")):
        tokenizer.add_eos_token = True  # As gte-Qwen2's own class does.

    # What the files leave unsaid is up to the class, as it was in transformers 4.
    parameters = inspect.signature(kind or whole).parameters
    unnamed = set(whole.SPECIAL_TOKENS_ATTRIBUTES) - tokenizer.special_tokens_map.keys()
    for key in unnamed & parameters.keys():
        token = parameters[key].default
        if isinstance(token, str) and tokenizer.backend_tokenizer.token_to_id(token) is not None:
            setattr(tokenizer, key, token)
    if "model_input_names" not in stored | arguments:
        if kind not in (None, whole):
            tokenizer.model_input_names = kind.model_input_names
        elif name and "backend" not in stored and getattr(config, "type_vocab_size", 0) > 1:
            tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    return tokenizer


def sentence_transformers_tokenizer(files: Files) -> AbstractContextManager[Any]:
    """Within this, sentence-transformers gets the tokenizer above, and treats it as its own."""

    def load(_name: str, subfolder: str = "", **arguments: Any) -> Any:
        return load_tokenizer(Files(files.model / subfolder, files.adapter), **arguments)

    return patch.object(transformers.AutoProcessor, "from_pretrained", load)


def load_classifier(files: Files, tokenizer: Any, labels: int, head_bias: bool) -> Any:
    kind = transformers.AutoModelForSequenceClassification
    if files.adapter is None:
        network = _load(kind, files.model, complete=True)
        if head_bias:
            network.score.bias = torch.nn.Parameter(_stored(files.model, "score.bias").float())
        return network

    network = _load(kind, files.model, num_labels=labels, ignore_mismatched_sizes=True)
    config = network.config.get_text_config()
    if (files.adapter / "config.json").exists():
        trained = json.loads((files.adapter / "config.json").read_bytes())
        for its in (config, network.config):
            its.update({k: trained[k] for k in ("pad_token_id", "problem_type") if k in trained})
    elif tokenizer.pad_token_id is not None and (
        config.pad_token_id is None or files.tokenizer == files.adapter
    ):
        config.pad_token_id = tokenizer.pad_token_id  # As a training script must have set it.
    if head_bias:
        network.score.bias = torch.nn.Parameter(torch.zeros(labels))
    return _adapt(network, files.adapter)


def load_token_classifier(files: Files, labels: int) -> Any:
    return load_with_head(transformers.AutoModelForTokenClassification, files, labels)


def load_with_head(kind: Any, files: Files, labels: int) -> Any:
    if files.adapter is None:
        return _load(kind, files.model, complete=True)
    network = _load(kind, files.model, num_labels=labels, ignore_mismatched_sizes=True)
    return _adapt(network, files.adapter)


def load_span_model(files: Files) -> Any:
    network = _load(transformers.AutoModelForQuestionAnswering, files.model, complete=True)
    return _adapt(network, files.adapter) if files.adapter else network


def load_causal(files: Files) -> Any:
    network = _load(transformers.AutoModelForCausalLM, files.model, complete=not files.adapter)
    return _adapt(network, files.adapter) if files.adapter else network


def load_image_trunk(files: Files) -> Any:
    """An adapter fits only the class that it was trained on, which PEFT notes."""
    if files.adapter is None:
        return _load(transformers.AutoModel, files.model)
    if "ImageClassification" not in str(_adapter_options(files.adapter).get("auto_mapping")):
        return _adapt(_load(transformers.AutoModel, files.model), files.adapter)
    network = _load(transformers.AutoModelForImageClassification, files.model)
    return _adapt(network, files.adapter).base_model


def load_adapted_trunk(model: Path, adapter: Path) -> Any:
    """An adapter fits only the class that it was trained on, whose head is then left out."""
    kinds = {
        "CAUSAL_LM": transformers.AutoModelForCausalLM,
        "SEQ_CLS": transformers.AutoModelForSequenceClassification,
    }
    kind = kinds.get(_adapter_options(adapter).get("task_type", ""), transformers.AutoModel)
    return _adapt(_load(kind, model), adapter).base_model


def _load(kind: Any, folder: Path, complete: bool = False, **config: Any) -> Any:
    network, loading = kind.from_pretrained(
        folder, output_loading_info=True, trust_remote_code=False, **OPTIONS, **config
    )
    if complete and (missing := loading["missing_keys"]):
        raise ValueError(f"It has no {min(missing)}.")
    return network.eval()


def _adapt(network: Any, adapter: Path) -> Any:
    """Unmerged, as in training: merging into a tied head would change the embeddings too."""
    import peft

    words = network.get_input_embeddings()
    name = next(name for name, module in network.named_modules() if module is words)
    endings = (f"{name}.weight", f"{name}.base_layer.weight")
    for key, tensor in peft.load_peft_weights(str(adapter), device="cpu").items():
        if key.endswith(endings) and len(tensor) != words.num_embeddings:
            network.resize_token_embeddings(len(tensor), mean_resizing=False)
    return peft.PeftModel.from_pretrained(network, adapter).eval().get_base_model()


def _stored(folder: Path, name: str) -> Any:
    for file in sorted(folder.glob(_SAFETENSORS)) or folder.glob(_PICKLED):
        if name in (tensors := load_state_dict(file, weights_only=True)):
            return tensors[name]
    raise ValueError(f"It has no {name}.")


def _adapter_options(adapter: Path) -> Any:
    return json.loads((adapter / _ADAPTER_CONFIG).read_bytes())


def _fetch(name: str, revision: str | None) -> Path:
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()

    def download(*patterns: str) -> Path:
        return Path(
            huggingface_hub.snapshot_download(
                name,
                revision=revision,
                allow_patterns=list(patterns),
                ignore_patterns=["onnx/*", "openvino/*"],
            )
        )

    settings = ("*.json", "*.jinja", "*.txt", "artifact.metadata")
    folder = download(*settings, f"*{_SAFETENSORS}", f"[0-9]_*/{_PICKLED}")
    return (
        folder if any(folder.glob(f"*{_SAFETENSORS}")) else download(_PICKLED, "adapter_model.bin")
    )
