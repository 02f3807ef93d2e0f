// Calls to the node that served this page. The key lasts as long as the tab.

import { problem, show } from "./dom.js";

const KEY = "dunlin-key";

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const forgetKey = () => sessionStorage.removeItem(KEY);

export function keepKey(accessKey, secret) {
  const bytes = new TextEncoder().encode(`${accessKey}:${secret}`);
  sessionStorage.setItem(KEY, btoa(String.fromCharCode(...bytes)));
}

export async function send(route, options = {}) {
  const headers = { ...options.headers, authorization: `Basic ${sessionStorage.getItem(KEY)}` };
  // With no credentials of its own, the browser does not ask for any.
  const response = await fetch(`v1/${route}`, { ...options, headers, credentials: "omit" }).catch((cause) => {
    throw cause.name === "AbortError" ? cause : new Error("This node does not answer. Any other serves the console too.");
  });
  if (response.status === 401) {
    forgetKey();
    dispatchEvent(new Event("key-refused"));
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

export const ask = async (route, options) => (await send(route, options)).json();

export async function rows(script, params, signal) {
  const headers = { "content-type": "application/json" };
  const answer = await send("run", { method: "POST", headers, body: JSON.stringify({ script, params }), signal });
  return (await answer.text()).split("\n").filter(Boolean).map((line) => JSON.parse(line));
}

/**
 * Draws what `load` returns, again whenever that changes, until `signal` says that the page was left.
 * What was drawn stays through a failure, beneath its message.
 */
export async function keepShowing(element, signal, everyMs, load, draw) {
  let [last, drawn] = [null, []];
  while (!signal.aborted) {
    try {
      const news = await load();
      // A new drawing would swallow a click that is under way, or a selection.
      const isInUse = last !== null && (element.matches(":active") || !getSelection().isCollapsed);
      if (JSON.stringify(news) !== last && !isInUse) {
        const panes = () => [...element.querySelectorAll(".scroll")];
        const places = panes().map((pane) => [pane.scrollLeft, pane.scrollTop]);
        show(element, (drawn = draw(news)));
        panes().forEach((pane, number) => pane.scrollTo(...(places[number] ?? [0, 0])));
        last = JSON.stringify(news);
      }
    } catch (error) {
      last = null;
      show(element, problem(error), drawn);
    }
    await new Promise((resolve) => setTimeout(resolve, everyMs));
  }
}
