// Elements, numbers and SVG charts. Strings only ever become text nodes.

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const known = Number.isFinite;

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}
const element = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const shape = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const paragraph = (...children) => element("p", {}, ...children);
const badge = (text, kind = "") => element("span", { class: `badge ${kind}` }, text);
const terms = (pairs) =>
  pairs.filter(Boolean).flatMap(([name, ...value]) => [element("dt", {}, name), element("dd", {}, ...value)]);

function tableOf(heads, rows) {
  const line = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, String(cell))));
  return element("div", { class: "scrolls" }, element("table", {}, line("th", heads), rows.map((row) => line("td", row))));
}

const fixed = (value, places) => (known(value) ? value.toFixed(places) : "–");
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function figures(value, digits = 2) {
  if (!known(value)) return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e7)) return value.toExponential(digits - 1).replace("e+", "e");
  return size >= 10 ** digits ? value.toFixed(0) : String(Number(value.toPrecision(digits)));
}

function extent(values, margin = 0.05) {
  let low = Infinity, high = -Infinity;
  for (const value of values) if (known(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  if (low > high) return [0, 1];
  const pad = high - low > 1e-9 * Math.abs(high) ? (high - low) * margin : Math.abs(high) * 0.05 || 1;
  return [low - pad, high + pad];
}

function ticks({ range, log, wrap }, most) {
  const [low, high] = range.map(log ? Math.log10 : Number).sort((a, b) => a - b);
  const rough = Math.max((high - low) / Math.max(most, 2), log ? 1 : 0), unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((times) => times * unit >= rough), found = [];
  for (let i = Math.ceil(low / step); i * step <= high; i++) {
    const value = log ? 10 ** (i * step) : i * step, shown = wrap ? (value + wrap) % wrap : value;
    found.push([value, log || step < 1e-4 || step > 1e5 ? figures(shown, log ? 1 : 3) : String(Number(shown.toPrecision(10)))]);
  }
  return found;
}

// An axis is {label, range, log, wrap}. `aspect` is the length of a unit of x, in units of y.
function chart(host, xAxis, yAxis, aspect = 0) {
  const left = 26 + 6 * Math.max(3, ...ticks(yAxis, Math.sqrt(host.clientHeight) / 2).map(([, text]) => text.length)), top = 16;
  const width = Math.max(host.clientWidth - left - 12, 40), height = Math.max(host.clientHeight - top - 32, 40);
  if (aspect) {
    const span = ({ range }) => Math.abs(range[1] - range[0]);
    const perPixel = Math.max((span(xAxis) * aspect) / width, span(yAxis) / height);
    const widened = (axis, to) => {
      const [a, b] = axis.range, half = (Math.sign(b - a) * to) / 2;
      return { ...axis, range: [(a + b) / 2 - half, (a + b) / 2 + half] };
    };
    [xAxis, yAxis] = [widened(xAxis, (perPixel * width) / aspect), widened(yAxis, perPixel * height)];
  }
  const share = ({ range, log }) => {
    const scaled = log ? (value) => Math.log10(Math.max(value, 1e-300)) : Number, [a, b] = range.map(scaled);
    return (value) => (scaled(value) - a) / (b - a);
  };
  const across = share(xAxis), up = share(yAxis), x = (v) => across(v) * width, y = (v) => (1 - up(v)) * height;
  const area = shape("svg", { x: left, y: top, width, height }), svg = shape("svg", { class: "chart", role: "img" }, area);
  const text = (words, px, py, anchor, more = {}) =>
    svg.appendChild(shape("text", { x: px, y: py, "text-anchor": anchor, ...more }, words));
  const path = (d, kind) => area.appendChild(shape("path", { d, class: kind }));
  const at = ([px, py]) => `${x(px).toFixed(1)} ${y(py).toFixed(1)}`;
  const whole = (points) => points.filter(([px, py]) => known(px) && known(py));
  const joined = (points) => whole(points).map((point, i) => (i ? "L" : "M") + at(point)).join("");

  for (const [value, words] of ticks(xAxis, width / 48)) {
    path(`M${x(value)} 0V${height}`, "grid");
    text(words, left + x(value), top + height + 13, "middle");
  }
  for (const [value, words] of ticks(yAxis, Math.sqrt(host.clientHeight) / 2)) {
    path(`M0 ${y(value)}H${width}`, "grid");
    text(words, left - 4, top + y(value) + 4, "end");
  }
  svg.append(shape("path", { d: `M${left} ${top}h${width}v${height}h${-width}z`, class: "frame" }));
  text(xAxis.label, left + width / 2, top + height + 27, "middle");
  text(yAxis.label, -top - height / 2, 11, "middle", { transform: "rotate(-90)" });
  svg.setAttribute("aria-label", `${yAxis.label} against ${xAxis.label}`);
  host.replaceChildren(svg);

  const legend = text("", left, 11, "start");
  return {
    svg,
    line: (points, kind) => path(joined(points), kind),
    lines: (lines, kind) => path(lines.map(joined).join(""), kind),
    marks: (points, kind, glyph = "h0") => path(whole(points).map((point) => `M${at(point)}${glyph}`).join(""), kind),
    level: (value, kind) => path(`M0 ${y(value)}H${width}`, kind),
    upright: (value, kind) => path(`M${x(value)} 0V${height}`, kind),
    key(words, hue) {
      legend.append(shape("tspan", { class: `keyed ${hue}`, dx: legend.firstChild ? 12 : 0 }, words));
      legend.setAttribute("x", Math.max(0, Math.min(left, host.clientWidth - legend.getBBox().width)));
    },
    // The index of the point under the pointer, or -1.
    nearest(points, event) {
      const box = svg.getBoundingClientRect(), px = event.clientX - box.left - left, py = event.clientY - box.top - top;
      let best = -1, least = 25;
      points.forEach(([a, b], i) => {
        const distance = known(a) && known(b) ? Math.hypot(x(a) - px, y(b) - py) : Infinity;
        if (distance < least) [best, least] = [i, distance];
      });
      return best;
    },
  };
}
const CROSS = "m-3 -3l6 6m0 -6l-6 6", RING = "m-7 0a7 7 0 1 0 14 0a7 7 0 1 0 -14 0";

function drawnToFit(host, draw) {
  new ResizeObserver(() => host.clientWidth && draw(host)).observe(host);
  return host;
}
const plot = (size, draw) => drawnToFit(element("div", { class: size }), draw);
