"""The servers that are timed: each one's settings, and its process."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryFile

import psutil

from bench.harness.machine import THREADS, has_bf16, status_bytes
from bench.harness.processes import die_with_parent
from bench.server.clients import MODEL_NAME
from bench.server.models import Embedders

OURS = "Ours"
CLIENTS = 16
_START_SECONDS = 600


@dataclass(frozen=True)
class Setting:
    """One way to run a program. Each takes --host and --port."""

    program: str
    name: str
    command: Sequence[object]
    environment: Mapping[str, str] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return f"{self.program}, {self.name}" if self.name else self.program


def ours(models: Embedders) -> Setting:
    return ours_of(models.our_graph().parent)


def ours_of(model: Path | str) -> Setting:
    program = Path(sys.executable).with_name("ort-amx")
    return Setting(OURS, "", [program, "serve", f"{MODEL_NAME}={model}", "--threads", THREADS])


def infinity(models: Embedders, program: Path) -> Iterator[Setting]:
    command = [program, "v2", "--model-id", models.older_checkpoint(), "--url-prefix", "/v1"]
    command += ["--served-model-name", MODEL_NAME, "--device", "cpu", "--engine", "torch"]
    command += ["--no-model-warmup", "--no-bettertransformer", "--log-level", "error"]
    environment = {
        "DO_NOT_TRACK": "1",
        "INFINITY_ANONYMOUS_USAGE_STATS": "0",
        "INFINITY_HOME": str(models.cache / "infinity"),
        "OMP_NUM_THREADS": str(THREADS),
    }
    dtype = "bfloat16" if has_bf16() else "float32"
    yield Setting("infinity", dtype, [*command, "--dtype", dtype], environment)


def gguf_kind() -> str:
    return "bf16" if has_bf16() else "f16"


def llama_cpp(models: Embedders, program: Path, source: Path) -> Iterator[Setting]:
    """A slot for each client, and one cache for all, without which a batch needs equal lengths."""
    command: list[object] = [program, "--embeddings", "--log-disable"]
    command += ["--pooling", models.pooling, "--threads", THREADS]
    command += ["--parallel", CLIENTS, "--kv-unified", "--ctx-size", 2048, "--cache-ram", 0]
    command += ["--flash-attn", "off"]
    for kind in (gguf_kind(), "f32"):  # A build that leaves its GEMMs to BLAS prefers the second.
        yield Setting("llama.cpp", kind, [*command, "--model", models.gguf(source, kind)])


class Server:
    """Stopped between its turns, so that its threads may spin and take no time from the others."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port: int = free.getsockname()[1]
        self._log = TemporaryFile()  # noqa: SIM115
        self._process = psutil.Popen(
            [*map(str, setting.command), "--host", "127.0.0.1", "--port", str(self.port)],
            env={**os.environ, **setting.environment},
            stdout=self._log,
            stderr=subprocess.STDOUT,
            preexec_fn=die_with_parent,
        )

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not self._is_healthy():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self._log.seek(0)
                log = self._log.read().decode()
                raise SystemExit(f"{self.setting.title} did not start:\n{log}")
            time.sleep(0.1)
        self._process.send_signal(signal.SIGSTOP)

    @contextmanager
    def turn(self) -> Iterator[int]:
        self._process.send_signal(signal.SIGCONT)
        yield self.port
        self._process.send_signal(signal.SIGSTOP)

    def cpu_seconds(self) -> float:
        times = self._process.cpu_times()
        return float(times.user + times.system)

    def resident_bytes(self) -> int:
        return int(self._process.memory_info().rss)

    def status_bytes(self, name: str) -> int:
        """One of the kernel's figures, such as RssAnon, or VmHWM for the peak."""
        return status_bytes(name, self._process.pid)

    def open_files(self) -> int:
        return int(self._process.num_fds())

    def forget_peak(self) -> None:
        Path(f"/proc/{self._process.pid}/clear_refs").write_text("5")

    def close(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._process.kill()
        self._process.wait()
        self._log.close()

    def _is_healthy(self) -> bool:
        with suppress(OSError), closing(HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        return False
