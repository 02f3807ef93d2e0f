"""Every folder that a release has written opens whole.

With KEEP_AS=node/tests/released/NAME.tar.xz, what this build writes is kept there. `read` must go on
holding for all of them, so what a later release adds to `write` needs a check of its own.
"""

import contextlib
import fcntl
import json
import os
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest

from harness import Key, body_of, dunlin, eventually, noise, refused, s3_client

REPOSITORY = Path(__file__).parents[3]
RELEASED = sorted((REPOSITORY / "node/tests/released").glob("*.tar.xz"))
# A folder remembers its address.
HOSTS = [f"127.0.77.{n}" for n in (1, 2, 3)]
NEVER_ENDING = ["id_retention", "job_retention", "upload_retention", "evict_after"]
LINES = b"".join(b"%d,%d\n" % (n, n % 7) for n in range(30_000))

TABLES = """
CREATE DATASET numbers FROM "/files/numbers.csv";
CREATE DATAFRAME sums PARTITION BY (rest) AS SELECT rest, SUM(n) AS total FROM numbers GROUP BY rest;
CREATE MUTABLE DATAFRAME accounts (id BIGINT PRIMARY KEY, balance DECIMAL(9, 2) NOT NULL DEFAULT 0, tags VARCHAR[]);
INSERT INTO accounts SELECT n, rest, ['a'] FROM numbers WHERE n < 9000;
UPDATE accounts SET balance = 99.5 WHERE id = 1;
DELETE FROM accounts WHERE id = 2;
ALTER DATAFRAME accounts ADD COLUMN currency VARCHAR DEFAULT 'EUR';
CREATE STREAM ticks (time TIMESTAMP, id BIGINT, account BIGINT, price DOUBLE) TIME time KEY id;
#LUA
function twice(price) return 2 * price end
#ENDLUA
CREATE FUNCTION twice(double) RETURNS double USING LUA;
"""
QUERIES = {
    "bars": "SELECT account, window_start, AVG(price) AS mean, MIN(twice(price)) AS low, COUNT(DISTINCT price) AS prices"
    " FROM TUMBLE(ticks, INTERVAL '1 minute') GROUP BY account, window_start",
    "visits": "SELECT account, window_start, COUNT(*) AS n FROM SESSION(ticks, INTERVAL '5 seconds') GROUP BY 1, 2",
    "owed": "SELECT t.id, balance FROM ticks t JOIN accounts a ON a.id = account WHERE price > 90",
}


class Nodes:
    def __init__(self, folder):
        self.folder, self.processes = folder, {}

    def start(self, number, *flags):
        host = HOSTS[number]
        listen = ["--listen", f"{host}:17400", "--s3", f"{host}:17481", "--http", "off", "--flight", "off"]
        command = [os.environ["DUNLIN_BIN"], "node", "--dir", self.folder / f"n{number}", *listen, *flags]
        self.processes[number] = subprocess.Popen(command)

    def kill(self, number):
        self.processes[number].kill()
        self.processes.pop(number).wait()

    def attempt(self, *args, feed=b""):
        return dunlin("--connect", f"{HOSTS[0]}:17400", "--secret-file", self.folder / "n0/secret", *args, input=feed)

    def run(self, *args, feed=b""):
        ran = self.attempt(*args, feed=feed)
        assert ran.returncode == 0, ran.stderr.decode()
        return ran.stdout

    def json(self, *args, feed=b""):
        return json.loads(self.run(*args, "--json", feed=feed))

    def rows(self, script):
        return sorted(self.run("sql", script, "--format", "csv").decode().splitlines()[1:])

    def wait_for(self, count):
        def is_up():
            status = json.loads(self.attempt("status", "--json").stdout or "{}")
            return status.get("healthy") and len(status["nodes"]) == count

        eventually(f"{count} nodes are up", is_up)

    def s3(self, key):
        return s3_client(f"http://{HOSTS[0]}:17481", key)

    def push(self, *events):
        self.run("stream", "push", "ticks", feed="\n".join(map(json.dumps, events)).encode())

    def settle(self):
        unsettled = "SELECT name FROM catalog.queries WHERE state <> 'running' OR backlog > 0 OR tentative"
        eventually("the queries have caught up", lambda: not self.rows(unsettled))


@contextlib.contextmanager
def nodes_in(folder):
    nodes = Nodes(folder)
    with open(Path(tempfile.gettempdir()) / f"dunlin-released-{os.getuid()}.lock", "w") as addresses:
        fcntl.flock(addresses, fcntl.LOCK_EX)
        try:
            yield nodes
        finally:
            for number in list(nodes.processes):
                nodes.kill(number)


def tick(n, **more):
    time = f"2026-03-02 09:{n // 60 % 60:02}:{n % 60:02}"
    return {"time": time, "id": n, "account": n * n % 5, "price": n % 97, **more}


def write(nodes):
    nodes.start(0, "--init", "--set=extent_size=128KiB", *(f"--set={it}=36500d" for it in NEVER_ENDING))
    nodes.wait_for(1)
    for number in (1, 2):
        nodes.start(number, "--join", f"{HOSTS[0]}:17400", "--secret-file", nodes.folder / "n0/secret")
    nodes.wait_for(3)

    nodes.run("put", "-", "/files/numbers.csv", feed=b"n,rest\n" + LINES)
    nodes.run("put", "-", "/files/noise", "--ttl", "36500d", feed=noise("noise", 70_000))
    for n in range(40):
        nodes.run("append", "/files/log", "--id", n, feed=b"%02d\n" % n)
    nodes.run("trim", "/files/log", "--before", 3)
    nodes.run("put", "-", "/files/gone", feed=b"gone")
    nodes.run("rm", "/files/gone")
    nodes.run("seal", "/files/noise")

    notes = {"key": nodes.json("keys", "create", "all")}
    notes["reader"] = nodes.json("keys", "create", "reader", "--read-only", "--prefix", "/bucket")
    s3 = nodes.s3(Key(**notes["key"]))
    s3.create_bucket(Bucket="bucket")
    s3.put_object(Bucket="bucket", Key="a", Body=b"a", ContentType="text/x", Metadata={"by": "me"}, Tagging="k=v")
    notes["upload"] = s3.create_multipart_upload(Bucket="bucket", Key="parts")["UploadId"]
    s3.upload_part(Bucket="bucket", Key="parts", UploadId=notes["upload"], PartNumber=1, Body=b"part")

    nodes.run("sql", TABLES + "".join(f"CREATE QUERY {name} AS {sql};" for name, sql in QUERIES.items()))
    nodes.push(*map(tick, range(3000)), tick(5, _kind="replace", price=500), tick(6, _kind="delete"))
    nodes.settle()
    script = 'SELECT MAX(n) AS n FROM numbers; OUTPUT TO "/files/most.csv"; SELECT COUNT(*) AS n FROM numbers'
    notes["job"] = nodes.json("sql", script, "--detach")["id"]
    nodes.run("jobs", "wait", notes["job"])
    (nodes.folder / "notes.json").write_text(json.dumps(notes))

    nodes.wait_for(3)
    nodes.kill(1)
    nodes.kill(2)
    assert nodes.json("append", "/files/log", "--consistency", "available", feed=b"late\n")["deferred"]


def read(nodes):
    notes = json.loads((nodes.folder / "notes.json").read_text())
    ids = [json.loads((nodes.folder / f"n{number}/node.json").read_text())["id"] for number in range(3)]
    for number in range(3):
        nodes.start(number)
    nodes.wait_for(3)
    assert sorted(it["id"] for it in nodes.json("status")["nodes"]) == sorted(ids)
    assert nodes.json("settings")["extent_size"] == "128KiB"
    found = nodes.json("fsck", "--deep")
    assert (found["corrupt"], found["lost"]) == (0, 0)

    assert nodes.run("ls", "/files").split() == [b"/files/" + it for it in b"log most.csv noise numbers.csv".split()]
    assert nodes.run("cat", "/files/numbers.csv") == b"n,rest\n" + LINES
    assert nodes.run("cat", "/files/noise") == noise("noise", 70_000)
    sealed = nodes.json("stat", "/files/noise")
    assert sealed["sealed"] and sealed["expires"]
    log = b"".join(b"%02d\n" % n for n in range(1, 40)) + b"late\n"
    eventually("the deferred append has landed", lambda: nodes.run("cat", "/files/log") == log)
    assert nodes.json("append", "/files/log", "--id", 7, feed=b"07\n")["offset"] == 21

    s3, reader = nodes.s3(Key(**notes["key"])), nodes.s3(Key(**notes["reader"]))
    head = reader.head_object(Bucket="bucket", Key="a")
    assert (head["ContentType"], head["Metadata"]) == ("text/x", {"by": "me"})
    assert head["ETag"] == '"0cc175b9c0f1b6a831c399e269772661"'
    assert s3.get_object_tagging(Bucket="bucket", Key="a")["TagSet"] == [{"Key": "k", "Value": "v"}]
    with refused("AccessDenied"):
        reader.put_object(Bucket="bucket", Key="b", Body=b"")
    upload = {"Bucket": "bucket", "Key": "parts", "UploadId": notes["upload"]}
    parts = [{"PartNumber": 1, "ETag": s3.list_parts(**upload)["Parts"][0]["ETag"]}]
    s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts})
    assert body_of(s3, "bucket", "parts") == b"part"

    assert nodes.json("jobs", "show", notes["job"])["state"] == "succeeded"
    assert nodes.run("jobs", "wait", notes["job"], "--format", "csv") == b"n\n30000\n"
    assert nodes.run("cat", "/files/most.csv") == b"n\n29999\n"

    assert nodes.rows("SELECT rest, total FROM sums") == [f"{it},{sum(range(it, 30_000, 7))}" for it in range(7)]
    assert nodes.rows("SELECT COUNT(*) FROM accounts") == ["8999"]
    first = "SELECT id, balance, tags[1], currency FROM accounts WHERE id < 3"
    assert nodes.rows(first) == ["0,0.00,a,EUR", "1,99.50,a,EUR"]
    assert nodes.rows("SELECT COUNT(*) > 0 FROM catalog.triples WHERE relation = 'DerivedFrom'") == ["true"]

    # Queries go on from their state, and take back rows that the release had taken in.
    assert nodes.rows("SELECT COUNT(*), MAX(price) FROM ticks") == ["2999,500.0"]
    nodes.push(tick(0, _kind="delete"), tick(92, _kind="replace", price=1), tick(6, price=95))
    nodes.run("sql", "UPDATE accounts SET balance = 7 WHERE id = 4")
    for name, sql in QUERIES.items():
        batch = nodes.rows(TABLES[TABLES.index("#LUA") :] + sql)
        assert batch
        eventually(f"{name} has its batch answer", lambda: nodes.rows(f"SELECT * FROM {name}") == batch)  # noqa: B023


def test_what_this_build_writes_it_reads(tmp_path):
    with nodes_in(tmp_path) as nodes:
        write(nodes)
    if kept := os.environ.get("KEEP_AS"):
        owned_by_nobody = ["--owner=0", "--group=0", "--numeric-owner", "--exclude=lock"]
        subprocess.run(["tar", *owned_by_nobody, "-cJf", REPOSITORY / kept, "."], cwd=tmp_path, check=True)
    with nodes_in(tmp_path) as nodes:
        read(nodes)


@pytest.mark.parametrize("archive", RELEASED or [None], ids=lambda it: it and it.name)
def test_what_a_release_has_written_opens_whole(tmp_path, archive):
    with tarfile.open(archive) as packed:
        packed.extractall(tmp_path, filter="data")
    with nodes_in(tmp_path) as nodes:
        read(nodes)
