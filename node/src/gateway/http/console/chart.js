// A result's numbers against its first column: lines over time or many rows, and otherwise bars.

import { html, svg } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [1100, 250, 64, 1090, 10, 222];
const MAX_BARS = 40;
const MAX_SERIES = 5;
const LABEL_CHAR_WIDTH = 7;

/** Round values that take in zero and all of `values`. */
function ticksFor(values) {
  const [least, most] = [Math.min(0, ...values), Math.max(0, ...values)];
  const rough = (most - least || 1) / 4;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].map((times) => times * unit).find((step) => step >= rough);
  const first = Math.floor(least / step);
  return Array.from({ length: Math.max(2, Math.ceil(most / step) - first + 1) }, (_, n) => (first + n) * step);
}

/** Where each row lies, from 0 to 1. Times lie where they belong, whatever the rows' order. */
function positions(column, rows) {
  const times = rows.map(([label]) => Date.parse(label));
  const [first, last] = [Math.min(...times), Math.max(...times)];
  const isTime = /^(date|time)/.test(column.type) && last > first;
  return [isTime, isTime ? times.map((time) => (time - first) / (last - first)) : rows.map((_, n) => (n + 0.5) / rows.length)];
}

export function chart(columns, rows) {
  const series = columns.flatMap((column, n) => (n > 0 && column.numeric ? [n] : [])).slice(0, MAX_SERIES);
  const valueOf = (row, column) => (row[column] === null ? NaN : Number(row[column]));
  const values = rows.flatMap((row) => series.map((column) => valueOf(row, column))).filter(Number.isFinite);
  if (rows.length < 2 || values.length === 0) return null;

  const [ticks, [isTime, places]] = [ticksFor(values), positions(columns[0], rows)];
  const x = (n) => LEFT + places[n] * (RIGHT - LEFT);
  const y = (value) => BOTTOM - ((value - ticks[0]) / (ticks.at(-1) - ticks[0])) * (BOTTOM - TOP);
  const label = (n) => rows[n][0] ?? "NULL";
  const inOrder = rows.map((_, n) => n).sort((a, b) => places[a] - places[b]);
  const drawn = (column) => inOrder.filter((n) => Number.isFinite(valueOf(rows[n], column)));

  const width = Math.min(80, (0.8 * (RIGHT - LEFT)) / rows.length) / series.length;
  const bars = (column, number) =>
    drawn(column).map((n) => {
      const [top, bottom] = [y(valueOf(rows[n], column)), y(0)].sort((a, b) => a - b);
      const box = { x: x(n) + width * (number - series.length / 2), y: top, width, height: bottom - top };
      return svg("rect", { ...box, class: `c${number}` }, svg("title", {}, `${label(n)}: ${rows[n][column]}`));
    });
  const line = (column, number) => {
    const points = drawn(column).map((n) => `${x(n)},${y(valueOf(rows[n], column))}`);
    return svg("polyline", { points: points.join(" "), class: `c${number}` });
  };

  const tick = (value) => [
    svg("line", { x1: LEFT, x2: RIGHT, y1: y(value), y2: y(value) }),
    svg("text", { x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" }, value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 })),
  ];
  let taken = 0;
  const labels = inOrder.map((n) => {
    const text = label(n).length > 24 ? `${label(n).slice(0, 23)}…` : label(n);
    const half = (text.length * LABEL_CHAR_WIDTH) / 2;
    if (x(n) - half < taken || x(n) + half > WIDTH) return null;
    taken = x(n) + half + 12;
    return svg("text", { x: x(n), y: BOTTOM + 18, "text-anchor": "middle" }, text);
  });
  const key = (column, number) => html("span", { class: "node" }, html("i", { class: `c${number}` }), columns[column].name);
  const marks = series.map(isTime || rows.length > MAX_BARS ? line : bars);
  return [
    html("p", { class: "legend" }, series.map(key), html("span", { class: "hint" }, "by ", columns[0].name)),
    svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, class: "chart", role: "img", "aria-label": "Chart" }, ticks.map(tick), marks, labels),
  ];
}
