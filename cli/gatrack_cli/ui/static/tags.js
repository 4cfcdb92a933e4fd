// Name tags, each placed where it covers no other target and no other tag.

import { area, sharedArea } from "./boxes.js";
import { clamp } from "./store.js";

const [HEIGHT, GAP] = [18, 5];

// Above, below and beside the box.
function placesAround([x, y, width, height], length) {
  const [left, right, above, below] = [x - 1, x + width + 1 - length, y - HEIGHT - GAP, y + height + GAP];
  return [[left, above], [right, above], [left, below], [right, below], [x + width + GAP, y], [x - length - GAP, y]];
}

const placesBelow = ([x, y], count) => Array.from({ length: count }, (_, row) => [x + 8, y + 8 + (HEIGHT + 4) * row]);

function drawTag(context, text, place, colour) {
  context.beginPath();
  context.roundRect(...place, 3);
  Object.assign(context, { fillStyle: colour }).fill();
  Object.assign(context, { fillStyle: "#0b0d10" }).fillText(text, place[0] + 5, place[1] + 9.5);
}

// A tag has `texts` from the longest to the shortest, and is left out if none has room. Earlier tags
// choose first. Those without a `box` are listed from the picture's `corner` down.
export function drawTags(context, tags, corner) {
  const view = [0, 0, context.canvas.clientWidth, context.canvas.clientHeight];
  const boxes = tags.map(({ box }) => box).filter(Boolean);
  const taken = [];
  for (const { texts, box, colour } of tags) {
    if (box && !sharedArea(box, view)) continue;
    // There is no avoiding a far larger box around this one, such as a person's around a face.
    const surrounds = (other) => box && area(other) > 2 * area(box) && sharedArea(other, box) > 0.99 * area(box);
    const obstacles = [...taken, ...boxes.filter((other) => other !== box && !surrounds(other))];
    const choices = texts.flatMap((text) => {
      const length = context.measureText(text).width + 10;
      const places = box ? [...placesAround(box, length), [Math.max(box[0], 0) + GAP, Math.max(box[1], 0) + GAP]] : placesBelow(corner, 40);
      return places.map(([x, y]) => ({ text, place: [clamp(x, 0, view[2] - length), y, length, HEIGHT] }));
    });
    const isFree = (place) => place[1] >= 0 && place[1] + HEIGHT <= view[3] && !obstacles.some((other) => sharedArea(other, place));
    const choice = choices.find(({ place }) => isFree(place));
    if (!choice) continue;
    taken.push(choice.place);
    drawTag(context, choice.text, choice.place, colour);
  }
}
