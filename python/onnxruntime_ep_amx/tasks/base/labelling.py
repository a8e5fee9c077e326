"""Tasks with a logit for each label: from the model's head, or from a language model's spelling."""

from collections.abc import Sequence
from dataclasses import replace

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.kv_cache import Keep
from onnxruntime_ep_amx.running.model import Model, Outputs
from onnxruntime_ep_amx.running.zero_shot import ZeroShot
from onnxruntime_ep_amx.stored.manifest import Manifest, label_names
from onnxruntime_ep_amx.tasks.base.options import Settings
from onnxruntime_ep_amx.tasks.base.rounds import ResultsT
from onnxruntime_ep_amx.tasks.base.task import OptionsT, Task
from onnxruntime_ep_amx.text.encoding import Encoded
from onnxruntime_ep_amx.text.spellings import Labels, most_tokens, read_spellings, with_spaces
from onnxruntime_ep_amx.text.tokenizing import valid_unicode


class LabellingTask(Task[OptionsT, ResultsT]):
    def __init__(
        self,
        model: Model,
        settings: Settings,
        template: str | None = None,
        labels: Labels | None = None,
    ) -> None:
        """A language model takes the caller's `template` and `labels`, or else the export's."""
        manifest = replace(model.manifest, max_tokens=model.max_tokens)
        labels = manifest.labels if labels is None else labels
        given = read_spellings(labels) if labels and manifest.whole_vocabulary else {}
        if spellings := with_spaces(template, given):
            manifest = _prompted(manifest, template, most_tokens(spellings))
        if manifest.task == "rerank" and not (manifest.template or manifest.message_format):
            manifest = replace(manifest, task="classify")  # As a classifier, it takes one text too.
        super().__init__(model, settings, manifest)

        self.labels = list(given) or label_names(model.config)
        self.width = len(self.labels)
        self._zero_shot = ZeroShot(model, spellings) if spellings else None
        self.extra_tokens = self._zero_shot.label_tokens if self._zero_shot else 0
        if spellings != given:
            self.change_since_job_2 = "it scored the labels only without a space before them"

    def run(self, rows: Sequence[Encoded], keep: Keep | None = None) -> Outputs:
        return (self._zero_shot or self.model).run(rows, keep)


def _prompted(manifest: Manifest, template: str | None, longest_label: int) -> Manifest:
    """What the folder would say, had it been exported with this template and such labels."""
    if manifest.task == "generate":
        manifest = replace(
            manifest, task="classify", score_function="softmax", keep_chat_suffix=True
        )
    if template is not None:
        variables = manifest.chat_variables | {"add_generation_prompt": False}
        manifest = replace(manifest, template=valid_unicode(template), chat_variables=variables)
    if limit := manifest.token_limit:  # The longest label must fit the model too.
        if limit <= longest_label:
            raise AmxError(f"A label's spelling may have at most {limit - 1:,} bytes here")
        manifest = replace(manifest, max_tokens=min(manifest.max_tokens, limit - longest_label))
    return manifest
