// Folders, and where a file's extents lie.

import { ask, send } from "./api.js";
import { card, colourOf, count, counted, empty, facts, html, link, nodeName, problem, show, size, svg, table, time } from "./dom.js";

const PAGE = 500;
const PREVIEW_BYTES = 4096;
const EXTENTS_LISTED = 100;
const MAP_WIDTH = 1000;

const STALE = "No majority answers, so this may lack the latest writes.";
const warnIfStale = (answer) => answer.stale && html("p", { class: "verdict suspect" }, STALE);

function trail(path) {
  const names = path.split("/").slice(1);
  const folderUpTo = (depth) => `/${names.slice(0, depth + 1).join("/")}/`;
  const folders = names.slice(0, -1).map((name, depth) => [link("files", folderUpTo(depth), name), " / "]);
  return html("h1", { class: "trail" }, link("files", "/", "Files"), " / ", folders, names.at(-1));
}

export async function folder(main, signal, path) {
  path ||= "/";
  const rows = [];
  async function addPage(after) {
    const wanted = new URLSearchParams({ folder: path, limit: PAGE, consistency: "available", ...(after && { after }) });
    const page = await ask(`list?${wanted}`, { signal });
    const name = (full) => full.slice(path.length) || "(no name)";
    rows.push(
      ...page.folders.map((full) => [link("files", full, name(full)), "", ""]),
      ...page.files.map((file) => [link("file", file.path, name(file.path)), size(file.size - file.start), time(file.modified)]),
    );
    const more = () => addPage(page.next).catch((error) => main.append(problem(error)));
    const nothing = empty("There are no files here. ", html("code", {}, "dunlin put LOCAL PATH"), " stores one.");
    const listing = rows.length ? table(["Name", ["Size"], "Modified (UTC)"], rows) : nothing;
    show(main, trail(path), warnIfStale(page), card(null, listing, page.next && html("button", { click: more }, "More")));
  }
  await addPage();
}

/** A row for each node, on which its extents lie as they do in the file. */
function map(stat) {
  const x = (offset) => (MAP_WIDTH * (offset - stat.start)) / (stat.size - stat.start);
  const gap = stat.extents.length < MAP_WIDTH / 8 ? 2 : 0;
  const strip = (holds, colour) => {
    const box = ({ offset, length }) => `M${x(offset)} 0h${Math.max(0.5, x(offset + length) - x(offset) - gap)}v1H${x(offset)}z`;
    const path = svg("path", { d: stat.extents.filter(holds).map(box).join(""), class: colour });
    return svg("svg", { viewBox: `0 0 ${MAP_WIDTH} 1`, preserveAspectRatio: "none" }, path);
  };
  const nodes = [...new Set(stat.extents.flatMap((extent) => extent.nodes))].sort();
  const isLost = (extent) => extent.nodes.length === 0;
  return html(
    "div",
    { class: "map" },
    nodes.map((node) => [nodeName(node), strip((extent) => extent.nodes.includes(node), colourOf(node))]),
    stat.extents.some(isLost) && [html("span", {}, "on no node that answers"), strip(isLost, "lost")],
  );
}

function extents(stat) {
  if (stat.extents.length === 0) return empty("The file has no bytes.");
  const row = (extent) => [count(extent.offset), size(extent.length), extent.nodes.map(nodeName)];
  const listed = table([["Offset"], ["Length"], "Nodes"], stat.extents.slice(0, EXTENTS_LISTED).map(row));
  const summary = stat.extents.length > EXTENTS_LISTED ? `List the first ${EXTENTS_LISTED}` : "List them";
  return [map(stat), html("details", {}, html("summary", {}, summary), listed)];
}

export async function file(main, signal, path) {
  const name = encodeURIComponent(path);
  const stat = await ask(`stat/${name}?consistency=available`, { signal });
  const about = facts([
    ["Size", size(stat.size - stat.start)],
    ["Modified (UTC)", time(stat.modified)],
    ["Copies", String(stat.copies)],
    ["Version", String(stat.version)],
    ["Appends", stat.sealed ? "sealed" : "allowed"],
    ["Expires (UTC)", stat.expires ? time(stat.expires) : "never"],
  ]);
  const quoted = path.replace(/[*?[{\\]/g, "\\$&").replaceAll('"', '""');
  const [front, script] = [html("pre", { class: "preview" }), `SELECT * FROM "${quoted}" LIMIT 100`];
  const preview = stat.size > stat.start && card("First bytes", front, link("query", script, "Query this file"));
  show(main, trail(path), warnIfStale(stat), card(null, about), card(counted(stat.extents.length, "extent"), extents(stat)), preview);
  await send(`files/${name}?length=${PREVIEW_BYTES}&consistency=available`, { signal })
    .then((response) => response.text())
    .then((text) => show(front, text.includes("\0") ? "They are not text." : text))
    .catch((error) => front.replaceWith(problem(error)));
}
