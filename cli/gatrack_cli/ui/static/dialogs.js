// Closing the dialogs, and the export.

import { request } from "./api.js";
import { allSaved } from "./edits.js";
import { $, framesLeft, make, sentence, store } from "./store.js";

const note = $("#export-note");

export function showExport() {
  const { reading, problem } = store.video;
  const untracked = (framesLeft() || reading) && "Some frames are not tracked yet, and will have no boxes.";
  note.textContent = [untracked, problem].filter(Boolean).join(" ");
  $("#export").showModal();
}

// Fetched, because a link can neither send the token nor tell of a failure.
async function download(format) {
  note.textContent = "Exporting…";
  try {
    await allSaved();
    const response = await request(`/${store.key}/export/${format}`);
    const name = decodeURIComponent(response.headers.get("Content-Disposition").split("''")[1]);
    const href = URL.createObjectURL(await response.blob());
    make("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
    $("#export").close();
  } catch (error) {
    note.textContent = sentence(`The export failed: ${store.offline ? "gatrack ui is not answering" : error.message}`);
    $("#export").showModal();
  }
}

for (const button of document.querySelectorAll("[data-format]")) {
  button.addEventListener("click", () => download(button.dataset.format));
}

for (const dialog of document.querySelectorAll("dialog")) {
  // Its content fills it, so only a click on the backdrop has the dialog itself as its target.
  dialog.addEventListener("click", ({ target }) => (target === dialog || target.closest(".close")) && dialog.close());
}
