"""How the package speaks to its user: two kinds of error, and one logger."""

import logging
import sys

log = logging.getLogger("onnxruntime_ep_amx")


class AmxError(ValueError):
    """Input that cannot be used. The message names the cause."""


class RunError(RuntimeError):
    """The input was good, and the work failed: in ONNX Runtime, on the disk or in a worker."""


class _StandardError(logging.Handler):
    """Looks the stream up for each message, since a progress bar replaces it while it shows."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


_HANDLER = _StandardError()


def log_to_standard_error() -> None:
    """For programs of our own. Elsewhere the application decides, and by default sees warnings."""
    log.addHandler(_HANDLER)
    log.setLevel(logging.INFO)
