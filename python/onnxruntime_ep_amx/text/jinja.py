"""Jinja's sandbox, with what chat templates expect to find in it."""

import functools
import json
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from onnxruntime_ep_amx.messages import AmxError


class _Generation(Extension):
    """`{% generation %}` shows a trainer which tokens to learn, and writes nothing itself."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


@functools.lru_cache(maxsize=16)
def compile_chat_template(source: str) -> Callable[..., str]:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    sandbox.filters["tojson"] = partial(json.dumps, ensure_ascii=False)  # Jinja's escapes HTML.
    sandbox.globals.update(
        raise_exception=_refuse,
        strftime_now=lambda format: datetime.now().strftime(format),
        add_generation_prompt=False,
        tools=None,
        documents=None,
    )
    try:
        return sandbox.from_string(source).render
    except TemplateError as error:
        raise AmxError(f"The chat template is not valid Jinja: {error}") from error


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
