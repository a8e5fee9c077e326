"""The original checkpoint, as transformers runs it in fp32."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxruntime_ep_amx.batching import batches, pad
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.model import Floats, Model
from onnxruntime_ep_amx.prompts import Encoded

try:
    import torch
    import transformers
except ImportError as error:
    raise AmxError("verify needs transformers: pip install 'onnxruntime-ep-amx[verify]'") from error


class Reference:
    def __init__(self, model: Model, folder: Path, checkpoint: str | None, threads: int) -> None:
        torch.set_num_threads(threads)
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        self._model = model
        source = checkpoint or model.manifest.source
        try:
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False
            )
            self._network = _load(model, source, None if checkpoint else model.manifest.revision)
        except (OSError, ValueError, RuntimeError) as error:
            raise AmxError(
                f"Cannot load the checkpoint {source}; name it with --checkpoint. {error}"
            ) from error

    def tokenize(self, texts: Sequence[str], ours: Encoded) -> list[int]:
        """transformers' own ids, but where ours differ on purpose."""
        special = {
            index: token.content
            for index, token in self._tokenizer.added_tokens_decoder.items()
            if token.special
        }
        if ours.truncated or any(token in text for token in special.values() for text in texts):
            return ours.ids
        ids: list[int] = self._tokenizer(*self._model.prompt.fill(texts))["input_ids"]
        for outer, inner in ((0, 1), (-1, -2)):  # Added by both the template and the tokenizer.
            if len(ids) > len(ours.ids) and ids[outer] == ids[inner] in special:
                del ids[outer]
        return ids

    def run(self, rows: Sequence[list[int]]) -> Floats:
        """In batches of similar length, which is what suits PyTorch best."""
        outputs: dict[int, Floats] = {}
        with torch.inference_mode():
            for batch in batches(rows, fused=False):
                values = self._run_batch([rows[index] for index in batch])
                outputs.update(zip(batch, values.numpy(), strict=True))
        return np.stack([outputs[index] for index in range(len(rows))])

    def _run_batch(self, rows: list[list[int]]) -> Any:
        ids, mask = map(torch.from_numpy, pad(rows))
        labels, network = self._model.manifest.labels, self._network
        if self._model.task != "embed" and not labels:
            # A score head finds the last token by the pad id, so it needs one that no text has.
            pad_id = self._model.config.get("pad_token_id")
            if pad_id is None:
                pad_id = min(set(range(ids.numel() + 1)).difference(*rows))
            network.config.pad_token_id = pad_id
            return network(ids.masked_fill(mask == 0, pad_id), mask, use_cache=False).logits
        states = network.base_model(ids, mask, use_cache=False).last_hidden_state
        last = states[torch.arange(len(rows)), mask.sum(1) - 1]
        if not labels:
            return last
        tokens = [
            self._tokenizer.encode(labels[name], add_special_tokens=False)[0] for name in labels
        ]
        return last @ network.get_output_embeddings().weight[tokens].T


def _load(model: Model, source: str | None, revision: str | None) -> Any:
    if source is None:
        raise ValueError("The export does not say where it came from.")
    kind: Any = transformers.AutoModelForSequenceClassification
    if model.task == "embed":
        kind = transformers.AutoModel
    elif model.manifest.labels:
        kind = transformers.AutoModelForCausalLM
    # Neither a checkpoint's code nor a pickle is ever run.
    options = {"trust_remote_code": False, "use_safetensors": True, "dtype": torch.float32}
    if base := model.manifest.base:
        import peft

        network = kind.from_pretrained(base, num_labels=len(model.labels), **options)
        adapted = peft.PeftModel.from_pretrained(network, source, revision=revision)
        return adapted.merge_and_unload().eval()
    network, loading = kind.from_pretrained(
        source, revision=revision, output_loading_info=True, **options
    )
    if missing := loading["missing_keys"]:
        raise ValueError(f"It has no {min(missing)}.")
    return network.eval()
