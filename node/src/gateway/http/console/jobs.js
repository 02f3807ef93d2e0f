// The jobs, and each as a graph of its stages.

import { ask, keepShowing } from "./api.js";
import { badge, card, colourOf, count, counted, empty, facts, html, link, nodeName, problem, size, svg, table, time } from "./dom.js";

const [STAGE_WIDTH, GAP, PADDING, HEADING] = [232, 44, 12, 52];
const [CELL, CELLS_IN_A_ROW, MAX_CELLS] = [26, 8, 256];
const NAME_CHARS = 30;

const took = (job) => (job.seconds === null ? "–" : `${job.seconds.toFixed(2)} s`);
const sum = (job, field) => job.stages.reduce((total, stage) => total + stage[field], 0);

export function jobs(main, signal) {
  const row = (job) => [
    link("job", job.id, html("code", {}, job.id)),
    badge(job.state),
    time(job.submitted),
    took(job),
    `${sum(job, "done")} of ${sum(job, "width")}`,
    html("code", {}, job.title),
  ];
  const draw = (found) =>
    card("Jobs", found.length ? table(["Job", "State", "Submitted (UTC)", ["Took"], ["Vertices"], "Script"], found.map(row)) : empty("There are no jobs that this key may see."));
  return keepShowing(main, signal, 1000, () => ask("jobs", { signal }), draw);
}

/** Each stage's box, in the column after the last of its inputs, and level with those if it can be. */
function layOut(stages) {
  const [boxes, bottoms] = [[], []];
  for (const stage of stages) {
    const inputs = stage.inputs.map((input) => boxes[input]);
    const column = Math.max(-1, ...inputs.map((box) => box.column)) + 1;
    const height = HEADING + PADDING + CELL * Math.ceil(Math.min(stage.width, MAX_CELLS) / CELLS_IN_A_ROW);
    const y = Math.max(bottoms[column] ?? 0, inputs.length ? Math.min(...inputs.map((box) => box.y)) : 0);
    bottoms[column] = y + height + GAP / 2;
    boxes.push({ column, height, y, x: column * (STAGE_WIDTH + GAP) });
  }
  return boxes;
}

/** Its colour is its state, and its stripe that of its node. A number counts its attempts. */
function vertex({ state, node, attempts }, number) {
  const [x, y] = [PADDING + CELL * (number % CELLS_IN_A_ROW), HEADING + CELL * Math.floor(number / CELLS_IN_A_ROW)];
  return svg(
    "g",
    { class: `vertex ${state}${attempts > 1 ? " again" : ""}`, transform: `translate(${x} ${y})` },
    svg("title", {}, `Vertex ${number}: ${state}${node ? ` on ${node}` : ""}, ${counted(attempts, "attempt")}`),
    svg("rect", { width: CELL - 4, height: CELL - 9, rx: 3 }),
    node && svg("path", { d: `M0 ${CELL - 8}h${CELL - 4}v4H0z`, class: colourOf(node) }),
    attempts > 1 && svg("text", { x: CELL / 2 - 2, y: 13 }, String(attempts)),
  );
}

function graph({ stages }) {
  if (stages.length === 0) return empty("This job needed no vertices.");
  const boxes = layOut(stages);
  const edge = (from, to) => {
    const [x1, y1, x2, y2] = [from.x + STAGE_WIDTH, from.y + HEADING / 2, to.x, to.y + HEADING / 2];
    return svg("path", { class: "edge", d: `M${x1} ${y1}C${x1 + GAP} ${y1} ${x2 - GAP} ${y2} ${x2} ${y2}m-6 -4l6 4l-6 4` });
  };
  const box = (stage, number) =>
    svg(
      "g",
      { class: "stage", transform: `translate(${boxes[number].x} ${boxes[number].y})` },
      svg("rect", { width: STAGE_WIDTH, height: boxes[number].height, rx: 8 }, svg("title", {}, stage.name)),
      svg("text", { x: PADDING, y: 21, class: "name" }, stage.name.length > NAME_CHARS ? `${stage.name.slice(0, NAME_CHARS - 1)}…` : stage.name),
      svg("text", { x: PADDING, y: 40 }, `${count(stage.done)} of ${count(stage.width)} · ${counted(stage.rows, "row")}`),
      stage.vertices.slice(0, MAX_CELLS).map(vertex),
    );
  const [width, height] = [Math.max(...boxes.map((box) => box.x)) + STAGE_WIDTH + 2, Math.max(...boxes.map((box) => box.y + box.height)) + 2];
  const edges = stages.flatMap((stage, number) => stage.inputs.map((input) => edge(boxes[input], boxes[number])));
  const nodes = new Set(stages.flatMap((stage) => stage.vertices.flatMap(({ node }) => node ?? [])));
  const again = html("span", { class: "badge again" }, "run again");
  return [
    html("div", { class: "scroll" }, svg("svg", { width, height, viewBox: `-1 -1 ${width} ${height}`, class: "graph" }, edges, stages.map(box))),
    html("p", { class: "legend" }, ["queued", "running", "succeeded", "failed"].map(badge), again, [...nodes].sort().map(nodeName)),
  ];
}

export function job(main, signal, id) {
  const route = `jobs/${encodeURIComponent(id)}`;
  const cancel = () => ask(route, { method: "DELETE" }).catch((error) => main.prepend(problem(error)));
  const cancelButton = html("button", { click: cancel }, "Cancel");
  const draw = (job) => [
    html("h1", { class: "trail" }, html("a", { href: "#jobs" }, "Jobs"), " / ", job.id, " ", badge(job.state), job.seconds === null && cancelButton),
    job.error && problem({ message: job.error }),
    card(null, html("pre", {}, job.title), facts([
      ["Took", took(job)],
      ["Leader", nodeName(job.leader)],
      ["Read beside the data", size(job.bytes_local)],
      ["Read from elsewhere", size(job.bytes_remote)],
      ["Shuffled", size(job.bytes_shuffled)],
      ["Returned", size(job.bytes_returned)],
    ])),
    card("Stages", graph(job)),
  ];
  return keepShowing(main, signal, 400, () => ask(route, { signal }), draw);
}
