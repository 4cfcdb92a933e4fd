// Opens the video that the address names, and keeps asking the server for news.

import { complain, leave } from "./api.js";
import { saveLabels, track } from "./edits.js";
import "./dialogs.js";
import "./targets.js";
import "./panels.js";
import "./commands.js";
import "./timeline.js";
import { listRecent } from "./library.js";
import { refresh } from "./player.js";
import { fit } from "./stage.js";
import { sleep, store, update } from "./store.js";

let syncedAt = 0;

// The work itself is on the server. The browser only remembers where one was in it.
function putAway() {
  const { key, video, wanted, selected } = store;
  if (video) localStorage.setItem(key, JSON.stringify({ wanted, selected }));
  saveLabels().catch(complain);
}

async function sync() {
  const { key, video } = store;
  try {
    await (key ? refresh() : listRecent());
    const wasCutOff = video?.run.active && key === store.key && store.video?.run.started === false;
    if (wasCutOff) track(video.run.target);
  } catch (error) {
    if (store.offline || key !== store.key) return;
    // Asking again would only fail again.
    update({ failure: error.message, video: null });
    if (key) location.hash = "";
  } finally {
    syncedAt = performance.now();
  }
}

function route() {
  putAway();
  if (store.key) leave(store.key).catch(complain);
  document.activeElement.blur();
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  const key = location.hash.match(/^#(\w+)$/)?.[1] ?? null;
  const { wanted = 0, selected = null } = JSON.parse(localStorage.getItem(key)) ?? {};
  store.shown?.picture.close();
  update({ key, wanted, selected, video: null, shown: null, draft: null, playing: false, following: false });
  if (key) update({ failure: null });
  fit();
  return sync();
}

addEventListener("hashchange", route);
addEventListener("pagehide", putAway);
await route();
update({ following: store.video?.run.active ?? false });
for (;;) {
  const { video, offline, locked, following } = store;
  const isBusy = !offline && (video?.reading || (video?.run.active && !video.run.outage));
  if ((video || offline) && !locked && (isBusy || performance.now() - syncedAt > 1000)) await sync();
  await sleep(isBusy && following ? 40 : 200);
}
