// Requests to the server, and what is said when they fail.

import { $, store, update } from "./store.js";

const TOKEN = "gatrack-token";
const underWay = new Set();
let toastTimer;

// Unlike a cookie, this storage is the port's own. It gives the token to older tabs, too.
const given = new URLSearchParams(location.search).get("token");
if (given) {
  localStorage.setItem(TOKEN, given);
  history.replaceState(null, "", `/${location.hash}`);
}
addEventListener("storage", ({ key }) => key === TOKEN && update({ locked: false }));

export function say(message) {
  Object.assign($("#toast"), { textContent: message, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("#toast").hidden = true), 3000 + 50 * message.length);
}

// A lost connection has its own banner.
export function complain(error) {
  if (!store.offline) say(error.message);
}

export async function request(path, options = {}) {
  const token = localStorage.getItem(TOKEN);
  const headers = { ...options.headers, Authorization: `Bearer ${encodeURIComponent(token)}` };
  const sent = fetch(`/api/videos${path}`, { ...options, headers });
  underWay.add(sent);
  const response = await sent.finally(() => underWay.delete(sent)).catch((error) => {
    update({ offline: true });
    throw error;
  });
  const offline = response.status === 401;
  if (offline || store.offline) update({ offline, locked: offline && token === localStorage.getItem(TOKEN) });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  throw new Error(detail ?? `gatrack ui failed (${response.status}); see its terminal`);
}

// Lets the server close a video. An earlier request that came after this would open it again.
export async function leave(key) {
  await Promise.allSettled(underWay);
  if (key !== store.key) await request(`/${key}/leave`, { method: "POST" });
}

// About the open video.
export async function ask(path, method = "GET", body = undefined, keepalive = false) {
  const options = { method, keepalive, body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  return (await request(`/${store.key}${path}`, options)).json();
}

export async function fetchFrame(index) {
  const bytes = new Uint8Array(await (await request(`/${store.key}/frames/${index}`)).arrayBuffer());
  const split = bytes.indexOf(10);
  const facts = JSON.parse(new TextDecoder().decode(bytes.subarray(0, split)));
  const picture = await createImageBitmap(new Blob([bytes.subarray(split + 1)], { type: "image/jpeg" }));
  return { ...facts, picture };
}
