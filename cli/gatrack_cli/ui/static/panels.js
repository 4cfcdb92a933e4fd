// The words around the picture: title, banner, hint, position and progress.

import { seek } from "./player.js";
import { $, corrected, framesLeft, nameOf, onChange, sentence, store, targetOf } from "./store.js";

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const write = (selector, text) => $(selector).textContent !== text && ($(selector).textContent = text);

function clock(seconds) {
  const ms = Math.round(1000 * seconds);
  return `${Math.floor(ms / 60000)}:${((ms % 60000) / 1000).toFixed(3).padStart(6, "0")}`;
}

function banner({ offline, locked, failure, video }) {
  if (locked) return "This page needs the address that gatrack ui printed when it last started, token and all. Open that to carry on.";
  if (offline) return "gatrack ui is not answering. Your work is saved: start the command again and open its address, and this page carries on.";
  if (!video) return failure ? sentence(failure) : "";
  const { outage, problem } = video.run;
  if (outage) return `Tracking is paused: ${outage}. The track so far is kept, and goes on by itself when the server is back.`;
  const stopped = problem && `Tracking stopped: ${sentence(problem)} The track so far is kept; press Track to go on.`;
  return [stopped, video.problem].filter(Boolean).join(" ");
}

function hint({ video, selected, overlays }) {
  const how = video.model.clicks ? "Click an object or drag a box" : "Drag a box";
  if (!overlays) return "Boxes and masks are hidden. H shows them.";
  if (corrected() !== null) return `${how} to correct “${nameOf(targetOf(selected))}” from this frame on. N starts a new target.`;
  const refine = video.model.clicks && selected !== null ? " Shift + click adds to the mask, Alt + click takes away." : "";
  return `${how} to add a target.${refine}${framesLeft() && !video.run.active ? " Enter tracks." : ""}`;
}

function runProgress({ run }) {
  const left = `${counted(framesLeft(), "frame")} left`;
  if (run.outage || store.offline) return `Paused, ${left}`;
  const seconds = Math.round(framesLeft() * run.frame_s);
  const time = seconds < 90 ? `${seconds} s` : `${Math.round(seconds / 60)} min`;
  return `Tracking, ${left}${seconds >= 5 ? `, about ${time}` : ""}`;
}

function idleProgress({ run, targets, reading, problem }) {
  if (store.saving) return "Working…";
  if (framesLeft()) return `${counted(framesLeft(), "frame")} to track`;
  if (!targets.length || reading || run.problem) return "";
  return problem ? "Tracked as far as the video could be read" : "All tracked";
}

function progress({ video }) {
  const reading = video.reading && `Reading the video: ${counted(video.count, "frame")}`;
  return [reading, video.run.active ? runProgress(video) : idleProgress(video)].filter(Boolean).join(" · ");
}

onChange(() => {
  const { video, shown } = store;
  document.body.classList.toggle("open", Boolean(video));
  document.title = video ? `${video.name} · gatrack` : "gatrack";
  write("#name", video?.name ?? "gatrack");
  write("#facts", video ? `${video.width} × ${video.height} · model ${video.model.name}` : "");
  write("#banner", banner(store));
  $("#banner").hidden = !banner(store);
  if (!video || !shown) return;
  write("#hint", hint(store));
  write("#progress", progress(store));
  write("#position", `/ ${video.count - 1}    ${shown.time === null ? "" : clock(shown.time)}`);
  if ($("#frame") !== document.activeElement) $("#frame").value = $("#frame").defaultValue = shown.index;
  const icon = store.playing ? "#i-pause" : "#i-play";
  if ($("#play-icon").getAttribute("href") !== icon) $("#play-icon").setAttribute("href", icon);
  write("[data-do=track]", video.run.active ? "Stop" : "Track");
  $("[data-do=track]").classList.toggle("stop", video.run.active);
});

$("#frame").addEventListener("focus", ({ target }) => target.select());
$("#frame").addEventListener("change", ({ target }) => /^\s*\d+\s*$/.test(target.value) && seek(Number(target.value)));
