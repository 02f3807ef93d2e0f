"""Streams through HTTP: pushes, server-sent events, metrics and the limits of keys."""

import gzip
import itertools
import json

from prometheus_client.openmetrics.parser import text_string_to_metric_families

from harness import eventually
from test_http import checked


def messages(answer):
    """Each as a dictionary of its fields, without comments."""
    assert answer.headers["content-type"] == "text/event-stream", answer.text
    for is_blank, lines in itertools.groupby(answer.iter_lines(chunk_size=None), lambda line: not line):
        fields = {} if is_blank else dict(line.decode().split(": ", 1) for line in lines)
        if fields.keys() - {""}:
            yield fields


def test_a_watcher_goes_on_at_another_node_and_a_repeated_push_lands_once(swarm):
    call = checked(swarm)
    swarm.run("sql", "CREATE STREAM clicks (n BIGINT) TIME n; CREATE QUERY odd AS SELECT n FROM clicks WHERE n % 2 = 1")
    with swarm.http("GET", "/v1/streams/odd?from=now", stream=True) as first:
        for node in range(2):
            assert (
                call("POST", "/v1/streams/clicks?id=a", node=node, data=b'{"n": 1}\n{"n": 2}').json()["position"] == 2
            )
        # The first has only a position.
        last = next(it for it in messages(first) if "data" in it)
        assert json.loads(last["data"])["n"] == 1

    assert "line 2" in call("POST", "/v1/streams/clicks", 400, data=b'{"n": 3}\n{"n": 4').text
    body = gzip.compress(b'{"n": 5}\n{"_kind": "delete", "_id": 99}')
    pushed = call("POST", "/v1/streams/clicks", data=body, headers={"Content-Encoding": "gzip"}).json()
    assert (pushed["stored"], pushed["refused"], "_id = 99" in pushed["warnings"][0]) == (1, 1, True)
    call("POST", "/v1/streams/odd", 400, data=b'{"n": 7}')
    call("GET", "/v1/streams/nothing", 404)

    with swarm.http(
        "GET", "/v1/streams/odd?from=now", node=2, stream=True, headers={"Last-Event-ID": last["id"]}
    ) as on:
        shown = (it for it in messages(on) if "data" in it)
        assert json.loads(next(shown)["data"])["n"] == 5

        def written():
            scrapes = (swarm.http("GET", "/metrics", node=node).text for node in range(3))
            samples = [
                it for text in scrapes for family in text_string_to_metric_families(text) for it in family.samples
            ]
            return {it.name: it.value for it in samples if it.labels.get("query") == "odd"}

        expected = {
            "dunlin_query_events_total": 2,
            "dunlin_query_lag_seconds": 0,
            "dunlin_query_failing": 0,
            "dunlin_query_shed": 0,
        }
        eventually("the metrics show it", lambda: written() == expected)
        swarm.run("sql", "DROP QUERY odd; DROP STREAM clicks")
        assert next(shown)["event"] == "error"


def test_a_key_reaches_only_its_own_streams_and_only_while_it_lasts(swarm):
    call = checked(swarm)
    own, reader = swarm.new_key("feeder", "--prefix", "/feeds"), swarm.new_key("looker", "--read-only")
    swarm.run("sql", "CREATE STREAM secrets (n BIGINT) TIME n; CREATE QUERY hushed AS SELECT n FROM secrets")
    call("POST", "/v1/run", key=own, data="CREATE STREAM mine (n BIGINT) TIME n")
    call("POST", "/v1/streams/mine", key=own, data=b'{"n": 1}')
    call("POST", "/v1/streams/mine", 403, key=reader, data=b'{"n": 1}')
    call("POST", "/v1/streams/secrets", 403, key=own, data=b'{"n": 1}')
    call("GET", "/v1/streams/hushed", 403, key=own)
    for script in [
        "CREATE QUERY leak AS SELECT * FROM secrets",
        "CREATE STREAM leak (n BIGINT) TIME n FROM '/elsewhere.json'",
        "SELECT * FROM TUMBLE(secrets, 5)",
        "EXPLAIN QUERY hushed",
        "PAUSE QUERY hushed",
    ]:
        call("POST", "/v1/run", 403, key=own, data=script)
    seen = [swarm.http("POST", "/v1/run", key=own, data=it).text for it in ["SHOW STREAMS", "SHOW QUERIES"]]
    seen += [swarm.http("GET", "/metrics", node=node, key=own).text for node in range(3)]
    assert "mine" in seen[0] and not any("secrets" in it or "hushed" in it for it in seen)

    with swarm.http("GET", "/v1/streams/mine", key=reader, stream=True) as watching:
        swarm.run("keys", "revoke", "looker")
        assert "revoked" in list(messages(watching))[-1]["data"]
    swarm.run("sql", "DROP QUERY hushed; DROP STREAM secrets; DROP STREAM mine")
