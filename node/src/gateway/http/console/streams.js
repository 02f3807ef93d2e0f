// Streams and continuous queries: how far each lags, and one's events as they come.

import { keepShowing, rows, send } from "./api.js";
import { badge, card, count, empty, facts, html, link, nodeName, problem, show, table } from "./dom.js";

const [EVERY_MS, DRAW_MS, SHOWN_ROWS] = [1000, 200, 50];

const quoted = (name) => `"${name.replaceAll('"', '""')}"`;
const lag = (row) => `${row.lag_seconds.toFixed(1)} s`;
const state = (query) => [badge(query.state), query.tentative && [" ", badge("tentative")]];
const edge = (stream) => stream.edge && `${count(stream.filtered)} filtered, ${count(stream.sampled)} sampled away: ${stream.edge}`;
const cell = (value) => (value == null ? "" : typeof value === "object" ? JSON.stringify(value) : String(value));

export function streams(main, signal) {
  const query = (it) => [link("stream", it.name, it.name), state(it), lag(it), count(it.backlog), count(it.rows), it.error];
  const source = (it) => [link("stream", it.name, it.name), count(it.rows), it.source, it.progress, it.awaited && badge("awaited"), edge(it), it.error];
  const listed = (all, headings, row, statement) =>
    all.length ? table(headings, all.map(row)) : empty("There are none. ", html("code", {}, statement), " makes one.");
  const load = () => Promise.all(["SHOW QUERIES", "SHOW STREAMS"].map((script) => rows(script, {}, signal)));
  return keepShowing(main, signal, EVERY_MS, load, ([queries, sources]) => [
    card("Continuous queries", listed(queries, ["Name", "State", ["Lag"], ["Backlog"], ["Rows"], "Error"], query, "CREATE QUERY")),
    card("Streams", listed(sources, ["Name", ["Rows"], "Source", "Progress", "", "Edge", "Error"], source, "CREATE STREAM")),
  ]);
}

/** Each batch of server-sent events. EventSource cannot send a key. */
async function* events(name, from, signal) {
  const answer = await send(`streams/${encodeURIComponent(name)}?from=${from}`, { signal });
  const reader = answer.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let [rest, chunk] = ["", await reader.read()]; !chunk.done; chunk = await reader.read()) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    const data = lines.filter((line) => line.startsWith("data: ")).map((line) => JSON.parse(line.slice("data: ".length)));
    const failure = data.find((it) => !it._kind);
    if (failure) throw new Error(failure.error.message);
    yield data;
  }
}

/** The rows that were revised last, newest first. It begins a little before `position`. */
async function keepLive(element, signal, name, position) {
  const [latest, columns] = [new Map(), new Set()];
  let isStale = true;
  const draw = () => {
    const row = (event) => [...[...columns].map((column) => cell(event[column])), event._tentative && badge("tentative")];
    if (isStale) show(element, latest.size ? table([...columns, ""], [...latest.values()].reverse().map(row)) : empty("No rows yet."));
    isStale = false;
  };
  const follow = async (from) => {
    for await (const batch of events(name, from, signal)) {
      for (const event of batch) {
        const id = JSON.stringify(event._id);
        latest.delete(id);
        if (event._kind !== "delete") latest.set(id, event);
        if (latest.size > SHOWN_ROWS) latest.delete(latest.keys().next().value);
        Object.keys(event).forEach((key) => key.startsWith("_") || columns.add(key));
        isStale = true;
      }
    }
    throw new Error("The node has stopped sending. Load the page again to go on.");
  };
  const timer = setInterval(draw, DRAW_MS);
  // That far back may no longer be kept.
  const ended = follow(Math.max(0, position - 20 * SHOWN_ROWS)).catch((error) => (latest.size ? Promise.reject(error) : follow("start")));
  await ended.catch((error) => signal.aborted || element.prepend(problem(error)));
  clearInterval(timer);
}

export async function stream(main, signal, name) {
  const find = async (view) => (await rows(`SELECT * FROM catalog.${view} WHERE name = @name`, { name }, signal))[0];
  const first = (await find("queries")) ?? (await find("streams"));
  if (!first) throw new Error("There is no such stream or query, or this key does not reach it.");
  const [health, live] = [html("div"), html("div", { class: "live" })];
  const trail = html("h1", { class: "trail" }, html("a", { href: "#streams" }, "Streams"), " / ", name);
  const all = html("p", {}, link("query", `SELECT * FROM ${quoted(name)} LIMIT 100`, "Query all its rows"));
  show(main, trail, health, card("Latest rows", live, all));
  keepLive(live, signal, name, first.position);
  if (!first.state) return;
  const fragment = (it) => [`${it.stage}.${it.part}`, it.operator, it.reads, it.node && nodeName(it.node), lag(it), count(it.backlog), it.error];
  const decisions = (it) => it.decisions?.split(/ \| (?=\d\d:)/).map((text) => [`${it.stage}.${it.part}`, text]) ?? [];
  const load = () => Promise.all([find("queries"), rows(`EXPLAIN QUERY ${quoted(name)}`, {}, signal)]);
  await keepShowing(health, signal, EVERY_MS, load, ([query, fragments]) => [
    card(
      null,
      facts([["State", state(query)], ["Lag", lag(query)], ["Backlog", count(query.backlog)], ["Shed", count(query.shed)], ["Priority", query.priority], ["Rows", count(query.rows)], ["Skipped rows", count(query.skipped)]]),
      html("p", {}, html("code", {}, query.sql)),
    ),
    card("Fragments", table(["Fragment", "Operator", "Reads", "Node", ["Lag"], ["Backlog"], "Error"], fragments.map(fragment))),
    fragments.some((it) => it.decisions) && card("Decisions", table(["Fragment", "What and why"], fragments.flatMap(decisions))),
  ]);
}
