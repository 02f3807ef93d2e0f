"""G9: every route and call, with no key, a revoked key, a read-only key and a key for another prefix.

The calls come from the API's description and from the list of S3 operations in the source, so a new
one fails here until it is given a place.
"""

import base64
import re
from pathlib import Path

import adbc_driver_manager as adbc
import pytest
import requests
from botocore import UNSIGNED
from botocore.exceptions import ClientError
from pyarrow import flight

from harness import Key, body_of, dunlin, eventually, flight_command, keys_in, refused

SECRET = b"password\nhunter2\n"
OPEN_ROUTES = {"/health", "/ready", "/openapi.json"}
STRANGERS = ["none", "revoked", "wrong secret"]
EVERYONE = [*STRANGERS, "reader", "neighbour"]


class World:
    """A bucket with secrets, and beside them the folder `ours/` that the neighbour is kept to."""

    def __init__(self, swarm):
        self.swarm, s3 = swarm, swarm.s3()
        s3.create_bucket(Bucket="vault")
        s3.create_bucket(Bucket="bare")
        for key in ["secret.csv", "ours2/secret.csv", "ours.csv"]:
            s3.put_object(Bucket="vault", Key=key, Body=SECRET, Tagging="hunter2=")
        s3.put_object(Bucket="vault", Key="view.scope", Body=b"SELECT 'hunter2' AS password; EXPORT;")
        s3.put_object(Bucket="vault", Key="ours/own.csv", Body=b"password\nours\n")
        s3.put_object(Bucket="vault", Key="ours/reach.scope", Body=b'SELECT * FROM "/vault/secret.csv"; EXPORT;')
        self.upload = s3.create_multipart_upload(Bucket="vault", Key="secret.csv")["UploadId"]
        self.job = swarm.http("POST", "/v1/run?detach=true", data="SELECT 'hunter2' AS p").json()["id"]
        swarm.run("sql", "CREATE STREAM secrets (n INT, p VARCHAR) TIME n; INSERT INTO secrets VALUES (1, 'hunter2')")
        self.keys = {
            "none": None,
            "revoked": swarm.new_key("revoked"),
            "wrong secret": Key(swarm.key.access_key, swarm.new_key("other").secret_key),
            "reader": swarm.new_key("reader", "--read-only"),
            "neighbour": swarm.new_key("neighbour", "--prefix", "vault/ours/"),
        }

        def statuses():
            return {swarm.http("GET", "/v1/key", node, self.keys["revoked"]).status_code for node in range(3)}

        assert statuses() == {200}
        swarm.run("keys", "revoke", "revoked")
        swarm.new_key("revoked")
        eventually("every node refuses the key", lambda: statuses() == {401})

    def s3(self, who):
        key = self.keys[who]
        return self.swarm.s3(1, key) if key else self.swarm.s3(1, signature_version=UNSIGNED)

    def http(self, who, method, route, **more):
        key = self.keys[who]
        return self.swarm.http(method, route, 1, key, **more, **({} if key else {"auth": None}))

    def state(self):
        files = [
            self.swarm.json("ls", "-r", folder)
            for folder in ["/", "/.dunlin/buckets", "/.dunlin/keys", "/.dunlin/uploads"]
        ]
        return files, self.swarm.json("stat", "/vault/secret.csv")["version"]


@pytest.fixture(scope="module")
def world(start_for_all):
    return World(start_for_all("allow_programs=true"))


@pytest.fixture
def unchanged(world):
    before = world.state()
    yield
    assert world.state() == before


def s3_calls(world):
    """Each operation's arguments, and whether it only reads."""
    bucket, it = {"Bucket": "vault"}, {"Bucket": "vault", "Key": "secret.csv"}
    upload, among = {**it, "UploadId": world.upload}, {**bucket, "Prefix": "secret"}
    bare, own = {"Bucket": "bare"}, "vault/ours/own.csv"
    reads = {
        "list_buckets": {},
        "head_bucket": bare,
        "get_bucket_location": bare,
        "get_bucket_versioning": bare,
        "list_objects": among,
        "list_objects_v2": among,
        "list_object_versions": among,
        "list_multipart_uploads": among,
        "list_parts": upload,
        "get_object": it,
        "head_object": it,
        "get_object_attributes": {**it, "ObjectAttributes": ["ETag"]},
        "get_object_tagging": it,
    }
    writes = {
        "create_bucket": {"Bucket": "new"},
        "delete_bucket": bare,
        "put_object": it,
        "copy_object": {**it, "CopySource": own},
        "delete_object": it,
        "delete_objects": {**bucket, "Delete": {"Objects": [{"Key": "secret.csv"}]}},
        "put_object_tagging": {**it, "Tagging": {"TagSet": []}},
        "delete_object_tagging": it,
        "create_multipart_upload": it,
        "upload_part": {**upload, "PartNumber": 1},
        "upload_part_copy": {**upload, "PartNumber": 1, "CopySource": own},
        "complete_multipart_upload": {**upload, "MultipartUpload": {"Parts": [{"PartNumber": 1, "ETag": "00"}]}},
        "abort_multipart_upload": upload,
    }
    source = (Path(__file__).parents[2] / "src/gateway/s3/mod.rs").read_text()
    assert set(re.findall(r"(\w+)\(\w+Input\) ->", source)) == {*reads, *writes}
    return [(name, arguments, name in reads) for name, arguments in {**reads, **writes}.items()]


@pytest.mark.parametrize("who", EVERYONE)
def test_every_s3_operation(world, unchanged, who):
    s3 = world.s3(who)
    for name, arguments, only_reads in s3_calls(world):
        try:
            answer = getattr(s3, name)(**arguments)
            is_refused = [error["Code"] for error in answer.get("Errors", [])] == ["AccessDenied"]
        except ClientError as error:
            assert error.response["ResponseMetadata"]["HTTPStatusCode"] == 403, name
            is_refused = True
        is_allowed = who == "reader" and only_reads or (who, name) == ("neighbour", "list_buckets")
        assert is_refused != is_allowed, name


def test_a_prefix_holds_for_listings_copy_sources_and_the_ids_of_uploads(world):
    s3, own = world.s3("neighbour"), {"Bucket": "vault", "Key": "ours/copy"}
    assert [it["Name"] for it in s3.list_buckets()["Buckets"]] == ["vault"]
    assert keys_in(s3, "vault") == keys_in(s3, "vault", Prefix="ou") == ["ours/own.csv", "ours/reach.scope"]
    assert keys_in(s3, "vault", Delimiter="/") == ["ours/"]
    assert "Uploads" not in s3.list_multipart_uploads(Bucket="vault")
    upload = {**own, "UploadId": s3.create_multipart_upload(**own)["UploadId"]}
    for source in ["vault/secret.csv", "vault/ours2/secret.csv", "vault/ours.csv"]:
        with refused("AccessDenied"):
            s3.copy_object(**own, CopySource=source)
        with refused("AccessDenied"):
            s3.upload_part_copy(**upload, PartNumber=1, CopySource=source)
    with refused("NoSuchKey"):
        s3.copy_object(**own, CopySource="vault/ours/../secret.csv")
    with refused("NoSuchUpload"):
        s3.abort_multipart_upload(**own, UploadId=world.upload)
    s3.abort_multipart_upload(**upload)
    s3.copy_object(**own, CopySource="vault/ours/own.csv")
    assert body_of(s3, "vault", "ours/copy") == b"password\nours\n"
    s3.delete_object(**own)


@pytest.mark.parametrize("who", EVERYONE)
def test_every_http_route(world, unchanged, who):
    reads_files = {"read": 200, "stat": 200, "list": 200, "run": 200, "watch": 200}
    for_any_key = {
        "status": 200,
        "ring": 200,
        "key": 200,
        "metrics": 200,
        "jobs": 200,
        "job": 404,
        "rows": 404,
        "cancel": 404,
    }
    expected = {"put": 403, "append": 403, "remove": 403, "push": 403, **for_any_key}
    expected |= reads_files if who == "reader" else dict.fromkeys(reads_files, 403)
    for path, operations in world.swarm.http("GET", "/openapi.json").json()["paths"].items():
        route = path.format(path="vault/secret.csv", id=world.job, name="secrets")
        route += "?folder=/vault/ours2" * (path == "/v1/list")
        for method in operations.keys() - {"parameters"}:
            name = operations[method]["operationId"]
            script = 'SELECT * FROM "/vault/secret.csv"' * (method != "get")
            with world.http(who, method, route, data=script, stream=True) as answer:
                assert answer.status_code == (
                    200 if path in OPEN_ROUTES else 401 if who in STRANGERS else expected[name]
                ), name
                has_secret = any(b"hunter2" in line for line in answer.iter_lines(chunk_size=None))
            assert has_secret == (who == "reader" and name in ("read", "run", "watch")), name


def test_jobs_and_their_rows_are_their_own_keys(world):
    job = world.http("neighbour", "POST", "/v1/run?detach=true", data='SELECT * FROM "/vault/ours/own.csv"').json()[
        "id"
    ]
    assert world.http("neighbour", "GET", f"/v1/jobs/{job}/rows").json() == {"password": "ours"}
    assert world.http("reader", "GET", f"/v1/jobs/{job}").status_code == 404
    listed = world.http("neighbour", "GET", "/v1/jobs").json()
    assert {it["owner"] for it in listed} == {world.keys["neighbour"].access_key}
    # A key with no limits oversees all jobs, but one of the swarm secret may have read /.dunlin/.
    job = world.swarm.run("sql", "--detach", "SELECT 1").decode().strip()
    assert [world.swarm.http("GET", f"/v1/jobs/{job}{rest}").status_code for rest in ["", "/rows"]] == [200, 403]


def run_by_http(swarm, key, script):
    answer = swarm.http("POST", "/v1/run?format=csv", key=key, data=script)
    return "denied" if answer.status_code == 403 else answer.text


def run_by_flight(swarm, key, script):
    with swarm.flight(2, key) as connection, connection.cursor() as cursor:
        try:
            cursor.execute(script)
            return "\n".join(["password", *(row[0] for row in cursor.fetchall()), ""])
        except adbc.Error as error:
            return "denied" if "UNAUTHORIZED" in str(error) else str(error)


@pytest.mark.parametrize("run", [run_by_http, run_by_flight])
def test_the_limits_hold_inside_scripts(world, unchanged, run):
    swarm, own = world.swarm, 'SELECT * FROM "/vault/ours/own.csv"'
    reader, neighbour = world.keys["reader"], world.keys["neighbour"]
    for script in [
        'SELECT * FROM "/vault/secret.csv"',
        'SELECT * FROM "/vault/absent.csv"',
        'SELECT * FROM "/vault/ours2/*"',
        'SELECT * FROM "/vault/ours.csv"',
        'SELECT * FROM "/vault/s*"',
        'DESCRIBE "vault/secret.csv"',
        'EXPLAIN SELECT * FROM "/vault/secret.csv"',
        'EXTRACT password:string FROM "/vault/ours/own.csv", "/vault/secret.csv"',
        f'{own} WHERE password < (SELECT MAX(password) FROM "/vault/secret.csv")',
        'IMPORT "/vault/view.scope"',
        'IMPORT "/vault/ours/reach.scope"',
        f'{own}; OUTPUT TO "/vault/secret.csv"',
        f'{own}; OUTPUT TO "/vault/ours2"',
        f"a = SELECT 'ours' AS k, * FROM ({own}); OUTPUT a TO \"/vault\" PARTITION BY k",
    ]:
        assert run(swarm, neighbour, script) == "denied", script
    for glob in ["/**/*.csv", "/*/*/*.csv", "/vault/ours*/*.csv", "/vault/{ours,ours2}/*.csv"]:
        assert run(swarm, neighbour, f'SELECT * FROM "{glob}"') == "password\nours\n", glob
    assert "hunter2" not in run(swarm, neighbour, 'SELECT * FROM "/vault/ours/../secret.csv"')

    assert run(swarm, reader, 'IMPORT "/vault/view.scope"') == SECRET.decode()
    assert run(swarm, reader, f'{own}; OUTPUT TO "/vault/ours/new.csv"') == "denied"
    program = f"a = {own}; PROCESS a USING PROGRAM('cat') PRODUCE password:string"
    assert swarm.run("sql", program, "--format", "csv") == b"password\nours\n"
    assert run(swarm, swarm.key, program) == "denied"


def test_no_key_reaches_the_systems_files(world, unchanged):
    swarm, s3, path = world.swarm, world.swarm.s3(), f".dunlin/results/{world.job}"
    assert b"hunter2" in swarm.run("cat", path)
    for method, route in [("GET", "files"), ("GET", "stat"), ("PUT", "files"), ("POST", "files"), ("DELETE", "files")]:
        assert swarm.http(method, f"/v1/{route}/{path}").status_code == 403
    assert swarm.http("GET", "/v1/list?folder=/.dunlin").status_code == 403
    assert ".dunlin" not in swarm.http("GET", "/v1/list?recursive=true").text
    it = {"Bucket": ".dunlin", "Key": "keys/test"}
    for call in [s3.get_object, s3.put_object, s3.delete_object, lambda Bucket, Key: s3.list_objects_v2(Bucket=Bucket)]:
        with refused("AccessDenied"):
            call(**it)
    for script in [
        f'SELECT * FROM "{path}" USING LineExtractor',
        'SELECT * FROM "/.dunlin/**" USING LineExtractor',
        f'IMPORT "{path}"',
    ]:
        assert run_by_http(swarm, swarm.key, script) == "denied"
    assert "no file matches" in run_by_http(swarm, swarm.key, 'SELECT * FROM "/.dun*/results/*" USING LineExtractor')


def flight_options(key):
    pair = key and f"{key.access_key}:{key.secret_key}".encode()
    return flight.FlightCallOptions(headers=[(b"authorization", b"Basic " + base64.b64encode(pair))] if key else [])


def test_every_flight_call_needs_a_key_and_a_ticket_is_none(world):
    client, script = flight.connect(world.swarm.nodes[0]["flight"]), b'SELECT * FROM "/vault/secret.csv"'

    query = flight_command("StatementQuery", script)
    info = client.get_flight_info(query, flight_options(world.swarm.key))
    ticket = info.endpoints[0].ticket
    elsewhere = flight.connect(world.swarm.nodes[1]["flight"])
    assert elsewhere.do_get(ticket, flight_options(world.keys["reader"])).read_all()["password"].to_pylist() == [
        "hunter2"
    ]
    with pytest.raises(flight.FlightUnauthorizedError):
        client.do_get(ticket, flight_options(world.keys["neighbour"])).read_all()
    for who in STRANGERS:
        for call in [
            lambda it: client.authenticate_basic_token("nobody", "nothing"),
            lambda it: client.get_flight_info(query, it),
            lambda it: client.get_schema(query, it),
            lambda it: client.do_get(ticket, it).read_all(),
            lambda it: client.do_put(query, info.schema, it)[0].close(),
            lambda it: client.do_exchange(query, it)[1].read_all(),
            lambda it: list(client.do_action("CreatePreparedStatement", it)),
            lambda it: list(client.list_actions(it)),
            lambda it: list(client.list_flights(options=it)),
        ]:
            with pytest.raises((flight.FlightError, OSError), match="unauthenticated"):
                call(flight_options(world.keys[who]))


def test_a_revocation_ends_connections_that_are_open_and_urls_that_are_signed(swarm, bucket):
    key = swarm.new_key("brief")
    s3 = swarm.s3(2, key)
    s3.put_object(Bucket=bucket, Key="a")
    url = s3.generate_presigned_url("get_object", {"Bucket": bucket, "Key": "a"})
    with swarm.flight(2, key) as connection:
        assert (connection.adbc_get_table_types(), requests.get(url).status_code) == (["TABLE"], 200)
        swarm.run("keys", "revoke", "brief")
        eventually("the URL is refused", lambda: requests.get(url).status_code == 403)
        with pytest.raises(adbc.Error, match="UNAUTHENTICATED"):
            connection.adbc_get_table_types()


def test_keys_are_listed_without_secrets_and_mistakes_are_named(world):
    listed = {it["name"]: it for it in world.swarm.json("keys", "ls")}
    assert (listed["neighbour"]["prefix"], listed["reader"]["read_only"]) == ("/vault/ours", True)
    assert world.swarm.key.secret_key not in str(listed)
    for args, code, cause in [
        (["create", "reader"], 3, "already exists"),
        (["create", "a/b"], 2, "letters, digits"),
        (["create", "a", "--prefix", ""], 2, "empty"),
        (["create", "a", "--prefix", "/logs/*"], 2, "no glob"),
        (["create", "a", "--prefix", "/.dunlin"], 2, "belong to the system"),
        (["revoke", "nobody"], 1, "no key `nobody`"),
    ]:
        ran = dunlin("--swarm", world.swarm.folder, "keys", *args, text=True)
        assert ran.returncode == code and cause in ran.stderr, ran.stderr
