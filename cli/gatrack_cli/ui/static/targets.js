// The list of targets, each with its label and how it fares on the shown frame.

import { rename, typedLabels } from "./edits.js";
import { $, colourOf, markHere, objectOf, onChange, rulingMark, scoreText, store, update } from "./store.js";

const list = $("#targets");

function create(id) {
  const item = $("#target").content.firstElementChild.cloneNode(true);
  item.dataset.id = id;
  item.style.setProperty("--colour", colourOf(id));
  item.querySelector(".number").textContent = id;
  item.addEventListener("click", () => update({ selected: id }));
  item.addEventListener("focusin", () => update({ selected: id }));
  item.addEventListener("input", (event) => typedLabels.set(id, event.target.value.trim()));
  item.addEventListener("focusout", () => typedLabels.has(id) && rename());
  return item;
}

// Words, and a class.
function status(target) {
  const [object, mark] = [objectOf(target.id), rulingMark(target)];
  if (!mark || mark.end) return [mark ? "ended" : "starts later"];
  if (markHere(target)) return ["marked"];
  if (!object) return ["not tracked"];
  if (!object.box) return ["lost", "lost"];
  return [scoreText(object.score), object.score < store.video.sure ? "unsure" : ""];
}

onChange(() => {
  const targets = store.video?.targets ?? [];
  $("#no-targets").hidden = targets.length > 0;
  // Rows stay in place, or typing in one would be cut short and go on as shortcuts.
  for (const item of [...list.children]) {
    if (!targets.some(({ id }) => String(id) === item.dataset.id)) item.remove();
  }
  targets.forEach((target, index) => {
    const next = list.children[index] ?? null;
    const item = next?.dataset.id === String(target.id) ? next : list.insertBefore(create(target.id), next);
    const [input, [textContent, kind = ""]] = [item.querySelector("input"), status(target)];
    const wasSelected = item.classList.contains("selected");
    if (item.classList.toggle("selected", target.id === store.selected) && !wasSelected) item.scrollIntoView({ block: "nearest" });
    const isTyped = typedLabels.has(target.id) || (input === document.activeElement && input.value !== input.defaultValue);
    if (!isTyped && !store.saving && input.value !== target.label) input.value = target.label;
    input.defaultValue = target.label;
    Object.assign(item.querySelector(".status"), { textContent, className: `status ${kind}` });
  });
});
