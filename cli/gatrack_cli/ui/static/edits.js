// Changes to the project. They go to the server one at a time, in the order they were made.

import { ask, complain, say } from "./api.js";
import { refresh, seek } from "./player.js";
import { framesLeft, store, targetOf, update } from "./store.js";

let queue = Promise.resolve();
export const typedLabels = new Map(); // By target, until they are sent.
export const allSaved = () => queue;

function edit(change) {
  const { key } = store;
  update({ saving: store.saving + 1 });
  queue = queue
    .then(async () => {
      if (store.key !== key) return;
      await change();
      await refresh();
    })
    .catch((error) => (store.offline ? say("That change was not saved.") : complain(error)))
    .finally(() => update({ saving: store.saving - 1 }));
  return queue;
}

// `shape` may be a function, to build on the edits that are still under way.
export function mark(target, frame, shape) {
  return edit(async () => {
    const body = { target, frame, ...(typeof shape === "function" ? shape() : shape) };
    update({ selected: (await ask("/marks", "POST", body)).target });
  });
}

// These requests outlive the page, so that a reload in the middle of a word loses nothing.
export function saveLabels() {
  const sent = [...typedLabels].map(([target, label]) => ask(`/targets/${target}`, "PUT", { label }, true));
  typedLabels.clear();
  return Promise.all(sent);
}

export const rename = () => edit(saveLabels);
export const end = (target, frame) => edit(() => ask(`/targets/${target}/end?frame=${frame}`, "POST"));
export const unmark = (target, frame) => edit(() => ask(`/targets/${target}/marks?frame=${frame}`, "DELETE"));
export const remove = (target) => edit(() => ask(`/targets/${target}`, "DELETE"));
export const stop = () => edit(() => ask("/run", "DELETE"));

export function travel(direction) {
  return edit(async () => {
    const changed = await ask(`/history/${direction}`, "POST");
    if (!changed) return;
    update({ selected: changed[0] });
    if (changed[1] !== null) seek(changed[1]);
  });
}

export function track(target = null) {
  return edit(async () => {
    const isComing = store.video.reading && store.video.targets.length;
    if (!isComing && !(target === null ? framesLeft() : targetOf(target)?.left)) {
      return say(store.video.targets.length ? "Nothing is left to track." : "Mark an object first.");
    }
    await ask(target === null ? "/run" : `/run?target=${target}`, "POST");
    update({ playing: false, following: true });
  });
}
