// What this tab keeps across a reload, or a move to another page of the vault.

const keyOf = (name) => `${name} ${document.body.dataset.vault}`;

export const recall = (name) => JSON.parse(sessionStorage.getItem(keyOf(name)) ?? "[]");

/** Whether the list could be kept. One with very long values may not fit. */
export function keep(name, list) {
  try {
    sessionStorage.setItem(keyOf(name), JSON.stringify(list));
    return true;
  } catch {
    sessionStorage.removeItem(keyOf(name));
    return false;
  }
}
