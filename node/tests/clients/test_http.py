"""The HTTP API, with every answer held against its description."""

import gzip
import io
import json
import re
import subprocess
from pathlib import Path

import jsonschema
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openapi_spec_validator import validate
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from harness import eventually

REPOSITORY = Path(__file__).parents[3]


def checked(swarm):
    api = swarm.http("GET", "/openapi.json").json()

    def call(method, route, status=200, **more):
        answer = swarm.http(method, route, **more)
        assert answer.status_code == status, answer.text
        patterns = {path: re.sub("{.+?}", "[^/]+", path.replace("{path}", ".+")) for path in api["paths"]}
        [path] = [path for path in patterns if re.fullmatch(patterns[path], route.split("?")[0])]
        described = api["paths"][path][method.lower()]["responses"]
        described = described.get(str(status), described["default"]) if status >= 400 else described[str(status)]
        if "$ref" in described:
            described = api["components"]["responses"][described["$ref"].rsplit("/", 1)[1]]
        if answer.content:
            content = described["content"][answer.headers["content-type"].split(";")[0]]
            if "schema" in content:
                jsonschema.validate(answer.json(), {**content["schema"], "components": api["components"]})
        return answer

    return call


@pytest.fixture
def call(swarm):
    return checked(swarm)


def test_the_description_is_valid_and_has_every_route(call):
    api = call("GET", "/openapi.json", auth=None).json()
    validate(api)
    routes = re.findall(r'\.route\(\s*"([^"]+)"', (REPOSITORY / "node/src/gateway/http/mod.rs").read_text())
    assert {route.replace("*", "") for route in routes} == set(api["paths"])


def test_a_file_is_put_read_listed_and_deleted(call, bucket):
    file = f"/v1/files/{bucket}/a%20%25b/c"
    version = call("PUT", file + "?copies=2&ttl=1d", data=b"0123456789", headers={"If-None-Match": "*"}).json()[
        "version"
    ]
    for condition in [{"If-None-Match": "*"}, {"If-Match": f'"{version + 1}"'}]:
        call("PUT", file, 412, data=b"other", headers=condition)
    answer = call("GET", file, node=1)
    assert (answer.content, answer.headers["etag"]) == (b"0123456789", f'"{version}"')
    assert call("GET", file + "?offset=2&length=3").content == b"234"
    assert call("GET", file, 206, headers={"Range": "bytes=-2"}).headers["content-range"] == "bytes 8-9/10"
    call("GET", file, 304, headers={"If-None-Match": f'"{version}"'})
    call("GET", file + "?offset=11", 416)
    stat = call("GET", file.replace("files", "stat")).json()
    assert (stat["path"], stat["copies"], len(stat["extents"])) == (f"/{bucket}/a %b/c", 2, 1)

    call("PUT", f"/v1/files/{bucket}/b")
    first = call("GET", "/v1/list", params={"folder": bucket, "limit": 1}).json()
    rest = call("GET", "/v1/list", params={"folder": bucket, "after": first["next"]}).json()
    assert (first["folders"], [it["path"] for it in rest["files"]], rest["next"]) == (
        [f"/{bucket}/a %b/"],
        [f"/{bucket}/b"],
        None,
    )
    call("DELETE", file, 412, headers={"If-Match": f'"{version + 1}"'})
    call("DELETE", file, 204)
    assert call("GET", file, 404).json()["error"]["kind"] == "not_found"


def test_what_shippers_post_becomes_lines_that_sql_reads(swarm, call, bucket):
    file, lines = f"/v1/files/{bucket}/app.json", [b'{"n": %d}' % n for n in range(9)]
    for body, headers in [
        (lines[0] + b"\n", {"Content-Type": "application/x-ndjson"}),
        (gzip.compress(lines[1] + b"\n") + gzip.compress(lines[2]), {"Content-Encoding": "gzip"}),
        (pa.compress(lines[3], "zstd", asbytes=True), {"Content-Encoding": "zstd"}),
        (
            gzip.compress(b"[%s,\r\n{\n%s]" % (lines[4], lines[5][1:])),
            {"Content-Type": "application/json", "Content-Encoding": "gzip"},
        ),
        (iter([lines[6], b"\n", lines[7]]), {}),
    ]:
        call("POST", file + "?lines=true", data=body, headers=headers)
    key = f'user = "{swarm.key.access_key}:{swarm.key.secret_key}"'
    for node in swarm.nodes:
        curl = [
            "curl",
            "-sSf",
            "-K-",
            "-H",
            "Idempotency-Key: last",
            "-d",
            lines[8],
            f"{node['http']}{file}?lines=true",
        ]
        subprocess.run(curl, input=key.encode(), check=True, capture_output=True)
    assert call("GET", file).content == b"\n".join(lines) + b"\n"
    assert call("POST", "/v1/run", data=f'SELECT SUM(n) AS n FROM "/{bucket}/app.json"').json() == {"n": 36}


def test_a_bad_request_names_its_cause_and_stores_nothing(swarm, call, bucket):
    file, packed = f"/v1/files/{bucket}/a", gzip.compress(b"line\n" * 1000)
    for status, cause, query, body, headers in [
        (400, "cannot be read", "", packed[:-5], {"Content-Encoding": "gzip"}),
        (400, "cannot be read", "", packed + b"junk", {"Content-Encoding": "gzip"}),
        (415, "gzip or zstd", "", b"x", {"Content-Encoding": "br"}),
        (415, "send JSON", "?lines=true", b"\x90", {"Content-Type": "application/msgpack"}),
        (400, "Content-Encoding", "?lines=true", packed, {}),
        (400, "no JSON", "?lines=true", b'[{"a": 1}, {', {"Content-Type": "application/json"}),
        (400, "unknown field `line`", "?line=true", b"x", {}),
        (400, "duration", "?ttl=soon", b"x", {}),
        (400, "content-range", "", b"x", {"Content-Range": "bytes 4-4/5"}),
        (403, "another site", "", b"x", {"Origin": "http://127.0.0.1:1"}),
        (403, "another site", "", b"x", {"Sec-Fetch-Site": "cross-site"}),
    ]:
        assert cause in call("POST", file + query, status, data=body, headers=headers).json()["error"]["message"]
    call("GET", file, 404)
    assert swarm.http("GET", "/v2").json()["error"]["kind"] == "no_route"


def test_a_script_answers_in_each_format(swarm, call, bucket):
    posted = {"script": "SELECT value * @n AS n, @s AS s FROM generate_series(1, 2)", "params": {"n": 10, "s": "it's"}}
    expected = [{"n": 10, "s": "it's"}, {"n": 20, "s": "it's"}]

    def run(form):
        return call("POST", f"/v1/run?format={form}", json=posted).content

    assert list(map(json.loads, run("json").splitlines())) == expected
    assert run("csv") == b"n,s\n10,it's\n20,it's\n"
    assert pq.read_table(io.BytesIO(run("parquet"))).to_pylist() == expected
    assert pa.ipc.open_file(run("arrow")).read_all().to_pylist() == expected
    assert json.loads(run("table"))["rows"] == [["10", "it's"], ["20", "it's"]]
    assert call("POST", "/v1/run?format=table", data="SELECT * FROM range(1001)").json()["truncated"]

    swarm.put(f"/{bucket}/a.csv", b"n,m\n1,2\n3,4\n5,6,7\n")
    skipping = call("POST", "/v1/run", data=f"SELECT n FROM \"/{bucket}/a.csv\" USING CsvExtractor(on_error = 'skip')")
    assert "skipped" in skipping.headers["dunlin-warning"]
    assert "line 1" in call("POST", "/v1/run", 400, data="SELEKT").json()["error"]["message"]
    swollen = {"script": "SELECT " + "@a, " * 10_000 + "1", "params": {"a": "x" * 1_000_000}}
    assert "too long" in call("POST", "/v1/run", 400, json=swollen).text
    call("POST", "/v1/run", 422, data="SELECT 1 / value FROM range(2)")


def test_a_detached_job_is_listed_read_and_cancelled_through_any_node(call):
    job = call("POST", "/v1/run?detach=true", 202, data="SELECT 42 AS n").json()["id"]
    assert call("GET", f"/v1/jobs/{job}/rows", node=1).json() == {"n": 42}
    assert job in [it["id"] for it in call("GET", "/v1/jobs", node=2).json()]
    endless = call("POST", "/v1/run?detach=true", 202, data="SELECT SUM(value % 7) FROM range(1000000000000)").json()[
        "id"
    ]
    assert call("DELETE", f"/v1/jobs/{endless}", node=1).json()["state"] == "cancelled"
    assert call("GET", f"/v1/jobs/{endless}").json()["state"] == "cancelled"


def metrics(call, node=0):
    families = text_string_to_metric_families(call("GET", "/metrics", node=node).text)
    return {(it.name, *sorted(it.labels.values())): it.value for family in families for it in family.samples}


def test_metrics_count_requests_and_have_all_that_the_alerts_name(swarm, call, s3, bucket):
    puts, before = ("dunlin_requests_total", "200", "PutObject", "s3"), metrics(call)
    s3.put_object(Bucket=bucket, Key="a", Body=bytes(1000))
    after = metrics(call)
    assert after[puts] == before.get(puts, 0) + 1
    assert after["dunlin_received_bytes_total", "s3"] == before["dunlin_received_bytes_total", "s3"] + 1000
    assert after[("dunlin_members",)] == 3
    named = set(re.findall(r"dunlin_\w+", (REPOSITORY / "docs/alerts.yml").read_text()))
    swarm.run("sql", "CREATE STREAM measured (n INT) TIME n; CREATE QUERY ns AS SELECT n FROM measured")
    eventually("some node has each", lambda: named <= {it[0] for node in range(3) for it in metrics(call, node)})
    swarm.run("sql", "DROP QUERY ns; DROP STREAM measured")
    assert named
    assert len(call("GET", "/v1/ring").json()["arcs"]) == 256


def test_without_a_majority_a_node_is_alive_not_ready_and_defers_appends(start):
    swarm = start()
    call, file = checked(swarm), "/v1/files/log"
    call("GET", "/ready", auth=None)
    call("POST", file, data=b"one\n")
    swarm.kill(1)
    swarm.kill(2)
    eventually("it is not ready", lambda: swarm.http("GET", "/ready").status_code == 503)
    call("GET", "/health", auth=None)
    assert call("GET", "/v1/key").json()["access_key"] == swarm.key.access_key
    assert not call("GET", "/v1/status").json()["available"]
    assert metrics(call)[("dunlin_members_unreachable",)] == 2
    assert "missing" in call("POST", file, 503, data=b"never\n").json()["error"]["message"]
    assert call("POST", file + "?consistency=available", 202, data=b"two\n").json()["deferred"]
    assert call("GET", file + "?consistency=available").headers["dunlin-stale"] == "true"
    assert call("GET", "/v1/list?folder=/empty&consistency=available").json()["stale"]
    swarm.run("swarm", "up")
    eventually("the append has joined its file", lambda: swarm.http("GET", file, node=2).content == b"one\ntwo\n")
