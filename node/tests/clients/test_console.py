"""The console, in headless Chromium. With SCREENSHOTS=DIR each page is saved there too."""

import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from harness import PATIENCE_SECONDS, Key

SAMPLE_LOG = Path(__file__).parents[2] / "examples/search.log"
MARKUP = '<img src=x onerror="document.title=1">'
SLOW_SCRIPT = """#LUA
function weigh(line) local sum = 0 for n = 1, 2e4 do sum += n % #line end return sum % 10 end
#ENDLUA
CREATE FUNCTION weigh(string) RETURNS long USING LUA;
SELECT weigh(client) AS weight, COUNT(*) AS hits FROM "/logs/*.log" GROUP BY 1 ORDER BY 1"""


@pytest.fixture
def page():
    expect.set_options(timeout=1000 * PATIENCE_SECONDS)
    with sync_playwright() as playwright:
        program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
        assert program, "Chromium is not on PATH"
        page = playwright.chromium.launch(executable_path=program).new_page(viewport={"width": 1280, "height": 800})
        errors, hosts = [], set()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
        page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
        yield page
        assert errors == [] and len(hosts) == 1


def look(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png", full_page=True)


def sign_in(page, key):
    page.get_by_label("Access key").fill(key.access_key)
    page.get_by_label("Secret key").fill(key.secret_key)
    page.get_by_role("button", name="Sign in").click()


def go(page, *links):
    for name in links:
        page.get_by_role("link", name=name, exact=True).first.click()


def run(page, script):
    go(page, "Query")
    page.get_by_label("Script").fill(script)
    page.keyboard.press("Control+Enter")


def test_an_empty_swarm_needs_a_key_and_says_what_to_do(start, page):
    swarm = start()
    page.goto(swarm.nodes[0]["http"])
    sign_in(page, Key(swarm.key.access_key, "wrong"))
    expect(page.get_by_role("alert")).to_contain_text("wrong")
    look(page, "sign-in")
    sign_in(page, swarm.key)
    for tab, text in [
        ("Swarm", "Healthy. Any 1 node may fail."),
        ("Files", "no files"),
        ("Tables", "no tables"),
        ("Query", "Rows will show"),
        ("Jobs", "no jobs"),
    ]:
        go(page, tab)
        expect(page.locator("main")).to_contain_text(text)
        look(page, f"empty-{tab.lower()}")
    swarm.run("keys", "revoke", "test")
    expect(page.get_by_role("alert")).to_contain_text("revoked")


def test_names_cells_and_errors_are_always_text(swarm, page):
    swarm.put(f"/<b>/../{MARKUP}[1].tsv", f"<b>\tn\n{MARKUP}\t1\n</td>\t2\n".encode())
    page.goto(swarm.nodes[1]["http"])
    sign_in(page, swarm.key)
    go(page, "Files", "<b>/", "../", f"{MARKUP}[1].tsv")
    expect(page.locator(".preview")).to_contain_text(MARKUP)
    go(page, "Query this file")
    page.get_by_role("button", name="Run").click()
    expect(page.get_by_role("cell")).to_have_text([MARKUP, "1", "</td>", "2"])
    expect(page.get_by_role("columnheader")).to_have_text(["<b>", "n"])
    page.get_by_role("link", name=re.compile("^job ")).click()
    expect(page.locator("main pre")).to_contain_text("<img src=x")
    assert page.locator("main img, main b").count() == 0
    run(page, f"SELECT {MARKUP}")
    expect(page.get_by_role("alert")).to_contain_text(MARKUP)
    assert page.title() == "Query · Dunlin"


def test_a_table_shows_its_columns_its_triples_and_its_lineage(start, page):
    swarm = start(nodes=1)
    swarm.put("/in/a.csv", b"id,day\n1,a\n")
    swarm.run(
        "sql",
        f"""CREATE DATASET raw FROM '/in/*.csv'; CREATE TABLE notes (id BIGINT PRIMARY KEY);
        INSERT INTO notes VALUES (1);
        CREATE DATAFRAME daily PARTITION BY (day) AS FROM raw JOIN notes USING (id); COPY daily TO '/out';
        INSERT INTO catalog.triples VALUES ('Note', 'daily', '{MARKUP}')""",
    )
    page.goto(swarm.nodes[0]["http"])
    sign_in(page, swarm.key)
    go(page, "Tables")
    expect(page.get_by_role("row")).to_have_count(4)
    look(page, "tables")
    go(page, "daily")
    expect(page.locator(".graph .name")).to_have_count(5)
    assert set(page.locator(".graph .name").all_text_contents()) == {"daily", "raw", "notes", "/in/*.csv", "/out"}
    expect(page.locator(".graph .edge")).to_have_count(4)
    expect(page.get_by_role("cell", name=MARKUP)).to_be_visible()
    look(page, "table")
    page.locator(".graph a", has_text="notes").click()
    expect(page.locator("h1")).to_contain_text("notes")
    run(page, "SELECT count(*) AS n FROM notes WHERE id = 1")
    expect(page.get_by_role("cell")).to_have_text(["1"])


def test_a_busy_swarm_shows_extents_charts_and_a_job_that_loses_a_node(start, page):
    swarm = start("extent_size=64KiB", "slots=1", nodes=5)
    for name in ["web1", "web2"]:
        swarm.put(f"/logs/{name}.log", SAMPLE_LOG.read_bytes() * 2)
    page.goto(swarm.nodes[0]["http"])
    sign_in(page, swarm.key)
    go(page, "Files", "logs/")
    expect(page.get_by_role("row")).to_have_count(3)
    look(page, "folder")
    go(page, "web1.log")
    holders = {node for extent in swarm.json("stat", "/logs/web1.log")["extents"] for node in extent["nodes"]}
    expect(page.locator(".map .node")).to_have_text(sorted(holders))
    expect(page.locator(".preview")).to_contain_text("GET")
    look(page, "file")

    run(page, 'SELECT status, COUNT(*) AS hits FROM "/logs/*.log" GROUP BY status ORDER BY status')
    expect(page.get_by_role("columnheader")).to_have_text(["status", "hits"])
    expect(page.locator(".chart rect")).to_have_count(page.get_by_role("row").count() - 1)
    look(page, "bars")
    run(
        page,
        "SELECT date_trunc('minute', time) AS minute, COUNT(*) AS hits, COUNT(query) AS searches FROM \"/logs/*.log\" GROUP BY 1 ORDER BY 1",
    )
    expect(page.locator(".chart polyline")).to_have_count(2)
    look(page, "lines")

    run(page, SLOW_SCRIPT)
    go(page, "Watch the job")
    running = page.get_by_role("row").filter(has_text="running")
    expect(running).to_have_count(1)
    look(page, "jobs")
    running.get_by_role("link").click()
    expect(page.locator(".vertex.running").first).to_be_visible()
    expect(page.locator(".vertex.succeeded").first).to_be_visible()
    job = swarm.json("jobs", "show", page.url.rsplit("/", 1)[1])
    busy = {vertex["node"] for vertex in job["stages"][0]["vertices"] if vertex["state"] != "queued"} - {job["leader"]}
    swarm.kill(next(n for n in range(1, 5) if swarm.nodes[n]["id"] in busy))
    expect(page.locator(".vertex.again").first).to_be_visible()
    look(page, "job")
    expect(page.locator("h1 .badge")).to_have_text("succeeded")
    go(page, "Query")
    expect(page.get_by_role("columnheader")).to_have_text(["weight", "hits"])
    go(page, "Swarm")
    expect(page.locator(".ring path.down")).to_have_count(1)
    expect(page.get_by_role("status")).to_contain_text("not at full strength")
    look(page, "swarm")


def test_a_query_shows_its_lag_and_its_rows_as_they_are_revised(page, swarm):
    query = "SELECT symbol, MAX(price) AS high FROM prices GROUP BY symbol"
    stream = "CREATE STREAM prices (n BIGINT, symbol VARCHAR, price BIGINT) TIME n KEY n SOURCES ('a', 'b')"
    swarm.run("sql", f"{stream}; CREATE QUERY highs WITH (max_delay = '100ms') AS {query}")
    page.goto(swarm.nodes[0]["http"])
    sign_in(page, swarm.key)
    go(page, "Streams")
    expect(page.get_by_role("row").filter(has_text="highs")).to_contain_text("running0.0 s")
    look(page, "streams")
    go(page, "highs")
    for source, event, cells in [
        ("a", {"n": 1, "symbol": MARKUP, "price": 70}, [MARKUP, "70", "tentative"]),
        ("b", {"_kind": "replace", "n": 1, "symbol": MARKUP, "price": 7}, [MARKUP, "7", ""]),
    ]:
        swarm.http("POST", f"/v1/streams/prices?source={source}", json=event).raise_for_status()
        expect(page.locator(".live td")).to_have_text(cells)
        look(page, f"stream-{source}")
    expect(page.get_by_role("row").filter(has_text="aggregate")).to_have_count(3)
    swarm.run("sql", "CREATE QUERY urgent WITH (priority = 7) AS SELECT high FROM highs")
    expect(page.get_by_role("row").filter(has_text="runs at priority 7, since")).to_have_count(4)
    look(page, "stream-decisions")
    page.goto("about:blank")
    swarm.run("sql", "DROP QUERY urgent; DROP QUERY highs; DROP STREAM prices")
