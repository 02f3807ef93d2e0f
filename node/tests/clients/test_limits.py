"""Clients that send too much, too slowly or too many at once."""

import base64
import contextlib
import gzip
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import MIB, PATIENCE_SECONDS, body_of, eventually, keys_in, noise, refused
from signing import Signed


@pytest.fixture(scope="module")
def strict(start_for_all):
    swarm = start_for_all("max_body=1MiB", "max_connections=8", "client_timeout=2s", nodes=1)
    swarm.s3().create_bucket(Bucket="limits")
    return swarm


def connect(swarm, gateway, start="", **headers):
    """A connection on which the head of a request has been sent, if `start` is given."""
    connection = socket.create_connection(swarm.address(gateway).split(":"), PATIENCE_SECONDS)
    if start:
        pair = f"{swarm.key.access_key}:{swarm.key.secret_key}".encode()
        headers = {
            "Host": swarm.address(gateway),
            "Authorization": "Basic " + base64.b64encode(pair).decode(),
            **headers,
        }
        connection.sendall(
            "\r\n".join(
                [f"{start} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
            ).encode()
        )
    return connection


def rest_of(connection):
    received = bytearray()
    with connection, contextlib.suppress(ConnectionResetError):
        while chunk := connection.recv(MIB):
            received += chunk
    return bytes(received)


def gauge(swarm, name):
    return float(swarm.http("GET", "/metrics").text.split(f"\n{name} ")[1].split()[0])


def test_a_body_over_the_limit_is_refused_however_it_comes(strict):
    over = bytes(MIB + 1)
    with refused("EntityTooLarge"):
        strict.s3().put_object(Bucket="limits", Key="a", Body=over)
    for body, headers in [(over, {}), (iter([over]), {}), (gzip.compress(over), {"Content-Encoding": "gzip"})]:
        assert strict.http("PUT", "/v1/files/limits/a", data=body, headers=headers).status_code == 413
    assert b" 413 " in rest_of(connect(strict, "http", "PUT /v1/files/limits/a", **{"Content-Length": 1 << 40}))
    assert keys_in(strict.s3(), "limits") == []
    assert strict.http("PUT", "/v1/files/fits", data=over[1:]).status_code == 200


def test_a_client_that_stalls_or_trickles_is_let_go_and_stores_nothing(strict):
    length = {"Content-Length": "100000"}
    signed = Signed(strict.key, "PUT", strict.nodes[0]["s3"] + "/limits/a", length).headers
    stalled = connect(strict, "s3", "PUT /limits/a", **signed)
    silent = [connect(strict, gateway) for gateway in ["s3", "http", "flight"]]
    silent[1].sendall(b"GET /health HTTP/1.1\r\nHost: ")
    trickling = connect(strict, "http", "PUT /v1/files/limits/a", **length)
    while not select.select([trickling], [], [], 0.2)[0]:
        trickling.sendall(b"x")
    assert b" 408 " in rest_of(trickling)
    assert b"RequestTimeout" in rest_of(stalled)
    assert not any(b"HTTP" in rest_of(connection) for connection in silent)
    assert keys_in(strict.s3(), "limits") == []


def test_a_client_that_stops_reading_is_cut_off_and_can_tell(strict):
    strict.put("/large", bytes(64 * MIB))
    download = connect(strict, "http", "GET /v1/files/large")
    rows = connect(strict, "http", "POST /v1/run", **{"Content-Length": 30})
    rows.sendall(b"SELECT * FROM range(10000000) ")
    assert all(connection.recv(12) == b"HTTP/1.1 200" for connection in [download, rows])
    eventually("only the scrape is left", lambda: gauge(strict, 'dunlin_connections{gateway="http"}') == 1)
    assert len(rest_of(download)) < 64 * MIB
    assert not rest_of(rows).endswith(b"0\r\n\r\n")


def test_connections_over_the_limit_are_closed_and_others_get_in_later(strict):
    crowd = [connect(strict, "s3") for _ in range(30)]
    eventually("some were refused", lambda: gauge(strict, 'dunlin_refused_connections_total{gateway="s3"}') > 0)
    assert gauge(strict, 'dunlin_connections{gateway="s3"}') <= 8
    list(map(rest_of, crowd))
    eventually("there is room again", lambda: gauge(strict, 'dunlin_connections{gateway="s3"}') == 0)
    assert keys_in(strict.s3(), "limits") == []


def test_a_client_that_waits_for_a_jobs_rows_keeps_no_script_waiting(start):
    swarm = start("max_jobs=1", nodes=1)
    endless = "SELECT SUM(value % 7) FROM range(1000000000000)"
    [job] = swarm.http("POST", "/v1/run?detach=true", data=endless).json().values()
    with connect(swarm, "http", f"GET /v1/jobs/{job}/rows") as waiting:
        assert not select.select([waiting], [], [], 0.5)[0]
        # A mistake is found in the script's turn, and needs no job.
        assert swarm.http("POST", "/v1/run", data="SELEKT", timeout=30).status_code == 400
        swarm.run("jobs", "cancel", job)


def test_500_uploads_at_once_leave_a_node_within_its_memory_and_alive(start):
    memory, uploads, data = 512 * MIB, 500, noise("crowd", 8 * MIB)
    swarm = start(f"memory={memory}")
    swarm.s3().create_bucket(Bucket="crowd")
    together = threading.Barrier(uploads)

    def upload(number):
        request = Signed(swarm.key, "PUT", f"{swarm.nodes[0]['s3']}/crowd/{number}", {"Content-Length": str(len(data))})
        together.wait()
        connection = connect(swarm, "s3", f"PUT /crowd/{number}", Connection="close", **request.headers)
        connection.settimeout(5 * PATIENCE_SECONDS)
        connection.sendall(data)
        return rest_of(connection).split(b"\r\n")[0]

    states, most_waiting = set(), 0
    with ThreadPoolExecutor(uploads) as pool:
        answers = [pool.submit(upload, number) for number in range(uploads)]
        while not all(answer.done() for answer in answers):
            states |= {node["state"] for node in swarm.json("status")["nodes"]}
            most_waiting = max(most_waiting, gauge(swarm, "dunlin_waiting_requests"))
            time.sleep(0.5)
    assert {answer.result() for answer in answers} == {b"HTTP/1.1 200 OK"}
    assert states == {"up"} and most_waiting > uploads / 2
    for node in swarm.nodes:
        peak = int(Path(f"/proc/{node['pid']}/status").read_text().split("VmHWM:")[1].split()[0]) << 10
        print(f"{node['name']} peaked at {peak // MIB} MiB")
        assert peak < memory
    assert len(keys_in(swarm.s3(1), "crowd")) == uploads and body_of(swarm.s3(2), "crowd", "499") == data
