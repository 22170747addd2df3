// Ask the server, and turn each way that it can fail into a message that a person can read.

const NO_ANSWER = "The server does not answer. Is `tablevault ui` still running?";

export function link(parts, query = {}) {
  const path = document.body.dataset.root + parts.map(encodeURIComponent).join("/");
  return `${path}?${new URLSearchParams(query)}`;
}

/** An error has the response's `status`, if there was one, and the fields of its JSON. */
async function request(url, options) {
  let response, text;
  try {
    response = await fetch(url, options);
    text = await response.text();
  } catch {
    throw new Error(NO_ANSWER);
  }
  if (response.ok) return text;
  const details = response.headers.get("content-type")?.includes("json") ? JSON.parse(text) : {};
  throw Object.assign(new Error(text), details, { status: response.status });
}

export async function post(url, fields) {
  const options = { method: "POST", body: new URLSearchParams(fields), headers: { Accept: "application/json" } };
  return JSON.parse(await request(url, options));
}

/** The server escapes all data, and a parsed document runs no script. */
export async function load(url) {
  return new DOMParser().parseFromString(await request(url), "text/html");
}

/** A function that runs `job`, but never twice at once: calls made meanwhile become one more run, and wait for it. */
export function oneAtATime(job) {
  let running = Promise.resolve();
  let next = null;
  function start() {
    next = null;
    return job();
  }
  return () => (next ??= running = running.then(start, start));
}

/** Load a part of the page again from its `data-source`. A failure leaves it as it was: the tray tells of a lost server. */
export async function reload(selector, more = []) {
  const url = new URL(document.querySelector(selector).dataset.source, location);
  for (const [name, value] of more) url.searchParams.append(name, value);
  const fresh = await load(url).catch(() => null);
  if (fresh) document.querySelector(selector).replaceChildren(...fresh.body.children);
}
