// Signing in, and going from page to page. An address is #page/argument.

import { ask, forgetKey, hasKey, keepKey } from "./api.js";
import { catalog, entry } from "./catalog.js";
import { colourOf, html, problem, show } from "./dom.js";
import { file, folder } from "./files.js";
import { job, jobs } from "./jobs.js";
import { query } from "./query.js";
import { stream, streams } from "./streams.js";
import { swarm } from "./swarm.js";

// Each with the tab that it belongs to.
const PAGES = new Map([
  ["swarm", [swarm, "swarm"]],
  ["files", [folder, "files"]],
  ["file", [file, "files"]],
  ["tables", [catalog, "tables"]],
  ["table", [entry, "tables"]],
  ["streams", [streams, "streams"]],
  ["stream", [stream, "streams"]],
  ["query", [query, "query"]],
  ["jobs", [jobs, "jobs"]],
  ["job", [job, "jobs"]],
]);
const TABS = { swarm: "Swarm", files: "Files", tables: "Tables", streams: "Streams", query: "Query", jobs: "Jobs" };

let key = null;
let leaving = new AbortController();

const brand = () => html("span", { class: "brand" }, html("img", { src: "console/icon.svg", alt: "" }), "Dunlin");

function signIn(message) {
  key = null;
  leaving.abort();
  const name = html("input", { autocomplete: "username", required: true, spellcheck: "false" });
  const secret = html("input", { type: "password", autocomplete: "current-password", required: true });
  const submit = (event) => {
    event.preventDefault();
    keepKey(name.value.trim(), secret.value.trim());
    enter();
  };
  const form = html(
    "form",
    { class: "card sign-in", submit },
    html("h1", {}, brand()),
    html("label", {}, "Access key", name),
    html("label", {}, "Secret key", secret),
    message && problem({ message }),
    html("button", { class: "primary" }, "Sign in"),
    html("p", { class: "hint" }, html("code", {}, "dunlin keys create NAME"), " makes a key."),
  );
  show(document.body, form);
  name.focus();
}

async function enter() {
  try {
    key = await ask("key");
    (await ask("status")).nodes.forEach((node) => colourOf(node.id));
    turnPage();
  } catch (error) {
    if (hasKey()) signIn(error.message);
  }
}

function signOut() {
  forgetKey();
  // So that nothing which this key has seen is left for the next.
  location.replace(location.pathname);
}

function turnPage() {
  if (!key) return;
  leaving.abort();
  leaving = new AbortController();
  const [name, argument = ""] = location.hash.slice(1).split("/");
  const [page, current] = PAGES.get(name) ?? PAGES.get("swarm");
  const tab = ([id, title]) => html("a", { href: `#${id}`, "aria-current": id === current && "page" }, title);
  const limits = [key.read_only && "read-only", key.prefix && `within ${key.prefix}`].filter(Boolean);
  const main = html("main");
  const header = html(
    "header",
    {},
    brand(),
    html("nav", {}, Object.entries(TABS).map(tab)),
    html("span", { class: "hint" }, [key.access_key, ...limits].join(" · ")),
    html("button", { click: signOut }, "Sign out"),
  );
  show(document.body, header, main);
  document.title = `${TABS[current]} · Dunlin`;
  const open = async () => page(main, leaving.signal, decodeURIComponent(argument), key);
  open().catch((error) => show(main, problem(error)));
}

addEventListener("hashchange", turnPage);
addEventListener("key-refused", () => signIn("That key is wrong, or has been revoked."));
hasKey() ? enter() : signIn();
