// Draws each rail on its canvas, as a matrix of pairs or as a tile for each port.
const MARKS = { failed: "✕", lossy: "%", slow: "▼", open: "?", retried: "↻", passed: "✓" };
const MILDEST_FIRST = ["retried", "open", "slow", "lossy", "failed"];
const LINE = 14;
const ZOOMED_PORTS = 40;
const SHADES = 16;

/** @typedef {{top: number, left: number, count: number}} Zoom */
/** @typedef {{align?: CanvasTextAlign, isBold?: boolean, colour?: number[], isVertical?: boolean}} Style */
/**
 * A drawn map: `describe` gives the tooltip for a point, and `zoomAt` the zoom for a click there.
 * @typedef {{hint: string, describe(x: number, y: number): string, zoomAt(x: number, y: number): Zoom}} View
 */

class Pen {
  /** @param {HTMLCanvasElement} canvas */
  constructor(canvas) {
    this.canvas = canvas;
    this.context = canvas.getContext("2d");
    const style = getComputedStyle(canvas);
    /** @param {string} name */
    const rgb = (name) => {
      // Reading `fillStyle` back turns any CSS colour into the form #rrggbb.
      this.context.fillStyle = style.getPropertyValue("--" + name);
      return [1, 3, 5].map((at) => parseInt(String(this.context.fillStyle).slice(at, at + 2), 16));
    };
    const names = [...Object.keys(MARKS), "dim", "untried", "text", "quiet", "page"];
    this.colours = Object.fromEntries(names.map((name) => [name, rgb(name)]));
    const { dim, passed } = this.colours;
    /** @param {number} share */
    const mix = (share) => dim.map((part, at) => Math.round(part + (passed[at] - part) * share));
    this.ramp = Array.from({ length: SHADES + 1 }, (_, shade) => mix(shade / SHADES));
  }

  /** @param {number} width @param {number} height */
  resize(width, height) {
    const [canvas, scale] = [this.canvas, devicePixelRatio];
    [canvas.width, canvas.height] = [width * scale, height * scale];
    [canvas.style.width, canvas.style.height] = [width + "px", height + "px"];
    this.context.scale(scale, scale);
  }

  // A link that passed is shaded by its bandwidth, from half the rail's median to the median.
  /** @param {Rail} rail @param {number} link @param {number} gbps */
  colour(rail, link, gbps) {
    const kind = rail.outcome(link).kind;
    if (kind !== "passed" || !(gbps < rail.gbps.median)) return this.colours[kind];
    return this.ramp[Math.round(Math.max(0, (2 * gbps) / rail.gbps.median - 1) * SHADES)];
  }

  /** @param {number[]} colour @param {number} x @param {number} y @param {number} width @param {number} height */
  box(colour, x, y, width, height) {
    this.context.fillStyle = `rgb(${colour})`;
    this.context.fillRect(x, y, width, height);
  }

  /** @param {boolean} isBold */
  font(isBold) {
    this.context.font = `${isBold ? "bold " : ""}12px system-ui, sans-serif`;
  }

  /** @param {string} text */
  width(text) {
    this.font(true);
    return Math.ceil(this.context.measureText(text).width);
  }

  /** @param {string} text @param {number} x @param {number} y @param {Style} style */
  write(text, x, y, { align = "left", isBold = false, colour, isVertical = false } = {}) {
    this.context.save();
    this.font(isBold);
    this.context.fillStyle = `rgb(${colour ?? this.colours[isBold ? "text" : "quiet"]})`;
    Object.assign(this.context, { textAlign: align, textBaseline: "middle" });
    this.context.translate(x, y);
    if (isVertical) this.context.rotate(-Math.PI / 2);
    this.context.fillText(text, 0, 0);
    this.context.restore();
  }

  // Writes in black or white, whichever contrasts with the background colour.
  /** @param {number[]} colour @param {string} text @param {number} x @param {number} y */
  writeOn([red, green, blue], text, x, y) {
    const isLight = 0.3 * red + 0.59 * green + 0.11 * blue > 135;
    this.write(text, x, y, { align: "center", colour: isLight ? [0, 0, 0] : [255, 255, 255] });
  }
}

// Chooses which of the `count` ports from `first` get a label, so that no labels overlap. Ports are
// `pitch` pixels apart and a label needs `room`. The edges of each block of flagged ports go first.
/** @type {(rail: Rail, first: number, count: number, pitch: number, room: number) => number[]} */
function labelled(rail, first, count, pitch, room) {
  /** @param {number} at */
  const isFlagged = (at) => rail.ports[first + at]?.is_flagged;
  const all = Array.from({ length: count }, (_, at) => at);
  const edges = all.filter((at) => isFlagged(at) && !(isFlagged(at - 1) && isFlagged(at + 1)));
  const every = pitch >= room ? 1 : [2, 5, 10, 20, 50, 100, 200, 500].find((n) => n * pitch >= 2 * room);
  /** @type {number[]} */
  const chosen = [];
  for (const at of [...edges, ...all.filter((at) => at % (every ?? 1000) === 0)]) {
    if (chosen.every((other) => Math.abs(other - at) * pitch >= room)) chosen.push(at);
  }
  return chosen;
}

// Draws a line between the leaves of a matrix, and names each leaf to the right of its rows.
/** @type {(pen: Pen, rail: Rail, zoom: Zoom, x: number, y: number, pitch: number) => void} */
function drawLeaves(pen, { leaves, ports }, { top, left, count }, x, y, pitch) {
  const side = pitch * count;
  // Lines that are only a few pixels apart would hide the cells.
  for (const { first } of (pitch * ports.length) / leaves.length >= 8 ? leaves : []) {
    if (first > top && first < top + count) pen.box(pen.colours.quiet, x, Math.round(y + (first - top) * pitch), side + 6, 1);
    if (first > left && first < left + count) pen.box(pen.colours.quiet, Math.round(x + (first - left) * pitch), y, 1, side);
  }
  /** @type {number[]} */
  const taken = [];
  for (const leaf of [...leaves.filter((it) => it.is_flagged), ...leaves]) {
    const [from, to] = [Math.max(top, leaf.first), Math.min(top + count, leaf.first + leaf.count)];
    const middle = y + ((from + to) / 2 - top) * pitch;
    if (from >= to || taken.some((other) => Math.abs(other - middle) < LINE)) continue;
    taken.push(middle);
    pen.write(leaf.label, x + side + 8, middle, { isBold: leaf.is_flagged });
  }
}

/** @type {(pen: Pen, rail: Rail, width: number, zoom: Zoom) => View} */
function drawMatrix(pen, rail, width, zoom) {
  const { top, left, count } = zoom ?? { top: 0, left: 0, count: rail.ports.length };
  const margin = rail.ports.reduce((most, port) => Math.max(most, pen.width(port.label)), 0) + 12;
  const right = rail.leaves.reduce((most, leaf) => Math.max(most, pen.width(leaf.label) + 10), 4);
  const exact = Math.min(56, (Math.min(width, 900) - margin - right) / count);
  const pitch = exact >= 3 ? Math.floor(exact) : exact;
  const [side, isVertical] = [pitch * count, margin - 6 > pitch];
  const head = isVertical ? margin : LINE + 10;
  pen.resize(margin + side + right, head + side + LINE / 2);

  /** @type {{row: number, column: number, kind: Kind}[]} */
  const faults = [];
  const pixels = new ImageData(count, count);
  for (let link = 0; link < rail.links; link++) {
    const [low, high] = rail.ends(link);
    for (const [from, to] of [[low, high], [high, low]]) {
      const [row, column] = [from - top, to - left];
      if (row < 0 || column < 0 || row >= count || column >= count) continue;
      const at = 4 * (row * count + column);
      pixels.data.set(pen.colour(rail, link, rail.gbpsFrom(from, link)), at);
      pixels.data[at + 3] = 255;
      const kind = rail.outcome(link).kind;
      if (kind !== "passed") faults.push({ row, column, kind });
    }
  }
  const image = Object.assign(document.createElement("canvas"), { width: count, height: count });
  image.getContext("2d").putImageData(pixels, 0, 0);
  pen.box(pen.colours.untried, margin, head, side, side);
  pen.context.imageSmoothingEnabled = pitch < 1;
  pen.context.drawImage(image, margin, head, side, side);
  /** @param {number} at */
  const centre = (at) => (at + 0.5) * pitch;
  if (pitch < 6) {
    // One bad path among a million cells must still be visible, so an isolated fault is enlarged.
    const [inRow, inColumn] = [new Uint32Array(count), new Uint32Array(count)];
    for (const { row, column } of faults) inRow[row]++, inColumn[column]++;
    for (const wanted of MILDEST_FIRST) {
      pen.context.fillStyle = `rgb(${pen.colours[wanted]})`;
      for (const { row, column, kind } of faults) {
        if (kind !== wanted) continue;
        const size = Math.max(inRow[row], inColumn[column]) < count / 8 ? 7 : Math.max(2, pitch);
        pen.context.fillRect(Math.round(margin + centre(column) - size / 2), Math.round(head + centre(row) - size / 2), size, size);
      }
    }
  }
  for (let at = 0; pitch >= 8 && at <= count; at++) {
    pen.box(pen.colours.page, margin + at * pitch, head, 1, side);
    pen.box(pen.colours.page, margin, head + at * pitch, side, 1);
  }
  drawLeaves(pen, rail, { top, left, count }, margin, head, pitch);
  for (let at = 0; pitch >= LINE && at < count * count; at++) {
    const [row, column] = [Math.floor(at / count), at % count];
    const link = rail.find(top + row, left + column);
    if (link < 0) continue;
    const [kind, gbps] = [rail.outcome(link).kind, rail.gbpsFrom(top + row, link)];
    const mark = kind === "passed" ? "" : MARKS[kind];
    const text = pitch < 44 ? mark : gbps >= 0 ? mark + rounded(gbps) : MARKS[kind];
    pen.writeOn(pen.colour(rail, link, gbps), text, margin + centre(column), head + centre(row) + 1);
  }
  for (const at of labelled(rail, top, count, pitch, LINE)) {
    const { label, is_flagged: isBold } = rail.ports[top + at];
    pen.write(label, margin - 8, head + centre(at), { align: "right", isBold });
  }
  for (const at of labelled(rail, left, count, pitch, LINE)) {
    const { label, is_flagged: isBold } = rail.ports[left + at];
    const align = isVertical ? "left" : "center";
    pen.write(label, margin + centre(at), head - (isVertical ? 8 : 12), { align, isBold, isVertical });
  }
  for (let at = 0; at < count; at++) {
    const [start, length] = [centre(at) - Math.max(2, pitch) / 2, Math.max(2, pitch)];
    if (rail.ports[top + at].is_flagged) pen.box(pen.colours.text, margin - 5, head + start, 3, length);
    if (rail.ports[left + at].is_flagged) pen.box(pen.colours.text, margin + start, head - 5, length, 3);
  }

  /** @param {number} x @param {number} y */
  const pairAt = (x, y) => {
    let [row, column] = [Math.floor((y - head) / pitch), Math.floor((x - margin) / pitch)];
    if (row < 0 || column < 0 || row >= count || column >= count) return null;
    // Where cells are too small to aim at, the pointer takes the nearest fault.
    let nearest = pitch < 6 ? 5 / pitch : 0;
    const aim = { row, column };
    for (const fault of nearest ? faults : []) {
      const distance = Math.max(Math.abs(fault.row - aim.row), Math.abs(fault.column - aim.column));
      if (distance < nearest) [nearest, row, column] = [distance, fault.row, fault.column];
    }
    return [top + row, left + column];
  };
  const canZoom = !zoom && pitch < LINE && count > ZOOMED_PORTS;
  /** @param {number} port */
  const start = (port) => Math.max(0, Math.min(count - ZOOMED_PORTS, port - ZOOMED_PORTS / 2));
  return {
    hint: zoom ? "Click to zoom out." : canZoom ? "Click to zoom in." : "",
    describe(x, y) {
      const [from, to] = pairAt(x, y) ?? [];
      if (from === undefined) return "";
      return `${rail.name(from)} → ${from === to ? "itself" : rail.name(to)}\n${rail.result(from, to)}`;
    },
    zoomAt(x, y) {
      const pair = canZoom && pairAt(x, y);
      return pair ? { top: start(pair[0]), left: start(pair[1]), count: ZOOMED_PORTS } : null;
    },
  };
}

/** @typedef {{first: number, count: number, x: number, leaf?: Leaf}} Strip */

// Breaks the ports into lines of at most `across` tiles. Each leaf begins a new strip of tiles, which
// is at least as wide as the leaf's name, and which shares a line only if it fits there whole.
/** @type {(pen: Pen, rail: Rail, across: number, pitch: number) => Strip[][]} */
function tileLines(pen, { leaves, ports }, across, pitch) {
  /** @type {Strip[][]} */
  const lines = [];
  let x = Infinity;
  for (const leaf of leaves.length ? leaves : [undefined]) {
    const [start, end] = leaf ? [leaf.first, leaf.first + leaf.count] : [0, ports.length];
    for (let first = start; first < end; first += across) {
      const [count, named] = [Math.min(across, end - first), first === start ? leaf : undefined];
      const width = Math.max(count * pitch, named ? pen.width(named.label) + 6 : 0);
      if (x + width > across * pitch) {
        lines.push([]);
        x = 0;
      }
      lines.at(-1).push({ first, count, x, leaf: named });
      x += width + LINE;
    }
  }
  return lines;
}

/** @type {(pen: Pen, rail: Rail, width: number) => View} */
function drawTiles(pen, rail, width) {
  const { ports } = rail;
  const partners = ports.map(() => /** @type {{link: number, port: number}[]} */ ([]));
  for (let link = 0; link < rail.links; link++) {
    const [low, high] = rail.ends(link);
    partners[low].push({ link, port: high });
    if (low !== high) partners[high].push({ link, port: low });
  }
  const label = ports.reduce((most, port) => Math.max(most, pen.width(port.label)), 0) + 8;
  const labelsAll = ports.length <= 64;
  const hasMargin = !labelsAll && !rail.leaves.length;
  const margin = hasMargin ? label : 2;
  const fitting = Math.max(1, Math.floor((width - margin - 2) / (labelsAll ? Math.max(label, 44) : ports.length > 2000 ? 8 : hasMargin ? 16 : 13)));
  const across = !hasMargin ? fitting : [100, 50, 40, 20, 10, 1].find((count) => count <= fitting);
  const pitch = Math.floor((width - margin - 2) / across);
  const height = labelsAll ? 24 : Math.min(pitch, 18) - 2;
  /** @param {number} port */
  const isWanted = (port) => labelsAll || (ports[port].is_flagged && !(ports[port - 1]?.is_flagged && ports[port + 1]?.is_flagged));
  // Lays out the strips of tiles. A line gets extra space above it for the names of leaves and ports.
  /** @type {(Strip & {labels: number[], top: number, y: number})[]} */
  const rows = [];
  let bottom = 2;
  for (const line of tileLines(pen, rail, across, pitch)) {
    const labels = line.map(({ first, count }) => labelled(rail, first, count, pitch, label).filter((at) => isWanted(first + at)));
    const y = bottom + (line.some((it) => it.leaf) ? LINE + 12 : 0) + (labels.flat().length ? LINE + 4 : 0);
    line.forEach((strip, at) => rows.push({ ...strip, x: margin + strip.x, labels: labels[at], top: bottom, y }));
    bottom = y + height + 2;
  }
  pen.resize(width, bottom + 2);
  for (const { first, count, labels, leaf, top, x: start, y } of rows) {
    if (leaf) {
      pen.write(leaf.label, start, top + 14, { isBold: leaf.is_flagged, colour: pen.colours.text });
      pen.box(pen.colours.quiet, start, top + LINE + 8, count * pitch - (labelsAll ? 6 : 2), 1);
    }
    if (hasMargin && (height >= LINE - 2 || first % (5 * across) === 0)) {
      pen.write(ports[first].label, margin - 6, y + height / 2, { align: "right" });
    }
    for (let at = 0; at < count; at++) {
      const [x, links, inner] = [start + at * pitch, partners[first + at], pitch - (labelsAll ? 6 : 2)];
      if (ports[first + at].is_flagged) pen.box(pen.colours.text, x - 2, y - 2, inner + 4, height + 4);
      pen.box(pen.colours.untried, x, y, inner, height);
      links.forEach(({ link, port }, stripe) => {
        const [from, to] = [stripe, stripe + 1].map((edge) => Math.round((edge * inner) / links.length));
        const speeds = [first + at, port].map((end) => rail.gbpsFrom(end, link)).filter((it) => it >= 0);
        const [colour, kind] = [pen.colour(rail, link, Math.min(...speeds)), rail.outcome(link).kind];
        pen.box(colour, x + from, y, to - from, height);
        if (to - from >= 9 && labelsAll && kind !== "passed") pen.writeOn(colour, MARKS[kind], x + (from + to) / 2, y + height / 2 + 1);
      });
    }
    for (const at of labels) {
      const x = Math.min(start + at * pitch, width - label);
      pen.write(ports[first + at].label, x, y - 9, { isBold: ports[first + at].is_flagged });
    }
  }
  return {
    hint: "",
    describe(x, y) {
      const row = rows.find((it) => y >= it.y - 1 && y <= it.y + height + 1 && x >= it.x && x < it.x + it.count * pitch);
      if (!row) return "";
      const from = row.first + Math.floor((x - row.x) / pitch);
      /** @param {{port: number}} partner */
      const line = ({ port }) => `→ ${port === from ? "itself" : ports[port].label}: ${rail.result(from, port)}`;
      const [lines, more] = [partners[from].slice(0, 12).map(line), partners[from].length - 12];
      return [rail.name(from), ...(lines.length ? lines : ["No link was tried"]), ...(more > 0 ? [`and ${more} more`] : [])].join("\n");
    },
    zoomAt: () => null,
  };
}

/** @param {string} text @param {MouseEvent} event */
function showTip(text, { clientX, clientY }) {
  const tip = document.getElementById("tip");
  Object.assign(tip, { textContent: text, hidden: !text });
  tip.style.left = "0";
  const fits = clientY + 16 + tip.offsetHeight < innerHeight;
  tip.style.top = (fits ? clientY + 16 : clientY - 8 - tip.offsetHeight) + "px";
  tip.style.left = Math.max(0, Math.min(clientX + 12, innerWidth - tip.offsetWidth - 24)) + "px";
}

// A rail's data is unpacked only when its map is first expanded.
for (const map of /** @type {NodeListOf<HTMLDetailsElement>} */ (document.querySelectorAll(".map"))) {
  const [canvas, hint] = [map.querySelector("canvas"), map.querySelector(".zoom")];
  /** @type {Promise<Rail>} */ let unpacked;
  /** @type {View} */ let view;
  /** @type {Zoom} */ let zoom;
  let drawnWidth = 0;
  const draw = async () => {
    if (!map.open) return;
    drawnWidth = map.clientWidth;
    try {
      const rail = await (unpacked ??= Rail.unpack(map.dataset.map));
      if (!rail.ports.length) return;
      view = (rail.is_matrix ? drawMatrix : drawTiles)(new Pen(canvas), rail, drawnWidth, zoom);
      hint.textContent = view.hint;
      canvas.style.cursor = view.hint ? (zoom ? "zoom-out" : "zoom-in") : "";
    } catch (error) {
      hint.textContent = `This browser cannot draw the map: ${error.message}`;
    }
  };
  new ResizeObserver(() => map.clientWidth !== drawnWidth && draw()).observe(map);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => ((drawnWidth = 0), draw()));
  document.querySelector(`a[href="#${map.id}"]`).addEventListener("click", () => (map.open = true));
  canvas.onpointermove = canvas.onpointerdown = (event) => showTip(view?.describe(event.offsetX, event.offsetY), event);
  canvas.onmouseleave = (event) => showTip("", event);
  canvas.onclick = (event) => {
    if (!view?.hint) return;
    zoom = view.zoomAt(event.offsetX, event.offsetY);
    showTip("", event);
    draw();
  };
}
