// Which frame is shown: seeking, playing, and keeping up with the server.

import { ask, complain, fetchFrame } from "./api.js";
import { clamp, sleep, store, targetOf, update } from "./store.js";

let loading = null;
let refused = null; // A frame that the server could not give is not asked for over and over.
let refreshes = 0;
let refreshing = null;
let plays = 0;

// One request at a time, for the newest wish, so that scrubbing never builds a queue.
async function load() {
  while (store.video && !store.dragging) {
    const { key, video: { revision, count } } = store;
    const index = Math.min(store.wanted, count - 1);
    if (store.shown?.index === index && store.shown.revision === revision) return;
    const wish = `${key} ${index} ${revision} ${count}`;
    if (wish === refused) return;
    refused = null;
    const frame = await fetchFrame(index).catch((error) => {
      if (!store.offline) refused = wish;
      update({ playing: false });
      throw error;
    });
    if (store.key !== key || store.dragging) {
      frame.picture.close();
    } else {
      store.shown?.picture.close();
      update({ shown: { ...frame, revision } });
    }
  }
}

export function show(index = store.wanted) {
  update({ wanted: index });
  return (loading ??= load().catch(complain).finally(() => (loading = null)));
}

export function seek(index) {
  update({ playing: false, following: false });
  return show(clamp(Math.round(index), 0, store.video.count - 1));
}

// At the video's own times, skipping frames where this machine cannot keep up.
export async function play() {
  const turn = ++plays;
  const { key, video } = store;
  const rate = video.rate ?? 30;
  const timeOf = (frame) => frame.time ?? frame.index / rate;
  const goesOn = () => store.playing && turn === plays && store.key === key && !store.offline;
  update({ playing: true, following: false });
  await show(store.wanted >= video.count - 1 ? 0 : store.wanted);
  const origin = performance.now() / 1000 - timeOf(store.shown);
  while (goesOn() && store.wanted < store.video.count - 1) {
    const lateS = performance.now() / 1000 - origin - timeOf(store.shown) - 1 / rate;
    await sleep(-1000 * lateS);
    if (!goesOn()) break;
    await show(Math.min(store.wanted + 1 + Math.max(0, Math.floor(lateS * rate)), store.video.count - 1));
  }
  if (turn === plays) update({ playing: false });
}

export const refresh = () => (refreshing = fetchState());

async function fetchState() {
  const [turn, key, before] = [++refreshes, store.key, store.video];
  const video = await ask("");
  if (key !== store.key) return;
  if (turn !== refreshes) return refreshing;
  if (JSON.stringify(video) !== JSON.stringify(before)) update({ video });
  if (!targetOf(store.selected)) store.selected = null;
  const followed = store.following ? video.run.frame : null;
  store.following &&= video.run.active;
  const wanted = followed ?? store.wanted;
  await show(video.reading ? wanted : Math.min(wanted, video.count - 1));
}
