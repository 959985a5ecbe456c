// The tracks on the field: in pixels for one search, and on the sky for a recipe's many grids.

const onSky = Boolean(data.fields) && data.rows.some((row) => known(row.ra));
const firstRa = data.rows.find((row) => known(row.ra))?.ra;
const cosine = (degrees) => Math.max(Math.cos((degrees * Math.PI) / 180), 1e-3);

function placeOf(row, hours = 0) {
  if (!onSky) return [row.x + row.vx * hours, row.y + row.vy * hours];
  if (!known(row.ra)) return [NaN, NaN];
  const ra = firstRa + ((row.ra - firstRa + 540) % 360) - 180;
  return [ra + (row.rate_ra * hours) / 3600 / cosine(row.dec), row.dec + (row.rate_dec * hours) / 3600];
}

function trackOf(row) {
  const half = (data.plan?.span_h ?? data.spans_h[row.field] ?? 0) / 2;
  return [placeOf(row, -half), placeOf(row, half)];
}

// Returns a function that rings one row.
function drawMap(host, onPick) {
  const used = data.exposures.filter((each) => each.share > 0), shown = used.filter((_, i) => i % Math.ceil(used.length / 12) === 0);
  const outlines = shown.map(({ x0, x1, y0, y1 }) => [[x0, y0], [x1, y0], [x1, y1], [x0, y1], [x0, y0]]);
  const points = [...outlines, ...data.rows.map(trackOf)].flat();
  const [xs, ys] = [0, 1].map((axis) => extent(points.map((point) => point[axis]), 0.04));
  const map = onSky
    ? chart(host, { label: "RA (deg)", range: xs.reverse(), wrap: 360 }, { label: "Dec (deg)", range: ys }, cosine((ys[0] + ys[1]) / 2))
    : chart(host, { label: "x (px)", range: xs }, { label: "y (px)", range: ys }, 1);
  map.svg.classList.add("map");
  map.lines(outlines, "grey thin");
  for (const [accepted, hue] of [[false, "grey"], [true, "blue"]]) {
    const rows = data.rows.filter((row) => row.accepted === accepted);
    map.lines(rows.map(trackOf), hue);
    map.marks(rows.map((row) => placeOf(row)), `${hue} ${host.clientHeight > 300 ? "dots" : "specks"}`);
  }
  map.key("● accepted", "blue");
  map.key("● not accepted", "grey");
  map.svg.addEventListener("click", (event) => {
    const row = data.rows[map.nearest(data.rows.map((each) => placeOf(each)), event)];
    if (row) onPick(row);
  });
  let drawn = [];
  return (row) => {
    for (const each of drawn) each.remove();
    drawn = row ? [map.line(trackOf(row), "red"), map.marks([placeOf(row)], "red ring", RING)] : [];
  };
}
