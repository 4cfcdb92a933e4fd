// What the page knows, and the one way to have it drawn again.

export const store = {
  key: null, // The open video.
  video: null, // Its state, as the server last gave it.
  shown: null, // A frame's picture and its objects, which are only ever replaced together.
  wanted: 0, // The frame to show; `shown` catches up with it.
  selected: null, // A target's id.
  draft: null, // A box under the pointer, or on its way to the server.
  dragging: false,
  playing: false,
  following: false, // Whether the picture keeps up with the run.
  overlays: true,
  saving: 0, // Edits that the server has not answered yet.
  offline: false,
  locked: false, // Offline because the server refuses this page's token.
  failure: null, // Why the last video cannot be shown.
};

const COLOURS = ["#4ade80", "#60a5fa", "#e879f9", "#22d3ee", "#bef264", "#a78bfa", "#fda4af", "#e5e7eb"];
const views = [];
let isDue = false;

export const $ = (selector) => document.querySelector(selector);
export const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
export const colourOf = (id) => COLOURS[id % COLOURS.length];
export const nameOf = (target) => `#${target.id} ${target.label || "object"}`;
// Rounded down, so that an unsure score never reads as a sure one.
export const scoreText = (score) => (Math.floor(100 * score + 1e-9) / 100).toFixed(2);
export const sentence = (text) => (/[.!?]$/.test(text) ? text : `${text}.`);
export const targetOf = (id) => store.video?.targets.find((target) => target.id === id);
export const objectOf = (id) => store.shown?.objects.find((object) => object.target === id);
export const markHere = (target) => target?.marks.find((mark) => mark.frame === store.shown?.index);
export const rulingMark = (target) => target?.marks.findLast((mark) => mark.frame <= store.shown?.index);
export const framesLeft = () => Math.max(0, ...store.video.targets.map((target) => target.left));

// The target that a new box or click corrects, or null if it adds one. Just after adding a target,
// people mean to add the next.
export function corrected() {
  const target = targetOf(store.selected);
  return target && target.marks[0].frame !== store.shown?.index ? target.id : null;
}

export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function onChange(view) {
  views.push(view);
}

export function update(changes = {}) {
  Object.assign(store, changes);
  if (isDue) return;
  isDue = true;
  requestAnimationFrame(() => {
    isDue = false;
    for (const view of views) view();
  });
}

// A canvas's context, sharp on any screen, with coordinates in CSS pixels.
export function fresh(canvas) {
  const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((side) => Math.round(side * devicePixelRatio));
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  const context = canvas.getContext("2d");
  context.reset();
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = `600 12px ${getComputedStyle(canvas).fontFamily}`;
  context.textBaseline = "middle";
  return context;
}
