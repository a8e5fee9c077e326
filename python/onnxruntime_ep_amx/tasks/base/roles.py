"""Tasks that give queries and documents their own prompts and lengths."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, ClassVar, Self, TypeVar, get_args

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.model import Model
from onnxruntime_ep_amx.stored.manifest import Side
from onnxruntime_ep_amx.stored.retrieval import Role
from onnxruntime_ep_amx.tasks.base.options import Flag, Settings, TextOptions
from onnxruntime_ep_amx.tasks.base.rounds import ResultsT
from onnxruntime_ep_amx.tasks.base.task import Task
from onnxruntime_ep_amx.text.encoding import Encoded, Input, LastQuery
from onnxruntime_ep_amx.text.prompts import Prompt, prompt_for

_ROLES_OF_PROMPTS: dict[str | None, Role] = {"query": "query", "document": "document"}


@dataclass(frozen=True, kw_only=True)
class RoleOptions(TextOptions):
    prompt_name: Annotated[
        str | None, Flag("One of the checkpoint's prompts, such as query.", "NAME")
    ] = None
    role: Role | None = None  # Left out, the prompts query and document stand for theirs.


RoleOptionsT = TypeVar("RoleOptionsT", bound=RoleOptions)


class RoleTask(Task[RoleOptionsT, ResultsT]):
    USUAL_ROLE: ClassVar[Role]
    DIGESTS_OUTPUTS = True

    def __init__(self, model: Model, settings: Settings, lengths: dict[Role, int]) -> None:
        """`lengths` are those of the roles that the export cuts elsewhere than documents."""
        super().__init__(model, settings)
        self._lengths = lengths
        self._cut_roles(self.max_tokens)

    def role(self, options: RoleOptions) -> Role:
        if options.role not in (None, *get_args(Role)):
            raise AmxError(f"The role must be query or document, not {options.role!r}")
        return options.role or _ROLES_OF_PROMPTS.get(options.prompt_name, self.USUAL_ROLE)

    def encode(
        self, inputs: Iterable[Input], options: RoleOptionsT, query: LastQuery | None = None
    ) -> list[Encoded]:
        role, prompt = self.role(options), Prompt(options.instruction, options.prompt_name)
        if role != "text":
            prompt = prompt_for(role, self.manifest, *prompt)
        return self._encoders[role].encode(inputs, *prompt)

    def cut_at(self, options: RoleOptionsT) -> int:
        return self._limits[self.role(options)]

    def cutting_at(self, max_tokens: int, side: Side) -> Self:
        other = super().cutting_at(max_tokens, side)
        other._cut_roles(max_tokens)
        return other

    def _cut_roles(self, max_tokens: int) -> None:
        """A caller who lowers `max_tokens` cuts every role there. Raising it is for documents."""
        lengths = self._lengths
        if max_tokens < self.model.manifest.max_tokens:
            lengths = {role: min(length, max_tokens) for role, length in lengths.items()}
        self._limits: dict[Role, int] = dict.fromkeys(get_args(Role), max_tokens) | lengths
        self._encoders = {
            role: self.encoder.varied(max_tokens=limit, chat_variables=self._chat_variables(role))
            for role, limit in self._limits.items()
        }

    def _chat_variables(self, role: Role) -> dict[str, object]:
        """sentence-transformers tells a chat template the role, as `task`."""
        return ({} if role == "text" else {"task": role}) | self.manifest.chat_variables
