// The editor and its result. Both outlast a visit to another page, so a job can be watched meanwhile.

import { ask } from "./api.js";
import { chart } from "./chart.js";
import { card, counted, empty, html, link, problem, show, table } from "./dom.js";

const EXAMPLE = 'SELECT status, COUNT(*) AS hits FROM "/logs/*.log" GROUP BY status ORDER BY status';

const editor = html("textarea", { rows: 5, spellcheck: "false", placeholder: EXAMPLE, "aria-label": "Script" });
const button = html("button", { class: "primary", click: () => (running ? running.abort() : run()) }, "Run");
const progress = html("span", { class: "hint", role: "status" });
const result = html("div", { class: "result" }, card(null, empty("Rows will show here. Ctrl+Enter runs the script.")));
let running = null;

editor.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !running) run();
});

function draw({ columns, rows, warnings }) {
  const headings = columns.map(({ name, type, numeric }) => {
    const heading = html("span", { title: type }, name);
    return numeric ? [heading] : heading;
  });
  const cell = (value) => value ?? html("span", { class: "hint" }, "NULL");
  const picture = chart(columns, rows);
  return [
    warnings.map((warning) => html("pre", { class: "verdict suspect" }, warning)),
    picture && card(null, picture),
    card(null, rows.length ? table(headings, rows.map((row) => row.map(cell))) : empty("There are no rows.")),
  ];
}

async function run() {
  const began = performance.now();
  running = new AbortController();
  show(button, "Stop");
  show(progress, "Running. ", html("a", { href: "#jobs" }, "Watch the job"));
  try {
    const answer = await ask("run?format=table", { method: "POST", body: editor.value, signal: running.signal });
    const [rows, seconds] = [counted(answer.rows.length, "row"), ((performance.now() - began) / 1000).toFixed(2)];
    show(progress, `${answer.truncated ? "The first " : ""}${rows} in ${seconds} s`, answer.job && [" · ", link("job", answer.job, "job ", answer.job)]);
    show(result, draw(answer));
  } catch (error) {
    const stopped = "Stopped. A script that has an OUTPUT goes on until it is cancelled under Jobs, and what it has committed stays.";
    show(progress, running.signal.aborted && stopped);
    show(result, !running.signal.aborted && problem(error));
  }
  running = null;
  show(button, "Run");
}

/** A script in the address is put in the editor, and never run: a link must not act for its reader. */
export function query(main, _, script) {
  if (script) editor.value = script;
  show(main, card(null, editor, html("div", { class: "actions" }, button, progress)), result);
  editor.focus();
}
