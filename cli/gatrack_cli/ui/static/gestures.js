// The pointer on the picture: drawing, moving and resizing boxes, clicks, zoom and pan.

import { say } from "./api.js";
import { area, contains, iou } from "./boxes.js";
import { mark } from "./edits.js";
import { seek, show } from "./player.js";
import { pan, placement, toFrame, zoom } from "./stage.js";
import { $, clamp, corrected, objectOf, store, targetOf, update } from "./store.js";

const canvas = $("#stage");
const REACH = 7; // Of an edge, in screen pixels.
const CLICK = 4; // A shorter drag is a click.
let drag = null;

// Which of the selected box's left, top, right and bottom edges a drag from `point` would move.
// Its middle moves all four, and the rest of its inside is free for drawing.
function grip(point, event) {
  const box = store.overlays && !event.shiftKey && objectOf(store.selected)?.box;
  const reach = REACH / placement().scale;
  if (!box || !contains(box, point, reach)) return null;
  const [x, y] = [point[0] - box[0], point[1] - box[1]];
  const [across, down] = [Math.min(reach, box[2] / 4), Math.min(reach, box[3] / 4)];
  const edges = [x < across, y < down, x > box[2] - across, y > box[3] - down];
  if (edges.includes(true)) return { box, edges };
  const isMiddle = contains([box[2] / 3, box[3] / 3, box[2] / 3, box[3] / 3], [x, y]);
  return isMiddle ? { box, edges: [true, true, true, true] } : null;
}

// A box drawn over the selected one starts on its outline, as a resizing does. But it runs along
// the edge that it began on, or from a corner over most of the box.
function isDrawing({ box, edges }, from, to) {
  const [left, top, right, bottom] = edges;
  if (left && right) return false;
  const inwards = [left - right, top - bottom];
  const shares = [0, 1].map((i) => (to[i] - from[i]) / box[i + 2]);
  const along = inwards.indexOf(0);
  if (along >= 0) return Math.abs(to[along] - from[along]) > Math.max(box[along + 2] / 3, (2 * REACH) / placement().scale);
  const [across, down] = shares.map((share, i) => share * inwards[i]);
  return Math.min(across, down) > 0.2 && across + down > 1;
}

function cursorFor(held) {
  if (!held) return "crosshair";
  const [left, top, right, bottom] = held.edges;
  return left && right ? "move" : `${top ? "n" : bottom ? "s" : ""}${left ? "w" : right ? "e" : ""}-resize`;
}

function draggedBox(from, to, held) {
  let corners = [...from, ...to];
  if (held) {
    const [x, y, width, height] = held.box;
    corners = [x, y, x + width, y + height].map((edge, i) => edge + held.edges[i] * (to[i % 2] - from[i % 2]));
  }
  const [x0, y0, x1, y1] = corners.map((edge, i) => clamp(edge, 0, i % 2 ? store.video.height : store.video.width));
  return [Math.min(x0, x1), Math.min(y0, y1), Math.abs(x1 - x0), Math.abs(y1 - y0)];
}

// What a drag would save if it ended at `to`.
function draftOf({ from, held, frame }, to) {
  const adjusts = held && !isDrawing(held, from, to);
  const box = draggedBox(from, to, adjusts && held);
  const old = objectOf(store.selected)?.box;
  const replaces = adjusts || (old && iou(old, box) > (held ? 0.2 : 0.5));
  return { target: replaces ? store.selected : corrected(), frame, box };
}

async function save(draft, shape) {
  update({ draft });
  await mark(draft.target, draft.frame, shape);
  if (store.draft === draft) update({ draft: null });
}

function click(point, frame, event) {
  const { video, shown } = store;
  const refines = event.shiftKey || event.altKey;
  const [hit] = shown.objects
    .filter(({ box }) => store.overlays && box && contains(box, point))
    .sort((a, b) => area(a.box) - area(b.box));
  if (hit && !refines && (hit.target !== store.selected || !video.model.clicks)) return update({ selected: hit.target });
  if (!contains([0, 0, video.width, video.height], point)) return update({ selected: null });
  if (!video.model.clicks) {
    return say(`The model ${video.model.name} takes no clicks: drag a box, or start with --model accurate.`);
  }
  if (!refines) return save({ target: hit?.target ?? corrected(), frame, point }, { positive: [point] });
  const kind = event.altKey ? "negative" : "positive";
  save({ frame, point }, () => {
    const { positive = [], negative = [] } = targetOf(store.selected)?.marks.find((each) => each.frame === frame) ?? {};
    const clicks = { positive, negative };
    if (!positive.length && event.altKey) throw new Error("Click the object on this frame first.");
    return { target: store.selected, ...clicks, [kind]: [...clicks[kind], point] };
  });
}

export function cancelDrag() {
  if (!drag) return false;
  drag = null;
  update({ dragging: false, draft: null });
  show();
  return true;
}

canvas.addEventListener("pointerdown", (event) => {
  if (!store.shown || drag) return;
  canvas.setPointerCapture(event.pointerId);
  const from = toFrame(event);
  if (event.button !== 0) return void (drag = { from, pans: true });
  // The mark belongs to the frame in sight, so that frame stays, whatever was on its way.
  drag = { from, held: grip(from, event), frame: store.shown.index };
  update({ dragging: true });
  seek(drag.frame);
});

canvas.addEventListener("pointermove", (event) => {
  if (!store.shown) return;
  const to = toFrame(event);
  if (!drag) return void (canvas.style.cursor = cursorFor(grip(to, event)));
  if (drag.pans) return pan(drag.from, event);
  drag.moved ||= Math.hypot(to[0] - drag.from[0], to[1] - drag.from[1]) * placement().scale > CLICK;
  if (drag.moved) update({ draft: draftOf(drag, to) });
});

canvas.addEventListener("pointerup", (event) => {
  const ended = drag;
  if (!cancelDrag() || ended.pans) return;
  if (!ended.moved) return click(ended.from, ended.frame, event);
  const draft = draftOf(ended, toFrame(event));
  if (Math.min(...draft.box.slice(2)) >= 1) save(draft, { box: draft.box });
});

canvas.addEventListener("pointercancel", cancelDrag);
canvas.addEventListener("contextmenu", (event) => event.preventDefault());
canvas.addEventListener("wheel", (event) => {
  event.preventDefault();
  if (store.shown) zoom(Math.exp(-event.deltaY / 400), event);
}, { passive: false });
