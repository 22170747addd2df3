// What every page shares: requests, messages, and pickers that apply at once.

export const $ = (selector, within = document) => within.querySelector(selector);

/** The response, or an Error whose message a person can read. */
export async function request(url, options) {
  const response = await fetch(url, options).catch(() => {
    throw new Error("The server does not answer. Is `tablevault ui` still running?");
  });
  if (!response.ok) throw Object.assign(new Error(await response.text()), { status: response.status });
  return response;
}

/** If the server doubts the value, ask, and send it again on a yes. */
export async function post(url, form) {
  const body = new URLSearchParams(new FormData(form));
  try {
    return await request(url, { method: "POST", body });
  } catch (error) {
    if (error.status !== 422 || !confirm(`${error.message}\nSet it anyway?`)) throw error;
    body.set("anyway", "on");
    return request(url, { method: "POST", body });
  }
}

/** The server escapes all data, and a parsed document runs no script. */
export async function load(url) {
  return new DOMParser().parseFromString(await (await request(url)).text(), "text/html");
}

let fading;
export function say(text, tone = "bad") {
  const toast = $("#toast");
  toast.className = `notice ${tone}`;
  toast.textContent = text;
  clearTimeout(fading);
  fading = setTimeout(() => (toast.textContent = ""), tone === "bad" ? 12000 : 2500);
}

document.addEventListener("change", ({ target }) => {
  if (target.matches("[data-submits]")) target.form.requestSubmit();
});
