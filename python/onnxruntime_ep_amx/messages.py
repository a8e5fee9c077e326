"""How the package speaks to its user: one error type, and notices on standard error."""

import sys


class AmxError(ValueError):
    """Input that cannot be used. The message names the cause, and the CLI prints only that."""


def notice(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
