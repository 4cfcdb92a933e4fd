// Drawing the frame with its masks and boxes, under a zoom.

import { $, clamp, colourOf, fresh, markHere, nameOf, onChange, scoreText, store, targetOf, update } from "./store.js";
import { drawTags } from "./tags.js";

const canvas = $("#stage");
const MARGIN = 10;
const view = { zoom: 1, x: 0.5, y: 0.5 }; // The centre, as shares of the frame.

// A frame's pixel (x, y) is drawn at (left + x * scale, top + y * scale).
export function placement() {
  const { width, height } = store.video;
  const [across, down] = [canvas.clientWidth, canvas.clientHeight];
  const scale = view.zoom * Math.min((across - 2 * MARGIN) / width, (down - MARGIN) / height);
  const kept = (centre, share) => (share >= 1 ? 0.5 : clamp(centre, share / 2, 1 - share / 2));
  view.x = kept(view.x, (across - 2 * MARGIN) / (width * scale));
  view.y = kept(view.y, (down - MARGIN) / (height * scale));
  return { scale, left: across / 2 - view.x * width * scale, top: (down + MARGIN) / 2 - view.y * height * scale };
}

export function toFrame(event) {
  const { scale, left, top } = placement();
  const bounds = canvas.getBoundingClientRect();
  return [(event.clientX - bounds.left - left) / scale, (event.clientY - bounds.top - top) / scale];
}

// Brings the frame's `point` under the pointer.
export function pan(point, event) {
  const [x, y] = toFrame(event);
  view.x += (point[0] - x) / store.video.width;
  view.y += (point[1] - y) / store.video.height;
  update();
}

export function zoom(factor, event) {
  const point = toFrame(event);
  view.zoom = clamp(view.zoom * factor, 1, 32);
  pan(point, event);
}

export function fit() {
  view.zoom = 1;
  update();
}

// COCO's runs go down the columns, background first.
function maskPath(counts, height) {
  const path = new Path2D();
  let at = 0;
  counts.forEach((count, index) => {
    const stop = at + count;
    while (index % 2 && at < stop) {
      const length = Math.min(stop - at, height - (at % height));
      path.rect(Math.floor(at / height), at % height, 1, length);
      at += length;
    }
    at = stop;
  });
  return path;
}

// The outline is where the mask differs from itself, shifted. A tint alone vanishes on its own colour.
function drawMask(context, path, colour, lineWidth) {
  Object.assign(context, { fillStyle: `${colour}60` }).fill(path);
  for (const shift of [{ e: lineWidth }, { f: lineWidth }]) {
    const edges = new Path2D(path);
    edges.addPath(path, shift);
    Object.assign(context, { fillStyle: "#fffd" }).fill(edges, "evenodd");
  }
}

function drawBox(context, [x, y, width, height], colour, isSelected) {
  for (const [style, lineWidth] of [["#0008", 3.5], [colour, isSelected ? 2 : 1.5]]) {
    Object.assign(context, { strokeStyle: style, lineWidth }).strokeRect(x, y, width, height);
  }
  if (!isSelected) return;
  Object.assign(context, { fillStyle: "#fff", strokeStyle: "#000a", lineWidth: 1 });
  const middle = Math.min(width, height) > 30 ? [[0.5, 0.5]] : []; // It would hide a small target.
  for (const [across, down] of [[0, 0], [1, 0], [0, 1], [1, 1], ...middle]) {
    const handle = [x + across * width - 3, y + down * height - 3, 6, 6];
    context.fillRect(...handle);
    context.strokeRect(...handle);
  }
}

function drawClick(context, [x, y], colour) {
  context.beginPath();
  context.arc(x, y, 4.5, 0, 2 * Math.PI);
  Object.assign(context, { fillStyle: colour, strokeStyle: "#fff", lineWidth: 1.5 }).fill();
  context.stroke();
}

function draw() {
  const context = fresh(canvas);
  const { video, shown, draft } = store;
  if (!video || !shown) return;
  const { scale, left, top } = placement();
  const at = ([x, y]) => [left + x * scale, top + y * scale];
  const around = (box) => [...at(box), box[2] * scale, box[3] * scale];
  const drafted = draft?.frame === shown.index ? draft : null;
  const objects = shown.objects.filter(({ target }) => store.overlays && targetOf(target) && target !== drafted?.target);

  context.save();
  context.transform(scale, 0, 0, scale, left, top);
  context.imageSmoothingEnabled = scale < 6;
  context.drawImage(shown.picture, 0, 0);
  for (const { target, mask } of objects) {
    if (mask) drawMask(context, maskPath(mask, video.height), colourOf(target), 1.5 / scale);
  }
  context.restore();

  const tags = [];
  for (const { target, box, score } of objects) {
    const name = nameOf(targetOf(target)).replace(/^(.{28}).{2,}/su, "$1…");
    if (!box) {
      tags.push({ texts: [`${name} is lost`], colour: "#f87171" });
      continue;
    }
    const mark = markHere(targetOf(target));
    context.setLineDash(score < video.sure && !mark ? [6, 4] : []);
    drawBox(context, around(box), colourOf(target), target === store.selected);
    context.setLineDash([]);
    const texts = [`${name} · ${mark ? "marked" : scoreText(score)}`, `#${target}`];
    tags[target === store.selected ? "unshift" : "push"]({ texts, box: around(box), colour: colourOf(target) });
    for (const point of mark?.positive ?? []) drawClick(context, at(point), "#16a34a");
    for (const point of mark?.negative ?? []) drawClick(context, at(point), "#dc2626");
  }
  drawTags(context, tags, [Math.max(left, 0), Math.max(top, 0)]);
  if (drafted?.box) drawBox(context, around(drafted.box), drafted.target === null ? "#fff" : colourOf(drafted.target), true);
  if (drafted?.point) drawClick(context, at(drafted.point), "#6b7280");
  canvas.dataset.frame = shown.index;
}

onChange(draw);
// Not left to the next animation frame, which would flash a stretched picture.
new ResizeObserver(draw).observe(canvas);
