"""Tells the operator of texts that are cut, since no client shows the header that counts them."""

from time import monotonic

from onnxruntime_ep_amx.messages import log

_SECONDS_BETWEEN_LINES = 60


class CutLog:
    """For one model, on the event loop."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._total = 0
        self._quiet_until = monotonic()

    def note(self, texts: int, max_tokens: int) -> None:
        self._total += texts
        if texts and monotonic() >= self._quiet_until:
            self._quiet_until = monotonic() + _SECONDS_BETWEEN_LINES
            log.warning(
                f"{self._model_name} cut {texts:,} of a request's texts to {max_tokens:,} tokens, "
                f"and {self._total:,} since it started. This is logged at most once a minute"
            )
