// Choosing a video: a file from this computer, or a recent one.

import { complain, request, say } from "./api.js";
import { $, make, onChange, store } from "./store.js";

export async function listRecent() {
  const videos = await (await request("")).json();
  $("#recent-title").hidden = !videos.length;
  $("#recent").replaceChildren(...videos.map(({ key, name, opened }) => {
    const when = new Date(1000 * opened).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
    const title = `Remove ${name} from this list. Its marks and tracks are kept`;
    const remove = make("button", { className: "icon", title, ariaLabel: title, onclick: () => forget(key) }, "×");
    return make("li", { className: "row" }, make("a", { href: `#${key}` }, make("b", {}, name), make("span", {}, when)), remove);
  }));
}

const forget = (key) => request(`/${key}`, { method: "DELETE" }).then(listRecent).catch(complain);

async function upload(file) {
  if (!file) return;
  say(`Opening ${file.name}…`);
  $("#choose").disabled = true;
  try {
    await file.slice(0, 1).arrayBuffer().catch(() => {
      throw new Error(`Cannot read ${file.name}. For a folder of images, run: gatrack ui FOLDER`);
    });
    const response = await request(`?name=${encodeURIComponent(file.name)}`, { method: "POST", body: file });
    location.hash = (await response.json()).key;
    $("#toast").hidden = true;
  } catch (error) {
    complain(error);
  }
  $("#choose").disabled = false;
  $("#file").value = "";
}

// Or an outdated list would show for a moment on coming back.
onChange(() => store.video && $("#recent").replaceChildren());
$("#choose").addEventListener("click", () => $("#file").click());
$("#file").addEventListener("change", ({ target }) => upload(target.files[0]));
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  event.preventDefault();
  upload(event.dataTransfer.files[0]);
});
