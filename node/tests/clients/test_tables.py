"""Tables through Flight SQL and HTTP, and what keys may do with them."""

import pyarrow as pa
import pytest
from pyarrow import flight

from harness import flight_command


@pytest.fixture(scope="module")
def swarm(start_for_all):
    swarm = start_for_all(nodes=1)
    swarm.put("/ours/a.csv", b"n\n1\n")
    swarm.put("/theirs/a.csv", b"n\n2\n")
    swarm.run(
        "sql",
        """CREATE DATASET near FROM '/ours/*.csv'; CREATE DATASET far FROM '/ours/*.csv', '/theirs/*';
        CREATE DATAFRAME hidden AS FROM far; CREATE TABLE ledger (n INT PRIMARY KEY);
        CREATE DATAFRAME lent WITH (prefix = '/ours') AS FROM hidden; FROM near; OUTPUT TO '/theirs/b.csv';
        INSERT INTO catalog.triples VALUES ('Owner', 'hidden', 'x'), ('Owner', 'near', 'y'), ('Like', 'near', 'far')""",
    )
    return swarm


def run(swarm, key, script):
    return swarm.http("POST", "/v1/run?format=csv", key=key, data=script)


def test_a_driver_changes_rows_and_finds_the_table(swarm):
    with swarm.flight() as connection, connection.cursor() as cursor:
        cursor.execute("CREATE MUTABLE DATAFRAME people (id BIGINT PRIMARY KEY, name VARCHAR)")
        cursor.executemany("INSERT INTO people VALUES (?, ?)", [(1, "a'); --"), (2, None)])
        assert cursor.rowcount == 2
        cursor.execute("UPDATE people SET name = ? WHERE id = ?", ("b", 2))
        cursor.execute("SELECT name FROM dunlin.public.people WHERE id IN (?, ?) ORDER BY id", (1, 2))
        assert cursor.fetchall() == [("a'); --",), ("b",)]
        assert connection.adbc_get_table_schema("people") == pa.schema({"id": pa.int64(), "name": pa.string()})
    client = flight.connect(swarm.nodes[0]["flight"])
    token = client.authenticate_basic_token(swarm.key.access_key, swarm.key.secret_key)
    options = flight.FlightCallOptions(headers=[token])
    info = client.get_flight_info(flight_command("GetPrimaryKeys", b"people", field_number=3), options)
    assert client.do_get(info.endpoints[0].ticket, options).read_all()["column_name"].to_pylist() == ["id"]


def test_a_key_with_a_prefix_reaches_only_its_own_tables_and_triples(swarm):
    key = swarm.new_key("neighbour", "--prefix", "/ours")
    own = "CREATE TABLE mine PRIMARY KEY (n) AS FROM near; INSERT INTO catalog.triples VALUES ('Note', 'a', 'b')"
    assert run(swarm, key, f"{own}; SELECT count(*) AS n FROM mine, lent").text == "n\n2\n"
    for script in [
        "FROM far",
        "FROM hidden",
        "DESCRIBE hidden",
        "FROM ledger WHERE n = 1",
        "INSERT INTO ledger VALUES (1)",
        "INSERT INTO mine FROM hidden",
        "ALTER TABLE ledger ADD m INT",
        "COMPACT ledger",
        "DROP DATASET near",
        "CREATE OR REPLACE DATAFRAME hidden AS SELECT 1",
        "CREATE DATASET x FROM '/theirs/*'",
        "CREATE DATASET x FROM '/*/a.csv'",
        "CREATE TABLE x (n INT PRIMARY KEY) WITH (prefix = '/theirs')",
        "FROM '/.dunlin/tables/lent'",
        "DELETE FROM catalog.triples WHERE relation = 'Owner'",
    ]:
        assert run(swarm, key, script).status_code == 403, script

    seen = "".join(run(swarm, key, it).text for it in ["SHOW TRIPLES", "FROM information_schema.columns", "FROM hiden"])
    hidden_id = run(
        swarm, None, "SELECT table_id FROM information_schema.tables WHERE table_name = 'hidden'"
    ).text.split()[1]
    assert all(it in seen for it in ["Owner,near,y", "Note,a,b", "DerivedFrom", "lent"]), seen
    assert not any(it in seen for it in ["hidden", "far", "ledger", "theirs", hidden_id]), seen
    with swarm.flight(key=key) as connection:
        [catalog] = connection.adbc_get_objects().read_all().to_pylist()
    tables = catalog["catalog_db_schemas"][0]["db_schema_tables"]
    assert [it["table_name"] for it in tables] == ["lent", "mine", "near"]


def test_a_read_only_key_changes_nothing_and_no_key_registers_an_outside_location(swarm):
    key = swarm.new_key("reader", "--read-only")
    assert run(swarm, key, "SELECT count(*) AS n FROM hidden").text == "n\n2\n"
    for script in [
        "INSERT INTO ledger VALUES (1)",
        "DELETE FROM ledger",
        "DROP TABLE hidden",
        "COPY near INTO x",
        "CREATE DATASET x FROM '/ours'",
        "INSERT INTO catalog.triples VALUES ('a', 'b', 'c')",
    ]:
        assert run(swarm, key, script).status_code == 403, script
    for location in [f"'s3://ours/*' WITH (endpoint = '{swarm.nodes[0]['s3']}')", f"'file://{swarm.folder}/*'"]:
        answer = run(swarm, None, f"CREATE DATASET x FROM {location}")
        assert answer.status_code == 403 and "swarm secret" in answer.text
