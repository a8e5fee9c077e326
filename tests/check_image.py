"""Follows the Dockerfile without Docker, and serves from the result as a container would.

python tests/check_image.py [WHEEL]

A wheel spares the compilation. The server runs as the first process of namespaces with no
network, and not as root. This machine stands in for the base image and its compiler.
"""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path

ROOT = Path(__file__).parents[1]
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
NOT_RUN = ("apt-get", "tiktoken")  # One changes this machine, and the other calls on OpenAI.


def stages(scratch):
    """Each stage's instructions, with the image's folders moved into `scratch`."""
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
    text = re.sub(r"(?<![\w/])/(?=opt/|src\b|run/)", f"{scratch}/", text)
    for stage in re.split(r"^FROM .*", text, flags=re.MULTILINE)[1:]:
        yield re.findall(r"^([A-Z]+) (.*)", stage, flags=re.MULTILINE)


def assign(environment, assignments):
    for name, _, value in (each.partition("=") for each in shlex.split(assignments)):
        environment[name] = value.replace("$PATH", environment["PATH"])


def build(scratch, wheel):
    (scratch / "bin").mkdir()
    # Unlike one in a home folder, the system's can be read by any user.
    (scratch / "bin/python").symlink_to(shutil.which("python3", path=SYSTEM_PATH))
    environment = os.environ | {"PATH": f"{scratch}/bin:{SYSTEM_PATH}"}
    source = scratch / "src"
    *building, _ = stages(scratch)
    for verb, rest in (instruction for stage in building for instruction in stage):
        if verb in ("ENV", "ARG"):
            assign(environment, rest)
        elif verb == "COPY":
            assert rest == f". {source}"
            source.mkdir()
            wanted = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
            subprocess.run(["cp", "-r", *wanted, source], cwd=ROOT, check=True)
        elif not any(word in rest for word in NOT_RUN):
            command = re.sub(r"^--mount=\S+", "", rest).replace(str(source), str(wheel or source))
            subprocess.run(command, shell=True, env=environment, cwd=scratch, check=True)
    shutil.rmtree(source)


def serve(scratch):
    *_, last = stages(scratch)
    image, environment = dict(last), {"PATH": SYSTEM_PATH, "HOME": "/nonexistent"}
    assign(environment, image["ENV"])
    copied = [Path(rest.split()[1]) for verb, rest in last if verb == "COPY"]
    assert set(copied) == set((scratch / "opt").iterdir())
    assert not list(scratch.glob("opt/**/site-packages/torch")), "torch came too"

    user, group = image["USER"].split(":")
    as_user = ["setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups"]
    if Path("/proc/self/uid_map").read_text().split()[1] != "0":
        as_user = []  # We are root in name only.
    check = [*as_user, *json.loads(image["HEALTHCHECK"].partition("CMD")[2])]

    def is_healthy():
        return not subprocess.run(check, env=environment, capture_output=True).returncode

    subprocess.run(["ip", "link", "set", "lo", "up"], env=environment, check=True)
    assert not is_healthy()
    command = ["unshare", "--pid", "--kill-child", *as_user, *json.loads(image["ENTRYPOINT"])]
    with subprocess.Popen(command, env=environment, cwd="/") as container:
        try:
            deadline = time.monotonic() + 120
            while not is_healthy():
                assert container.poll() is None and time.monotonic() < deadline
                time.sleep(0.5)
            texts = ["Why is the sky blue?", "Air makes the sky blue.", "Cats purr."]
            connection = HTTPConnection("127.0.0.1", int(image["EXPOSE"]))
            connection.request("POST", "/embed", json.dumps({"inputs": texts}))
            question, *answers = json.load(connection.getresponse())
            near, far = (sum(map(float.__mul__, question, each)) for each in answers)
            assert near > 0.7 > 0.3 > far

            server = int(Path(f"/proc/{container.pid}/task/{container.pid}/children").read_text())
            assert not as_user or Path(f"/proc/{server}").stat().st_uid == int(user) != 0
            os.kill(server, signal.SIGTERM)
            assert container.wait(30) == 0
        finally:
            container.kill()
    print("It served offline, and ended on SIGTERM.")


def main():
    if sys.argv[1:2] == ["--serve"]:
        serve(Path(sys.argv[2]))
        return
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch).chmod(0o755)
        build(Path(scratch), Path(sys.argv[1]).resolve() if sys.argv[1:] else None)
        offline = ["unshare", "--net", *["--map-root-user"] * bool(os.getuid())]
        subprocess.run([*offline, sys.executable, __file__, "--serve", scratch], check=True)


if __name__ == "__main__":
    main()
