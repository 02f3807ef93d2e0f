// The tables, and each with its columns, its triples and its lineage.

import { rows } from "./api.js";
import { card, empty, facts, html, link, show, svg, table } from "./dom.js";

const [WIDTH, HEIGHT, GAP_X, GAP_Y] = [208, 48, 56, 16];
const [NAME_CHARS, MAX_BOXES] = [26, 200];

/** The catalog, as `values(relation, object)` and the other way round. */
async function load(signal) {
  const triples = await rows("SELECT * FROM catalog.triples", {}, signal);
  const index = (from, to) => {
    const groups = Map.groupBy(triples, (triple) => JSON.stringify([triple.relation, triple[from]]));
    return (relation, object) => (groups.get(JSON.stringify([relation, object])) ?? []).map((triple) => triple[to]);
  };
  const [values, subjects] = [index("object1", "object2"), index("object2", "object1")];
  return {
    triples,
    values,
    nameOf: (id) => subjects("NameOf", id)[0] ?? subjects("FormerNameOf", id)[0] ?? id,
    kindOf: (id) => values("KindOf", id)[0] ?? (subjects("FormerNameOf", id).length ? "dropped" : "files"),
    sourcesOf: (id) => [...values("DerivedFrom", id), ...(values("KindOf", id)[0] === "dataset" ? values("Location", id) : [])],
    productsOf: (id) => subjects("DerivedFrom", id),
  };
}

export async function catalog(main, signal) {
  const { triples, values, kindOf } = await load(signal);
  const row = ({ object1: name, object2: id }) => [
    link("table", id, name),
    kindOf(id),
    [...values("PrimaryKey", id), ...values("PartitionKey", id)].join(", "),
    html("code", {}, values("Schema", id)),
  ];
  const names = triples.filter((triple) => triple.relation === "NameOf");
  const none = empty("There are no tables. ", html("code", {}, "CREATE DATASET"), " and ", html("code", {}, "CREATE DATAFRAME"), " make them.");
  show(main, card("Tables", names.length ? table(["Name", "Kind", "Key", "Columns"], names.map(row)) : none));
}

/** Each object's column: sources to the left of `id`, and what was made of it to the right. */
function columnsAround(id, { sourcesOf, productsOf }) {
  const columns = new Map([[id, 0]]);
  for (const [next, step] of [[sourcesOf, -1], [productsOf, 1]]) {
    for (let [front, column] = [[id], step]; front.length; column += step) {
      front = [...new Set(front.flatMap(next))].filter((object) => !columns.has(object)).slice(0, MAX_BOXES - columns.size);
      front.forEach((object) => columns.set(object, column));
    }
  }
  return columns;
}

function lineage(id, known) {
  const columns = columnsAround(id, known);
  if (columns.size === 1) return empty("It was made of no other table or file, and nothing was made of it.");
  const [first, heights, boxes] = [Math.min(...columns.values()), new Map(), new Map()];
  for (const [object, column] of columns) {
    const y = heights.get(column) ?? 0;
    heights.set(column, y + HEIGHT + GAP_Y);
    boxes.set(object, { x: (column - first) * (WIDTH + GAP_X), y });
  }
  const edge = (from, to) => {
    const [x1, y1, x2, y2] = [from.x + WIDTH, from.y + HEIGHT / 2, to.x, to.y + HEIGHT / 2];
    return svg("path", { class: "edge", d: `M${x1} ${y1}C${x1 + GAP_X} ${y1} ${x2 - GAP_X} ${y2} ${x2} ${y2}m-6 -4l6 4l-6 4` });
  };
  const box = ([object, { x, y }]) => {
    const [name, kind] = [known.nameOf(object), known.kindOf(object)];
    const shape = svg(
      "g",
      { class: object === id ? "stage current" : "stage", transform: `translate(${x} ${y})` },
      svg("rect", { width: WIDTH, height: HEIGHT, rx: 8 }, svg("title", {}, name)),
      svg("text", { x: 12, y: 20, class: "name" }, name.length > NAME_CHARS ? `…${name.slice(1 - NAME_CHARS)}` : name),
      svg("text", { x: 12, y: 38 }, kind),
    );
    return known.values("KindOf", object).length ? svg("a", { href: `#table/${encodeURIComponent(object)}` }, shape) : shape;
  };
  const edges = [...boxes].flatMap(([object, to]) => known.sourcesOf(object).filter((it) => boxes.has(it)).map((it) => edge(boxes.get(it), to)));
  const [width, height] = [Math.max(...[...boxes.values()].map(({ x }) => x)) + WIDTH + 2, Math.max(...heights.values()) - GAP_Y + 2];
  return html("div", { class: "scroll" }, svg("svg", { width, height, viewBox: `-1 -1 ${width} ${height}`, class: "graph" }, edges, [...boxes].map(box)));
}

export async function entry(main, signal, id) {
  const known = await load(signal);
  if (!known.values("KindOf", id).length) throw new Error("There is no such table, or this key does not reach it.");
  const name = known.nameOf(id);
  const columns = await rows("SELECT * FROM information_schema.columns WHERE table_name = @name", { name }, signal);
  const fact = ([title, relation]) => known.values(relation, id).map((value) => [title, value]);
  const about = known.triples.filter((it) => it.relation !== "Schema" && [it.object1, it.object2].some((object) => object === id || object === name));
  show(
    main,
    html("h1", { class: "trail" }, html("a", { href: "#tables" }, "Tables"), " / ", name),
    card(
      null,
      facts([["Id", id], ...[["Kind", "KindOf"], ["Primary key", "PrimaryKey"], ["Partition key", "PartitionKey"], ["Extractor", "Extractor"]].flatMap(fact)]),
      html("p", {}, link("query", `SELECT * FROM "${name}" LIMIT 100`, "Query it")),
    ),
    card("Lineage", lineage(id, known)),
    card("Columns", table(["Name", "Type", "May be NULL"], columns.map((it) => [it.column_name, it.data_type, it.is_nullable.toLowerCase()]))),
    card("Triples", table(["Relation", "Object 1", "Object 2"], about.map((it) => [it.relation, it.object1, it.object2]))),
  );
}
