"""The entities of a request, round by round: it holds few tokens, however long its texts are."""

from collections.abc import Sequence
from typing import Any, cast

from onnxruntime_ep_amx.running.entities import Entity
from onnxruntime_ep_amx.running.tagger import Tagger, Tagging
from onnxruntime_ep_amx.serving.models import ServedModel
from onnxruntime_ep_amx.serving.service import Call

_ENTITY_BYTES = 200


async def find_entities(
    call: Call, served: ServedModel, texts: Sequence[Any]
) -> list[list[Entity]]:
    tagger = cast(Tagger, served.model)
    tagging = Tagging(tagger, await call.encode([[text] for text in texts], tagger.encode))
    while rows := await call.compute(tagging.next_round):
        more = max(sum(len(row.ids) for row in rows) - call.tokens, 0)  # Than any earlier round.
        call.reserve(more)
        call.reserve_bytes(more * tagger.width * 4)
        scores = await call.run(served, tagger, rows)
        call.reserve_bytes(await call.compute(tagging.take, scores) * _ENTITY_BYTES)
    return await call.compute(tagging.entities)
