"""An `ort.InferenceSession` that opens its model in the fastest way that works."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime as ort

from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.running.forking import make_fork_safe
from onnxruntime_ep_amx.running.provider import PROVIDER, attach
from onnxruntime_ep_amx.running.runtime import get_library_path
from onnxruntime_ep_amx.running.sessions import log_notices, warn_once
from onnxruntime_ep_amx.stored.checksums import check_weights
from onnxruntime_ep_amx.stored.folder import MODEL_FILE, READOUT_FILE

from .empty_cache import EmptyCacheRuns
from .entries import fused_graph
from .fallback import Fallback, RecordingBinding
from .options import (
    CPU,
    Providers,
    check_replaceable,
    check_weights_kept,
    copy_of,
    other_devices,
    our_options,
    silence,
)
from .original import Original

Stock = ort.InferenceSession

_ERROR, _FATAL = 3, 4  # ONNX Runtime's log severities.


class InferenceSession(ort.InferenceSession):  # type: ignore[misc]
    """Takes what `onnxruntime.InferenceSession` takes, and is one.

    A transformer is fused, once, into the cache. Another graph runs on AmxExecutionProvider or on
    stock ONNX Runtime, with a warning that says which and why. See docs/integration.md.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: ort.SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        make_fork_safe(self)
        # Private names are mangled, as `accelerate` mixes this class into other libraries' own.
        self.__given = (path_or_bytes, sess_options, kwargs)
        self.__fallback: Fallback | None = None
        self.__empty_cache: EmptyCacheRuns | None = None
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        name = os.fsdecode(path_or_bytes) if is_path else "A model given as bytes"
        if is_path and Path(name).name in (MODEL_FILE, READOUT_FILE):
            check_weights(Path(name).parent)  # Stock ONNX Runtime would run damaged ones.
        reason = None
        try:
            if not other_devices(providers):
                self.__provider_options = our_options(providers, provider_options)
                self.__open_faster(name)
                # Optimum saves a model by copying this file.
                self._model_path = name if is_path else None
                self._model_bytes = None if is_path else path_or_bytes
                return
        except Exception as error:  # Whatever went wrong, stock ONNX Runtime has the last word.
            reason = str(error)
        super().__init__(path_or_bytes, sess_options, providers, provider_options, **kwargs)
        if reason is not None:
            warn_once(f"{name} runs on stock ONNX Runtime: {reason}")

    def __open_faster(self, name: str) -> None:
        model, options, keywords = self.__given
        check_replaceable(options, keywords)
        original = Original(model)
        check_weights_kept(options, original.outline.initializers)
        log_notices()
        if original.outline.is_fused:
            self.__open_fused(model)
            if original.outline.lacks_padding:
                folder = original.path.parent if original.path else "FOLDER"
                warn_once(
                    f"{name} is from an earlier `optimize`, and gives zeros where the mask is 0. "
                    "A caller that reads those places, as ColBERT and question answering do, gets "
                    f"wrong results. To mend it, run `ort-amx optimize ORIGINAL -o {folder}`."
                )
            return
        try:
            graph = fused_graph(original, name)
            if original.outline.has_cache:
                self.__open_both(graph, name)
            else:
                self.__open_fused(graph)
                self.__fallback = Fallback(name, original, copy_of(options))
                log.info(f"{name} runs fused.")
            return
        except Exception as error:
            reason = str(error)
        if self.__open_on_provider(reason):
            warn_once(f"{name} runs on {PROVIDER}, unfused: {reason}")
        else:
            warn_once(
                f"{name} runs on stock ONNX Runtime, as {PROVIDER} would be no faster. "
                f"It is not fused: {reason}"
            )

    def __open_fused(self, model: str | bytes | os.PathLike[str]) -> None:
        super().__init__(model, **self.__fused_settings())

    def __open_both(self, graph: Path, name: str) -> None:
        """This session is the original's, so that whatever touches its cache is as without us."""
        model, options, keywords = self.__given
        fused = Stock(graph, **self.__fused_settings())
        make_fork_safe(fused)
        super().__init__(model, copy_of(options), [CPU], **keywords)
        self.__empty_cache = EmptyCacheRuns(name, fused, self)
        log.info(f"{name} runs fused where its key-value cache is empty, and is not read.")

    def __fused_settings(self) -> dict[str, Any]:
        _, given, keywords = self.__given
        options = copy_of(given)
        options.enable_mem_pattern = False  # Our shapes depend on the data, not only on its shape.
        silence(options, _FATAL)  # A refused run is no error yet, and a real one is raised.
        providers = None
        if self.__provider_options or (given and given.has_providers()):
            attach(options, self.__provider_options)
        else:  # As fast, and the process is left without a provider that nobody asked for.
            options.register_custom_ops_library(get_library_path())
            providers = [CPU]
        return keywords | {
            "sess_options": options,
            "providers": providers,
            "enable_fallback": False,
        }

    def __open_on_provider(self, reason: str) -> bool:
        """Whether the provider took any node. If it took none, this is a stock session."""
        model, given, keywords = self.__given
        options = copy_of(given)
        silence(options, _ERROR)  # The provider would give a notice of its own.
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        try:
            attach(options, self.__provider_options)
            super().__init__(model, options, **keywords | {"enable_fallback": False})
        except Exception as error:
            raise AmxError(f"{reason}, and {PROVIDER} cannot open it ({error})") from error
        return any(part.ep_name == PROVIDER for part in self.get_provider_graph_assignment_info())

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
    ) -> None:
        model, options, keywords = self.__given
        InferenceSession.__init__(self, model, options, providers, provider_options, **keywords)

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        if self.__empty_cache:
            original = partial(Stock.run, self)
            return self.__empty_cache.run(original, output_names, input_feed, run_options)
        return self.__run(
            lambda s: Stock.run(s, output_names, input_feed, run_options), run_options
        )

    def run_with_ort_values(
        self, output_names: Any, input_dict_ort_values: Any, run_options: Any = None
    ) -> Any:
        arguments = (output_names, input_dict_ort_values, run_options)
        return self.__run(lambda s: Stock.run_with_ort_values(s, *arguments), run_options)

    def run_with_ortvaluevector(self, run_options: Any, *arguments: Any, **keywords: Any) -> None:
        run = Stock.run_with_ortvaluevector
        self.__run(lambda s: run(s, run_options, *arguments, **keywords), run_options)

    def io_binding(self) -> ort.IOBinding:
        return RecordingBinding(self)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        def run(session: ort.InferenceSession) -> None:
            Stock.run_with_iobinding(session, iobinding, run_options)

        if isinstance(iobinding, RecordingBinding):
            self.__run(run, run_options, partial(iobinding.run_on, run_options=run_options))
        else:
            run(self)

    def run_async(
        self,
        output_names: Any,
        input_feed: Any,
        callback: Any,
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        # `finish` must not refer to `self`: a session cannot be freed by one of its own threads.
        fallback = self.__fallback

        def finish(outputs: Any, data: Any, error: str) -> None:
            if error and fallback and not _is_terminated(run_options):
                try:
                    outputs = fallback.run(
                        lambda s: s.run(output_names, input_feed, run_options), error
                    )
                    error = ""
                except Exception as failure:
                    error = str(failure)
            callback(outputs, data, error)

        super().run_async(output_names, input_feed, finish, user_data, run_options)

    def __run(
        self,
        call: Callable[[ort.InferenceSession], Any],
        run_options: ort.RunOptions | None,
        on_original: Callable[[ort.InferenceSession], Any] | None = None,
    ) -> Any:
        try:
            return call(self)
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            if self.__fallback is None or _is_terminated(run_options):
                raise
            refusal = str(error)
        return self.__fallback.run(on_original or call, refusal)


def _is_terminated(run_options: ort.RunOptions | None) -> bool:
    return run_options is not None and run_options.terminate
