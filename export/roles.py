"""What the exports of sparse and multi-vector models share: queries differ from documents."""

from dataclasses import asdict, replace
from typing import get_args

from pydantic import PositiveInt

from onnxruntime_ep_amx.export.metadata.source_model import Settings
from onnxruntime_ep_amx.export.task import TaskExport
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.retrieval import Role, RoleSettings


class RoleExport(TaskExport):
    settings: RoleSettings  # `read_head` leaves them here.

    def refuse_options(self) -> None:
        options = self.options
        if options.labels or options.label_names or options.problem_type or options.template:
            raise AmxError("This embedder takes no labels, problem type or template")

    def role_lengths(self) -> dict[Role, int | None]:
        """Where the checkpoint cuts each, if not at its usual length."""
        return self.stated_lengths(self.st.transformer) if self.st else {}

    def stated_lengths(self, transformer: Settings) -> dict[Role, int | None]:
        if self.st and self.st.call_length:  # It counts for every text.
            return {}
        roles: list[Role] = ["query", "document"]
        return {role: transformer.get(f"{role}_length", PositiveInt) for role in roles}

    def longest(self, role: Role) -> int:
        return self.manifest.token_limit or self.model.token_limit

    def read_prompt(self) -> None:
        super().read_prompt()
        self.record(prompts={"query": "", "document": "", **self.manifest.prompts})

    def read_length(self) -> None:
        """`max_tokens` is that of documents. If the user lowers it, it cuts the others too."""
        super().read_length()
        usual, stated = self.manifest.max_tokens, self.role_lengths()
        lengths = {it: min(stated.get(it) or usual, self.longest(it)) for it in get_args(Role)}
        if self.options.max_tokens:
            lengths = {role: min(length, usual) for role, length in lengths.items()}
            lengths["document"] = usual
        self.record(max_tokens=lengths["document"])
        others = {role: it for role, it in lengths.items() if it != lengths["document"]}
        self.settings = replace(self.settings, lengths=others)
        self.record(settings=asdict(self.settings))

    def describe_length(self) -> str:
        length = self.settings.lengths.get("query")
        return super().describe_length() + (f". Queries: {length:,} tokens" if length else "")
