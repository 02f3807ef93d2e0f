"""The commands of the README and the manual, as they stand there.

Only hosts, paths and the amount of work are changed, and the binaries that are being tested stand in for
cargo's. The pages on streams show what their commands print, and are run in `real/streams.rs`.
"""

# Blocks are taken as parameters' defaults, so that all are known whichever tests run.
# ruff: noqa: B008

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import PATIENCE_SECONDS, dunlin, eventually

REPOSITORY = Path(__file__).parents[3]
PAGES = {it.stem: it.read_text() for it in [REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md")]}
ACCESS_LOG = b"".join(
    b'10.0.0.9 - - [02/Mar/2026:09:30:00 +0000] "GET /%d HTTP/1.1" %d 12 "-" "curl"\n' % (it, it)
    for it in (200, 200, 503)
)
TAKEN = set()


def block(page, words):
    """The one block of that page that has these words."""
    [text] = [it for it in re.findall(r"^```\w+\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL) if words in it]
    TAKEN.add(text)
    return text


def changed(text, changes):
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, str(new))
    return text


class Shell:
    """A new user's, in a folder that looks like the checkout."""

    def __init__(self, home):
        self.home = home
        (home / "node").symlink_to(REPOSITORY / "node")
        (home / "nginx").mkdir()
        (home / "nginx/access.log").write_bytes(ACCESS_LOG)
        folders = [Path(os.environ["DUNLIN_BIN"]).parent, Path(sys.executable).parent, os.environ["PATH"]]
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
        self.env.update(HOME=str(home), TMPDIR=str(home), PATH=os.pathsep.join(map(str, folders)))

    def start(self, commands):
        command = ["bash", "-ec", commands]
        return subprocess.Popen(command, cwd=self.home, env=self.env, stdout=subprocess.PIPE, start_new_session=True)

    @contextlib.contextmanager
    def running(self, commands):
        process = self.start(commands)
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGINT)
            process.wait(PATIENCE_SECONDS)

    def run(self, commands):
        with self.running(commands) as process:
            printed = process.communicate(timeout=5 * PATIENCE_SECONDS)[0].decode()
        assert process.returncode == 0, printed
        return printed

    def use(self, swarm):
        self.env.update(DUNLIN_SWARM=str(swarm.folder), NODE=swarm.nodes[0]["http"])
        self.env.update(ACCESS_KEY=swarm.key.access_key, SECRET_KEY=swarm.key.secret_key)


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


@pytest.fixture(scope="module")
def swarm(start_for_all):
    return start_for_all()


def with_key(text):
    return changed(text, {"_ID=…": "_ID=$ACCESS_KEY", "_KEY=…": "_KEY=$SECRET_KEY"})


def test_the_main_job(shell, commands=block("README", "cargo run"), script=block("README", "LogExtractor")):
    assert script in (REPOSITORY / "node/examples/qcount.scope").read_text()
    counts = re.findall(r"\b\d{4,}\b", shell.run(changed(commands, {"cargo run --bin dunlin --": "dunlin"})))
    assert counts and counts == sorted(counts, key=int, reverse=True)


def test_ci_runs_the_tests_as_the_readme_does(commands=block("README", "cargo test")):
    assert commands.strip() in (REPOSITORY / ".ci/run").read_text()


def test_the_current_folder(shell, commands=block("README", "cargo install")):
    assert re.search(r"/s\W+2786", shell.run(changed(commands, {"cargo install --locked --path node": ""})))


def test_a_swarm_of_real_processes(shell, commands=block("README", "swarm up")):
    try:
        printed = shell.run(commands)
    finally:
        shell.run("dunlin swarm down")
    assert re.search(r"\b200\b.*\d{3,}", printed), printed


def test_completions_and_man_pages(shell, commands=block("commands", "dunlin man")):
    shell.run(commands)
    assert "_dunlin" in shell.run("source .local/share/bash-completion/completions/dunlin; complete -p dunlin")
    assert "if\\-absent" in (shell.home / ".local/share/man/man1/dunlin-put.1").read_text()


def test_shipping_a_log(shell, swarm, commands=block("commands", "--follow")):
    shell.use(swarm)
    with shell.running(changed(commands, {"/var/log/": ""})):
        shipped = ["--swarm", swarm.folder, "cat", "/logs/web1.log"]
        eventually("the log is shipped", lambda: dunlin(*shipped).stdout == ACCESS_LOG)


def test_keys(shell, swarm, commands=block("clients", "keys create")):
    shell.use(swarm)
    assert "analyst" in shell.run(commands)


def test_http_and_flight(shell, swarm, commands=block("clients", "curl"), program=block("clients", "dbapi")):
    shell.use(swarm)
    assert shell.run("cd nginx\n" + commands).endswith("level\nwarn\n")
    names = {"url": swarm.nodes[0]["flight"], **vars(swarm.key)}
    exec(program, names)  # noqa: S102
    assert names["table"].to_pylist() == [{"path": "/503", "bytes": 12}]


def test_s3(shell, start, commands=block("s3", "aws s3")):
    swarm = start(nodes=1)
    shell.use(swarm)
    printed = shell.run(changed(with_key(commands), {"http://127.0.0.1:7481": swarm.nodes[0]["s3"], "/var/log/": ""}))
    assert re.search(r"\b200\W+2\b", printed) and re.search(r"\b503\W+1\b", printed), printed


def test_deploying(
    shell,
    founding=block("operations", "--init"),
    config=block("operations", "secret_file"),
    unit=block("operations", "ExecStart"),
    gateways=block("operations", "tls_cert"),
):
    def on_host(number, text):
        text = re.sub(r"/(var/lib|etc)/dunlin", rf"{shell.home}/{number}/\1", text)
        return text.replace("0.0.0.0:", "10.0.0.2:").replace("10.0.0.", "127.0.78.").replace("/usr/local/bin/", "")

    def has_nodes(count):
        secret = shell.home / "1/var/lib/node/secret"
        status = dunlin("--connect", "127.0.78.1:7400", "--secret-file", secret, "status", "--json").stdout
        return len(json.loads(status or "{}").get("nodes", [])) == count

    with shell.running(on_host(1, changed(founding, {"sudo -u dunlin": "exec"}))):
        eventually("the swarm is founded", lambda: has_nodes(1))
        shell.run(
            "mkdir -p 2/etc; cp 1/var/lib/node/secret 2/etc; cd 2/etc; openssl req -x509 -newkey rsa:2048 -nodes"
            " -subj /CN=node -addext subjectAltName=IP:127.0.78.2 -keyout key.pem -out chain.pem"
        )
        (shell.home / "2/etc/node.toml").write_text(on_host(2, config + gateways))
        with shell.running(on_host(2, "exec " + re.search("ExecStart=(.*)", unit)[1])):
            eventually("the second node has joined", lambda: has_nodes(2))
            shell.run("curl -fsS --retry 60 --retry-all-errors --cacert 2/etc/chain.pem https://127.0.78.2:7480/ready")


def test_a_fault_run(shell, commands=block("README", "dunlin-chaos run"), again=block("testing", "dunlin-chaos run")):
    command = changed(commands, {"cargo build && target/debug/": ""})
    assert command == changed(again, {"cargo build --release && target/release/": ""})
    shell.run(command.strip() + " --duration 3s")
    assert (shell.home / "dunlin-chaos-report/report.html").exists()


def test_the_simulator(shell, commands=block("testing", "dunlin-chaos sim")):
    shell.run(changed(commands, {"target/release/": "", "0..1000": "0..2"}))


def test_benchmarks(shell, swarm, own=block("performance", "bench put"), yours=block("performance", "--endpoint")):
    shell.use(swarm)
    urls = {f"http://10.0.0.{it + 1}:7481": swarm.nodes[it]["s3"] for it in range(2)}
    put = changed(own.splitlines()[-1], {"target/release/": ""}) + " --count 16"
    for commands in [put, changed(with_key(yours), urls)]:
        printed = shell.run(commands.strip() + " --rounds 1 --alone --json")
        assert json.loads(printed)["comparisons"][0]["entries"][0]["median"] > 0


def test_no_command_is_left_out():
    pages = "".join(text for name, text in PAGES.items() if name not in ("streams", "overload"))
    assert set(re.findall(r"^```(?:sh|python|toml|ini)\n(.*?)^```", pages, re.MULTILINE | re.DOTALL)) <= TAKEN


def test_every_link_leads_somewhere():
    for page in [REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings], page.name
