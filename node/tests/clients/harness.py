"""A swarm of real processes, and the clients that users reach it with."""

import contextlib
import json
import os
import random
import signal
import struct
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import boto3
import pytest
import requests
from adbc_driver_flightsql import dbapi
from botocore.config import Config
from botocore.exceptions import ClientError
from pyarrow import flight

MIB = 1 << 20
# It only bounds a test that would otherwise hang.
PATIENCE_SECONDS = 120


def noise(seed, length):
    return random.Random(seed).randbytes(length)


def eventually(what, holds):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not holds():
        assert time.monotonic() < deadline, f"it never happened that {what}"
        time.sleep(0.1)


@contextlib.contextmanager
def refused(code):
    with pytest.raises(ClientError) as caught:
        yield
    assert caught.value.response["Error"]["Code"] == code, caught.value


def dunlin(*args, **more):
    return subprocess.run([os.environ["DUNLIN_BIN"], *map(str, args)], capture_output=True, check=False, **more)


@dataclass
class Key:
    access_key: str
    secret_key: str


class Swarm:
    def __init__(self, folder: Path, nodes, settings):
        self.folder = folder
        self.run("swarm", "up", "--nodes", nodes, *(f"--set={it}" for it in settings))
        self.nodes = self.json("swarm", "ls")
        self.key = self.new_key("test")

    def run(self, *args, feed=b""):
        ran = dunlin("--swarm", self.folder, *args, input=feed)
        assert ran.returncode == 0, ran.stderr.decode()
        return ran.stdout

    def json(self, *args):
        return json.loads(self.run(*args, "--json"))

    def put(self, path, data):
        self.run("put", "-", path, feed=data)

    def new_key(self, name, *limits):
        return Key(**self.json("keys", "create", name, *limits))

    def kill(self, node):
        os.kill(self.json("swarm", "ls")[node]["pid"], signal.SIGKILL)
        eventually("the node is dead", lambda: self.json("swarm", "ls")[node]["pid"] is None)

    def extents(self):
        return sum(node["extents"] for node in self.json("status")["nodes"])

    def stored_bytes(self):
        return sum(node["bytes"] for node in self.json("status")["nodes"])

    def s3(self, node=0, key=None, **config):
        return s3_client(self.nodes[node]["s3"], key or self.key, **config)

    def http(self, method, route, node=0, key=None, **more):
        key = key or self.key
        auth = (key.access_key, key.secret_key)
        more = {"auth": auth, "timeout": PATIENCE_SECONDS, **more}
        return requests.request(method, self.nodes[node]["http"] + route, **more)

    def flight(self, node=0, key=None):
        return flight_client(self.nodes[node]["flight"], key or self.key)

    def address(self, gateway, node=0):
        return self.nodes[node][gateway].split("//")[1]


def s3_client(url, key, verify=None, **config):
    # A retry would hide an error.
    config = Config(retries={"total_max_attempts": 1}, read_timeout=3 * PATIENCE_SECONDS, **config)
    return boto3.client(
        "s3",
        endpoint_url=url,
        aws_access_key_id=key.access_key,
        aws_secret_access_key=key.secret_key,
        region_name="us-east-1",
        verify=verify,
        config=config,
    )


def flight_client(url, key, **options):
    options = {"username": key.access_key, "password": key.secret_key, **options}
    return dbapi.connect(url, db_kwargs=options, autocommit=True)


def flight_command(name, text=b"", field_number=1):
    """One of Flight SQL's commands, with `text` as one of its fields."""

    def field(number, value):
        return struct.pack("BB", number << 3 | 2, len(value)) + value

    kind = f"type.googleapis.com/arrow.flight.protocol.sql.Command{name}".encode()
    return flight.FlightDescriptor.for_command(field(1, kind) + field(2, text and field(field_number, text)))


def body_of(s3, bucket, key, **more):
    return s3.get_object(Bucket=bucket, Key=key, **more)["Body"].read()


def keys_in(s3, bucket, listing="list_objects_v2", **more):
    pages = s3.get_paginator(listing).paginate(Bucket=bucket, **more)
    found = []
    for page in pages:
        names = [it["Key"] for it in page.get("Contents", [])]
        found += sorted(names + [it["Prefix"] for it in page.get("CommonPrefixes", [])])
    return found
