// Boxes, each as [x, y, width, height].

export const area = (box) => box[2] * box[3];

export const contains = ([x, y, width, height], [px, py], slack = 0) =>
  px >= x - slack && px <= x + width + slack && py >= y - slack && py <= y + height + slack;

export function sharedArea(a, b) {
  const along = (i) => Math.max(0, Math.min(a[i] + a[i + 2], b[i] + b[i + 2]) - Math.max(a[i], b[i]));
  return along(0) * along(1);
}

export const iou = (a, b) => sharedArea(a, b) / (area(a) + area(b) - sharedArea(a, b));
