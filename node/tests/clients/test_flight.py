"""Arrow Flight SQL, through the ADBC driver."""

import datetime

import adbc_driver_manager as adbc
import pyarrow as pa
import pytest
from pyarrow import flight

from harness import Key, flight_client, flight_command


@pytest.fixture
def cursor(swarm):
    with swarm.flight() as connection, connection.cursor() as cursor:
        yield cursor


def rows(cursor, *statement):
    cursor.execute(*statement)
    return cursor.fetchall()


def test_a_filter_runs_at_the_data_and_rows_come_as_arrow(swarm, bucket, cursor):
    swarm.put(f"/{bucket}/t.csv", b"n,name\n" + b"".join(b"%d,x%d\n" % (n, n) for n in range(100_000)))
    script = f'SELECT * FROM "/{bucket}/t.csv" WHERE n < 2 ORDER BY n'
    cursor.execute(script)
    assert cursor.fetch_arrow_table() == pa.table({"n": [0, 1], "name": ["x0", "x1"]})
    [job] = [it for it in swarm.json("jobs", "ls") if it["title"] == script]
    assert job["bytes_local"] > 1_000_000 and job["stages"][-1]["rows"] == 2
    assert job["owner"] == swarm.key.access_key


def test_a_large_result_streams_and_can_be_left(cursor):
    cursor.execute("SELECT value FROM generate_series(1, 1000000)")
    sizes = [batch.num_rows for batch in cursor.fetch_record_batch()]
    assert sum(sizes) == 1_000_000 and max(sizes) < 500_000
    cursor.execute("SELECT value FROM generate_series(1, 1000000)")
    assert cursor.fetchone() == (1,)
    assert rows(cursor, "SELECT 1 WHERE false") == []


def test_parameters_are_values_by_position_or_by_name(swarm, bucket, cursor):
    values = (
        -7,
        1.5,
        '\'; OUTPUT TO "/x" --',
        True,
        None,
        datetime.date(2026, 1, 31),
        datetime.datetime(2026, 1, 31, 1, 2, 3, 4),
    )
    assert rows(cursor, "SELECT " + ", ".join(f"? AS c{n}" for n in range(len(values))), values) == [values]
    for a in [1, 2]:
        assert rows(cursor, "SELECT $2 - $1 AS d, $1 AS a", (a, 10)) == [(10 - a, a)]
    assert rows(cursor, "DECLARE n = 1; SELECT @n + 1 AS m", pa.record_batch({"n": [4]})) == [(5,)]
    swarm.put(f"/{bucket}/t.csv", b"n,name\n1,a\n2,b\n")
    assert rows(cursor, "SELECT name FROM ? WHERE n = ? LIMIT ?", (f"/{bucket}/t.csv", 2, 1)) == [("b",)]

    script = f'SELECT name FROM "/{bucket}/t.csv" WHERE n > ? AND name <> ?'
    assert cursor.adbc_prepare(script).types == [pa.int64(), pa.string()]
    for given, cause in [((1,), "parameter 2 has no value"), ((1, "a", 3), "parameter 3, which is not used")]:
        with pytest.raises(adbc.ProgrammingError, match=cause):
            rows(cursor, script, given)


def test_a_script_with_an_output_runs_once_for_each_row_of_parameters(swarm, bucket, cursor):
    cursor.executemany("SELECT ? AS n; OUTPUT TO ?", [(n, f"/{bucket}/{n}.csv") for n in range(2)])
    assert [swarm.run("cat", f"/{bucket}/{n}.csv") for n in range(2)] == [b"n\n0\n", b"n\n1\n"]


def test_an_output_is_there_or_has_failed_when_execute_returns(swarm, bucket, cursor):
    cursor.execute(f'SELECT COUNT(*) AS n FROM range(20000000) WHERE value % 2 = 0; OUTPUT TO "/{bucket}/n.csv"')
    assert swarm.http("GET", f"/v1/files/{bucket}/n.csv").text == "n\n10000000\n"
    with pytest.raises(adbc.ProgrammingError, match="ivide by zero"):
        cursor.execute(f'SELECT 1 / value FROM range(2); OUTPUT TO "/{bucket}/n.csv"')


def test_parameters_have_a_limit(cursor):
    for value in [pa.array(["x" * (2 << 20)]), pa.ListArray.from_arrays([0, 1 << 20], pa.nulls(1 << 20))]:
        with pytest.raises(adbc.Error, match="at most"):
            cursor.execute("SELECT ?", pa.record_batch([value], ["a"]))


def test_nested_types_descriptions_and_plans_have_the_schema_that_was_announced(swarm, bucket, cursor):
    swarm.put(f"/{bucket}/t.json", b'{"a": {"b": ["x"]}, "t": "2026-01-31T01:02:03Z"}\n')
    time = datetime.datetime(2026, 1, 31, 1, 2, 3, tzinfo=datetime.UTC)
    assert rows(cursor, f'SELECT * FROM "/{bucket}/t.json"') == [({"b": ["x"]}, time)]
    assert rows(cursor, f'DESCRIBE "/{bucket}/t.json"')[0] == ("a", "{b:string[]}")
    assert rows(cursor, "EXPLAIN SELECT 1")[0][0].startswith("stage 0")
    assert cursor.adbc_execute_schema(f'SELECT t FROM "/{bucket}/t.json"').names == ["t"]


def test_a_driver_gets_answers_to_its_questions(swarm):
    with swarm.flight(1) as connection:
        assert connection.adbc_get_info()["vendor_name"] == "Dunlin"
        assert connection.adbc_get_table_types() == ["TABLE"]
        schemas = [{"db_schema_name": "public", "db_schema_tables": []}]
        assert connection.adbc_get_objects().read_all().to_pylist() == [
            {"catalog_name": "dunlin", "catalog_db_schemas": schemas}
        ]


def test_the_questions_that_only_jdbc_asks_are_answered_with_the_announced_schema(swarm):
    client = flight.connect(swarm.nodes[0]["flight"])
    token = client.authenticate_basic_token(swarm.key.access_key, swarm.key.secret_key)
    options = flight.FlightCallOptions(headers=[token])
    shapes = {"XdbcTypeInfo": (13, 19), "PrimaryKeys": (0, 6)}
    for name, shape in (shapes | dict.fromkeys(["ExportedKeys", "ImportedKeys", "CrossReference"], (0, 13))).items():
        info = client.get_flight_info(flight_command(f"Get{name}"), options)
        answer = client.do_get(info.endpoints[0].ticket, options).read_all()
        assert (answer.schema, answer.shape) == (info.schema, shape), name


def test_errors_name_their_cause(swarm, cursor):
    with pytest.raises(adbc.ProgrammingError, match="line 1, column 8"):
        cursor.execute("SELECT nothing")
    with pytest.raises(adbc.ProgrammingError, match="ivide by zero"):
        rows(cursor, "SELECT 1 / value FROM generate_series(0, 1)")
    with pytest.raises(adbc.Error, match="UNAUTHENTICATED"):
        flight_client(swarm.nodes[0]["flight"], Key(swarm.key.access_key, "wrong"))
