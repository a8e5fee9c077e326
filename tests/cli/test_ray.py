"""On a Ray instance of this module's own, which listens on the loopback interface only."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import onnxruntime_ep_amx as amx
from tests.serving.servers import Client
from tests.support.generating import language_model  # noqa: F401
from tests.support.pages import snippets

TEXTS = [f"the movie {index} was good" for index in range(40)]


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))  # Ray keeps files there.
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Despite its name: loopback only.
        import ray

        # Even with the dashboard and usage statistics off, this server asks cloud providers'
        # metadata addresses where it runs. Nothing here needs it.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        ray.init(
            "local",
            num_cpus=2,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=100 << 20,
            _node_ip_address="127.0.0.1",
        )
        yield ray
        ray.shutdown()


def test_the_api_pages_example(ray, exported, tmp_path):
    folder, file = exported("classifier").folder, tmp_path / "reviews.parquet"
    pq.write_table(pa.table({"review": TEXTS}), file)
    _, code = snippets("docs/api.md")[-1]
    here = {"/models/classifier": folder, file.name: file, "size=8": "size=1", "cpus=2": "cpus=1"}
    for theirs, ours in here.items():
        code = code.replace(theirs, str(ours))
    names = {"amx": amx}
    exec(code, names)
    found = {row["review"]: (row["label"], row["score"]) for row in names["labelled"].take_all()}
    expected = amx.Classifier(folder).predict(TEXTS)
    assert [found[text] for text in TEXTS] == [(each.label, each.score) for each in expected]


@pytest.mark.parametrize(
    ("task", "name", "column", "expected"),
    [
        (amx.Reranker, "reranker", "score", lambda it: it.score("why", TEXTS)),
        (amx.Embedder, "embedder", "embedding", lambda it: it.encode(TEXTS)),
    ],
)
def test_the_other_classes_are_ray_data_actors(ray, exported, task, name, column, expected):
    folder = exported(name).folder
    items = [
        {"n": n, "text": text, "query": "why", "document": text} for n, text in enumerate(TEXTS)
    ]
    scored = ray.data.from_items(items, override_num_blocks=2).map_batches(
        task, fn_constructor_args=[folder], compute=ray.data.ActorPoolStrategy(size=1), num_cpus=1
    )
    rows = sorted(scored.take_all(), key=lambda row: row["n"])
    assert np.array_equal([row[column] for row in rows], expected(task(folder)))


def test_a_generators_job_is_the_same_on_ray(ray, cli, language_model, monkeypatch):  # noqa: F811
    for name in "init", "shutdown":  # The job takes this module's instance, and leaves it running.
        monkeypatch.setattr(ray, name, lambda *_, **__: None)
    Path("in.txt").write_text("\n".join([*TEXTS, "no " * 1100]))
    schema = '{"type": "object", "properties": {"a": {"enum": [1, 2, 3]}}, "required": ["a"]}'
    job = "generate", language_model().folder, "--input", "in.txt", "--schema", schema
    assert cli(*job, "--ray", "auto").out == cli(*job).out


def test_workers_keep_to_their_share_and_map_the_same_weights(ray, exported):
    folder = exported("classifier").folder

    @ray.remote(num_cpus=1)
    class Worker:
        def look(self):
            classifier = amx.Classifier(folder)
            classifier.predict(["good"])
            options = classifier._model._session.get_session_options()
            return options.intra_op_num_threads, Path("/proc/self/maps").read_text()

    workers = [Worker.remote() for _ in range(2)]
    for threads, maps in ray.get([worker.look.remote() for worker in workers]):
        assert threads == 1
        assert str(folder / "model.onnx_data") in maps


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_the_server_is_a_ray_serve_deployment(ray, exported):
    from ray import serve

    folder = exported("embedder").folder

    def build():
        from ray.serve._private import replica

        # A replica would take other deployments' calls on every interface.
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")
        return amx.create_app(folder)

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    try:
        deployment = serve.deployment(
            serve.ingress(build)(), max_ongoing_requests=256, ray_actor_options={"num_cpus": 1}
        )
        serve.run(deployment.bind())
        vectors = np.float32(Client(port).post("/embed", inputs=TEXTS))
        assert np.array_equal(vectors, amx.Embedder(folder).encode(TEXTS))
        assert all(address.is_loopback for address in listening_addresses())
    finally:
        serve.shutdown()


def listening_addresses():
    ours = {process.pid for process in psutil.Process().children(recursive=True)}
    for each in psutil.net_connections("tcp"):
        if each.pid in ours and each.status == psutil.CONN_LISTEN:
            yield ip_address(each.laddr.ip.removeprefix("::ffff:"))


def test_a_job_survives_a_killed_worker(ray, exported, classify):
    Path("in.txt").write_text("".join(f"{index} {'good ' * 60}\n" for index in range(3000)))
    classify("--input", "in.txt", "-o", "here.csv")
    program = Path(sys.executable).with_name("ort-amx")
    flags = ["--input", "in.txt", "-o", "ray.csv", "--ray", ray.get_runtime_context().gcs_address]
    with subprocess.Popen([program, "classify", exported("classifier").folder, *flags]) as job:
        while not (worker := busy_worker()):
            assert job.poll() is None, "the job ended before a worker could be killed"
            time.sleep(0.02)
        os.kill(worker, signal.SIGKILL)
    assert job.returncode == 0
    assert Path("ray.csv").read_text() == Path("here.csv").read_text()


def busy_worker():
    """One of this instance's workers, which Ray names after the task that it is running."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if "".join(process.cmdline()).startswith("ray::_score"):
                return process.pid
    return None
