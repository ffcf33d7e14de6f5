"use strict";
/** @typedef {"failed" | "lossy" | "slow" | "open" | "retried" | "passed"} Kind */
/** @typedef {{median: number, steps: number, median_code: number}} Scale */
/** @typedef {{host: string, rank: number, device: string, leaf?: string, is_flagged: boolean, label: string}} Port */
/** @typedef {{first: number, count: number, name: string, label: string, is_flagged: boolean}} Leaf */

// One rail's links, as map.rs packs them. A link is an index into the columns.
class Rail {
  is_matrix = false;
  is_exact = false;
  links = 0;
  /** @type {Port[]} */ ports;
  /** @type {{kind: Kind, text: string}[]} */ outcomes;
  /** @type {Scale} */ gbps;
  /** @type {Scale} */ latency;

  /** @param {string} base64 */
  static async unpack(base64) {
    const packed = Uint8Array.from(atob(base64), (char) => char.charCodeAt(0));
    const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
    return new Rail(new Uint8Array(await new Response(stream).arrayBuffer()));
  }

  /** @param {Uint8Array} bytes */
  constructor(bytes) {
    let at = bytes.indexOf(10) + 1;
    Object.assign(this, JSON.parse(new TextDecoder().decode(bytes.subarray(0, at))));
    // Reads the next LEB128 number.
    const number = () => {
      for (let value = 0, weight = 1; ; weight *= 128) {
        value += (bytes[at] & 127) * weight;
        if (!(bytes[at++] & 128)) return value;
      }
    };
    /** @type {(scale: Scale) => () => number} */
    const speed = ({ median, steps, median_code }) => () => {
      const code = number();
      return code ? median * 2 ** ((code - median_code) / steps) : NaN;
    };
    let cell = 0;
    this.cells = new Float64Array(this.links).map(() => (cell += number()));
    this.outcomeIndexes = new Uint16Array(this.links).map(number);
    this.upward = new Float32Array(this.links).map(speed(this.gbps));
    this.downward = new Float32Array(this.links).map(speed(this.gbps));
    this.seconds = new Float32Array(this.links).map(speed(this.latency));
    // If any host has several ports on the rail, every label also shows the rank.
    const hosts = new Set(this.ports.map((port) => port.host));
    for (const port of this.ports) {
      port.label = shortened(port.host) + (hosts.size < this.ports.length ? `/${port.rank}` : "");
    }
    // The ports of a leaf are next to each other. A leaf is flagged if all its ports are.
    /** @type {Leaf[]} */
    this.leaves = [];
    this.ports.forEach(({ leaf: name, is_flagged }, first) => {
      if (name !== undefined) this.leaves.push({ first, count: 0, name, label: shortened(name) || "no switch", is_flagged });
      const leaf = this.leaves.at(-1);
      if (leaf) [leaf.count, leaf.is_flagged] = [leaf.count + 1, leaf.is_flagged && is_flagged];
    });
  }

  /** @param {number} link */
  ends(link) {
    return [Math.floor(this.cells[link] / this.ports.length), this.cells[link] % this.ports.length];
  }

  // Returns the link between two ports, or -1 if there is none.
  /** @param {number} a @param {number} b */
  find(a, b) {
    const cell = Math.min(a, b) * this.ports.length + Math.max(a, b);
    let [low, high] = [0, this.links];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (this.cells[middle] < cell) low = middle + 1;
      else high = middle;
    }
    return this.cells[low] === cell ? low : -1;
  }

  /** @param {number} link */
  outcome(link) {
    return this.outcomes[this.outcomeIndexes[link]];
  }

  /** @param {number} port @param {number} link */
  gbpsFrom(port, link) {
    return (port === Math.floor(this.cells[link] / this.ports.length) ? this.upward : this.downward)[link];
  }

  /** @param {number} port */
  name(port) {
    const { host, device, rank } = this.ports[port];
    const leaf = this.leaves.find(({ first, count }) => port < first + count)?.name;
    return `${host} ${device} (rank ${rank}${leaf ? ", on " + leaf : ""})`;
  }

  /** @param {number} from @param {number} to @param {number} link */
  speeds(from, to, link) {
    const [there, back] = [from, to].map((port) => this.gbpsFrom(port, link));
    /** @type {[number, string][]} */
    const parts = [[there, " Gb/s"], [back, " Gb/s back"], [this.seconds[link] * 1e6, " µs"]];
    const known = parts.filter(([value]) => value >= 0).map(([value, unit]) => rounded(value) + unit);
    return known.length ? (this.is_exact ? ", " : ", about ") + known.join(", ") : "";
  }

  /** @param {number} from @param {number} to */
  result(from, to) {
    const link = this.find(from, to);
    return link < 0 ? "Not tried" : this.outcome(link).text + this.speeds(from, to, link);
  }
}

/** @param {string} name */
function shortened(name) {
  return name.length > 24 ? name.slice(0, 23) + "…" : name;
}

/** @param {number} value */
function rounded(value) {
  return value.toFixed([99.95, 9.995, 0.9995, 0.09995].filter((bound) => value < bound).length);
}
