// Find and make elements, and show a passing message.

export const $ = (selector, within = document) => within.querySelector(selector);
export const $$ = (selector, within = document) => [...within.querySelectorAll(selector)];

/** Text among the children stays text. */
export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

/** Give `parent` these children. Those that it has already are left alone, so that none loses its focus or a click. */
export function arrange(parent, wanted) {
  for (const each of [...parent.children]) if (!wanted.includes(each)) each.remove();
  wanted.forEach((each, at) => each === parent.children[at] || parent.insertBefore(each, parent.children[at] ?? null));
}

export const clip = (text, width) => (text.length > width ? `${text.slice(0, width - 1)}…` : text);

let fading;
export function say(text, tone = "bad") {
  const toast = $("#toast");
  toast.className = `notice ${tone}`;
  toast.textContent = text;
  clearTimeout(fading);
  fading = setTimeout(() => (toast.textContent = ""), tone === "bad" ? 12000 : 4000);
}

export function unsay(tone) {
  if ($("#toast").classList.contains(tone)) $("#toast").textContent = "";
}
