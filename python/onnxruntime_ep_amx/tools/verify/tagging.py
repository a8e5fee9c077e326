"""A token classifier in transformers' pipeline."""

import json
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from onnxruntime_ep_amx.tools.verify import loading
from onnxruntime_ep_amx.tools.verify.formatting import Formatted
from onnxruntime_ep_amx.tools.verify.libraries import Library, Overrides


class TokenPipeline(Library):
    """Its scores are those of every token, since entities come and go with the closest tie."""

    name = "transformers' pipeline"

    def __init__(self, files: loading.Files, labels: int, overrides: Overrides) -> None:
        self.tokenizer = loading.load_tokenizer(files)
        self.network = loading.load_token_classifier(files, labels)
        trained = json.loads((files.nearest("config.json") / "config.json").read_bytes())
        names = trained.get("id2label", {})
        if names := overrides.get("label_names") or [names[key] for key in sorted(names, key=int)]:
            self.network.config.id2label = dict(enumerate(names))
        self._pipeline: Any = transformers.TokenClassificationPipeline(  # type: ignore[no-untyped-call]
            model=self.network, tokenizer=self.tokenizer, device="cpu"
        )

    def scores(self, formatted: Formatted, prompting: Mapping[str, str]) -> Any:
        pipeline, (text,) = self._pipeline, formatted.texts
        overlap = (self.max_tokens - self.tokenizer.num_special_tokens_to_add()) // 4
        before, _, after = pipeline._sanitize_parameters(
            aggregation_strategy="first", stride=overlap
        )
        windows = [pipeline.forward(each) for each in pipeline.preprocess(text, **before)]
        with warnings.catch_warnings(action="ignore"):  # That it guesses where words start.
            found = pipeline.postprocess(windows, **after)
        self.entities = [(each["entity_group"], each["start"], each["end"]) for each in found]
        self.ids = [id for w in windows for id in w["input_ids"][w["attention_mask"] == 1].tolist()]
        logits = torch.cat([w["logits"][w["special_tokens_mask"] == 0] for w in windows])
        return logits.softmax(-1).flatten()
