// What the keys and the buttons do. The help and the buttons' tips are made from this table.

import { ask, complain, say } from "./api.js";
import { showExport } from "./dialogs.js";
import * as edits from "./edits.js";
import { cancelDrag } from "./gestures.js";
import { play, seek } from "./player.js";
import { fit } from "./stage.js";
import { $, make, markHere, onChange, rulingMark, store, targetOf, update } from "./store.js";

const selected = () => targetOf(store.selected);
const canEnd = () => rulingMark(selected())?.end === undefined && selected()?.marks[0].frame < store.shown.index;
const step = (frames) => () => seek(Math.min(store.wanted, store.video.count - 1) + frames);

// To the nearest of some places, each a frame and a target. After the last comes the first.
function jump(places, direction, what) {
  if (!places.length) return say(`There is no ${what}.`);
  const order = (a, b) => direction * (a[0] - b[0] || a[1] - b[1]);
  const next = places.sort(order).find((place) => order(place, [store.wanted, store.selected ?? -1]) > 0);
  if (!next) say(`Back at the ${direction > 0 ? "first" : "last"} ${what}.`);
  const [frame, target] = next ?? places[0];
  update({ selected: target < 0 ? null : target });
  seek(frame);
}

const toMark = (direction) => () => {
  const marks = (selected() ? [selected()] : store.video.targets).flatMap((target) => target.marks);
  jump(marks.map((mark) => [mark.frame, store.selected ?? -1]), direction, "mark");
};
const toDoubt = (direction) => () =>
  ask("/doubts").then((places) => jump(places, direction, "frame where a target becomes lost or unsure"), complain);

const cycle = (by) => () => {
  const { targets } = store.video;
  const index = selected() ? targets.indexOf(selected()) + by : Math.min(by, 0);
  update({ selected: targets.at(index % targets.length)?.id ?? null });
};

// Each has its keys, its words, its deed and, unless it always applies, its condition.
const COMMANDS = {
  track: [["Enter"], "Track, or stop", () => (store.video.run.active ? edits.stop() : edits.track())],
  trackOne: [["Shift+Enter"], "Track only the selected target", () => edits.track(store.selected), selected],
  play: [["Space"], "Play or pause", () => (store.playing ? seek(store.shown.index) : play())],
  back: [["←"], "One frame back", step(-1)],
  forward: [["→"], "One frame on", step(1)],
  farBack: [["Shift+←"], "Ten frames back", step(-10)],
  farForward: [["Shift+→"], "Ten frames on", step(10)],
  first: [["Home"], "First frame", step(-Infinity)],
  last: [["End"], "Last frame", step(Infinity)],
  nextMark: [["M"], "Next mark", toMark(1)],
  lastMark: [["Shift+M"], "Previous mark", toMark(-1)],
  nextDoubt: [["D"], "Next doubt: a target becomes lost or unsure", toDoubt(1)],
  lastDoubt: [["Shift+D"], "Previous doubt", toDoubt(-1)],
  add: [["N", "Escape"], "Select nothing, so that the next box is a new target", () => update({ selected: null })],
  below: [["↓"], "Select the next target", cycle(1)],
  above: [["↑"], "Select the previous target", cycle(-1)],
  label: [["L"], "Edit its label", () => $(`#targets [data-id="${store.selected}"] input`)?.select(), selected],
  end: [["E"], "End it: it is absent from this frame on", () => edits.end(store.selected, store.shown.index), canEnd],
  unmark: [["Delete", "Backspace"], "Remove its mark on this frame", () => edits.unmark(store.selected, store.shown.index), () => markHere(selected())],
  remove: [["Shift+Delete", "Shift+Backspace"], "Delete it from all frames", () => edits.remove(store.selected), selected],
  undo: [["Ctrl+Z"], "Undo", () => edits.travel("undo"), () => store.video.undo || store.saving],
  redo: [["Ctrl+Shift+Z", "Ctrl+Y"], "Redo", () => edits.travel("redo"), () => store.video.redo || store.saving],
  overlays: [["H"], "Hide or show boxes and masks", () => update({ overlays: !store.overlays })],
  fit: [["F"], "Fit the picture", fit],
  export: [["X"], "Export", showExport, () => store.video.targets.length],
  help: [["?"], "Help", () => $("#help").showModal()],
};
const REPEATABLE = ["back", "forward", "nextDoubt", "undo", "redo"];
const KEY_NAMES = { " ": "Space", ArrowLeft: "←", ArrowRight: "→", ArrowUp: "↑", ArrowDown: "↓" };

function applies(name) {
  const [, , , condition = () => true] = COMMANDS[name];
  return name === "help" || Boolean(store.video && store.shown && condition());
}

function chord({ key, ctrlKey, metaKey, shiftKey, altKey }) {
  const name = KEY_NAMES[key] ?? (key.length === 1 ? key.toUpperCase() : key);
  return [altKey && "Alt", (ctrlKey || metaKey) && "Ctrl", shiftKey && key !== "?" && "Shift", name].filter(Boolean).join("+");
}

addEventListener("keydown", (event) => {
  if (event.target.matches("input")) {
    if (event.key === "Escape" && !event.isComposing) {
      event.target.value = event.target.defaultValue;
      edits.typedLabels.delete(store.selected);
    }
    if (["Enter", "Escape"].includes(event.key) && !event.isComposing) event.target.blur();
    return;
  }
  if (store.dragging) return void (event.key === "Escape" && cancelDrag());
  const pressesControl = event.target.matches("button, a") && ["Enter", " "].includes(event.key);
  const name = Object.keys(COMMANDS).find((each) => COMMANDS[each][0].includes(chord(event)));
  if (!name || pressesControl || $("dialog[open]") || !applies(name)) return;
  event.preventDefault();
  if (!event.repeat || event.key.startsWith("Arrow")) COMMANDS[name][2]();
});

// A double click counts once. Its second half would stop the run or close the dialog that the first began.
addEventListener("click", (event) => {
  const control = event.target.closest("button, dialog");
  if (!control || event.detail < 2 || REPEATABLE.includes(control.dataset.do)) return;
  event.stopPropagation();
  if (control.matches("button")) control.blur();
}, { capture: true });

addEventListener("click", (event) => {
  const button = event.target.closest("[data-do]");
  if (!button) return;
  if (event.detail) button.blur(); // After a click, Space and Enter are the page's again.
  if (applies(button.dataset.do)) COMMANDS[button.dataset.do][2]();
});

for (const button of document.querySelectorAll("[data-do]")) {
  const [[key], words] = COMMANDS[button.dataset.do];
  button.title = `${words} (${key})`;
}
for (const [[key], words] of Object.values(COMMANDS)) {
  $("#keys").append(make("dt", {}, key.replaceAll("+", " + ")), make("dd", {}, words));
}

onChange(() => {
  for (const button of document.querySelectorAll("[data-do]")) button.disabled = !applies(button.dataset.do);
});
