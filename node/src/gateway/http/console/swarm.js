// The ring, and the health of the nodes.

import { ask, keepShowing } from "./api.js";
import { badge, card, colourOf, count, counted, facts, html, nodeName, size, svg, table } from "./dom.js";

const OUTER_RADIUS = 98;
const TRACK_WIDTH = 9;

function segment(number, arcs, rank) {
  const radius = OUTER_RADIUS - TRACK_WIDTH * (rank + 0.5);
  const point = (position) => {
    const angle = (2 * Math.PI * position) / arcs;
    return `${(radius * Math.sin(angle)).toFixed(2)} ${(-radius * Math.cos(angle)).toFixed(2)}`;
  };
  return `M${point(number)}L${point(number + 1)}`;
}

/** One path for each node, through all the arcs that it is a home of. */
function ring(status, { arcs }) {
  const share = (node) => {
    const segments = arcs.flatMap((homes, number) =>
      homes.includes(node.id) ? [segment(number, arcs.length, homes.indexOf(node.id))] : [],
    );
    return svg(
      "path",
      { d: segments.join(""), class: `${colourOf(node.id)} ${node.state}`, "stroke-width": TRACK_WIDTH - 1.2 },
      svg("title", {}, `${node.id} is ${node.state}, and a home of ${segments.length} of ${arcs.length} arcs`),
    );
  };
  const up = status.nodes.filter((node) => node.bytes !== null).length;
  return svg(
    "svg",
    { viewBox: "-100 -100 200 200", class: "ring", role: "img", "aria-label": "The ring" },
    status.nodes.map(share),
    svg("text", { y: 2, class: "large" }, `${up} of ${status.nodes.length}`),
    svg("text", { y: 16 }, "nodes answer"),
  );
}

function verdict(status) {
  if (!status.available) return ["down", "Some paths have no majority, and cannot be written."];
  const more = status.tolerates === 0 ? "No more nodes may fail." : `Any ${counted(status.tolerates, "node")} may fail.`;
  return status.healthy ? ["up", `Healthy. ${more}`] : ["suspect", `Working, but not at full strength. ${more}`];
}

function draw([status, arcs], key) {
  const [state, sentence] = verdict(status);
  const row = (node) => [
    [nodeName(node.id), node.id === key.node && html("span", { class: "hint" }, " this one")],
    badge(node.state),
    node.addr,
    node.zone,
    size(node.bytes),
    html("meter", { value: node.bytes ?? 0, max: node.capacity, title: `of ${size(node.capacity)}` }),
    node.extents === null ? "–" : count(node.extents),
  ];
  const summary = facts([
    ["Stored, with copies", size(status.nodes.reduce((sum, node) => sum + node.bytes, 0))],
    ["Extents short of copies", count(status.under_replicated)],
    ["Copies moving", count(status.misplaced)],
    ["Appends deferred", count(status.deferred)],
    ["Appends undelivered", count(status.undelivered)],
    ["Epoch", `${status.epoch}${status.settled ? "" : ", changing"}`],
  ]);
  const legend = "Each of 256 arcs has the heads of some files. Its home nodes are drawn from the outside in.";
  const nodes = table(["Node", "State", "Address", "Zone", ["Stored"], "Full", ["Extents"]], status.nodes.map(row));
  return [
    html("p", { class: `verdict ${state}`, role: "status" }, sentence),
    html(
      "div",
      { class: "beside" },
      card("Ring", ring(status, arcs), html("p", { class: "hint" }, legend)),
      html("div", {}, card(null, summary), card("Nodes", nodes)),
    ),
  ];
}

export function swarm(main, signal, _, key) {
  const load = () => Promise.all([ask("status", { signal }), ask("ring", { signal })]);
  return keepShowing(main, signal, 1000, load, (news) => draw(news, key));
}
