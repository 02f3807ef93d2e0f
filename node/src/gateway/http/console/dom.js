// Elements are built here and nowhere else. A string always becomes text, never markup.

const SVG = "http://www.w3.org/2000/svg";
const NODE_COLOURS = 10;

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  return show(element, children);
}

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS(SVG, tag), attributes, children);

/** Replaces what `element` holds. Children that are null or false are left out. */
export function show(element, ...children) {
  const present = children.flat(Infinity).filter((child) => child != null && child !== false);
  element.replaceChildren(...present);
  return element;
}

/** A heading that is `[text]` belongs to a column of numbers. */
export function table(headings, rows) {
  const kind = (column) => (Array.isArray(headings[column]) ? "number" : null);
  const cells = (tag, row) => row.map((cell, column) => html(tag, { class: kind(column) }, cell));
  return html(
    "div",
    { class: "scroll" },
    html(
      "table",
      {},
      html("thead", {}, html("tr", {}, cells("th", headings))),
      html("tbody", {}, rows.map((row) => html("tr", {}, cells("td", row)))),
    ),
  );
}

export const card = (title, ...children) =>
  html("section", { class: "card" }, title && html("h2", {}, title), children);

export const facts = (pairs) =>
  html(
    "dl",
    { class: "facts" },
    pairs.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value))),
  );

export const link = (page, argument, ...children) =>
  html("a", { href: `#${page}/${encodeURIComponent(argument)}` }, children);

export const empty = (...children) => html("p", { class: "empty" }, children);
export const problem = (error) => html("pre", { class: "problem", role: "alert" }, error.message);
export const badge = (state) => html("span", { class: `badge ${state}` }, state);
export const count = (number) => number.toLocaleString("en");
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const time = (text) => text.slice(0, 19).replace("T", " ");

export function size(bytes) {
  if (bytes == null) return "–";
  const power = Math.min(5, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  const unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power];
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${unit}`;
}

const colours = new Map();

/** The class that gives a node its colour, which is the same on every page. */
export function colourOf(node) {
  if (!colours.has(node)) colours.set(node, `c${colours.size % NODE_COLOURS}`);
  return colours.get(node);
}

export const nodeName = (node) =>
  html("span", { class: "node" }, html("i", { class: colourOf(node) }), node);
