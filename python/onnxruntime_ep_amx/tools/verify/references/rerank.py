"""A reranker's one score, from the libraries that run a classifier."""

from collections.abc import Sequence

from onnxruntime_ep_amx.tasks.base.task import AnyTask
from onnxruntime_ep_amx.text.encoding import Encoded
from onnxruntime_ep_amx.tools.verify.reference import Result
from onnxruntime_ep_amx.tools.verify.references import classify


class Comparison(classify.Comparison):
    RERANKS = True
    WITHOUT_QUERY = "classify"  # A checkpoint with one logit may be meant to score one text.

    def run_exported(self, encoded: list[Encoded]) -> list[Result]:
        scores = self.task.compute(encoded, self.scoring.options).results
        return [Result(row.ids, its) for row, its in zip(encoded, scores[:, None], strict=True)]

    @staticmethod
    def label_names(task: AnyTask) -> Sequence[str]:
        return ["0", "1"] if len(task.labels) == 1 else task.labels

    def shown(self, result: Result) -> str:
        return f"{result.scores[0]:.4f}"
