// The table, the selection and the keys. This starts the page.

const has = (name) => data.rows.some((row) => known(row[name]));
const numeric = (name, label, show, value = (row) => row[name]) => ({ name, label, value, text: (row) => show(value(row), row) });
const textual = (name, label) => ({ name, label, value: (row) => row[name] || null, text: (row) => row[name].replaceAll("|", ", "), kind: "text" });
const COLUMNS = [
  numeric("id", "id", String),
  data.fields && textual("field", "field"),
  numeric("snr", "S/N", (snr) => fixed(snr, 1)),
  has("mag") ? numeric("mag", "mag", (mag) => fixed(mag, 1)) : numeric("flux", "flux", (flux) => figures(flux, 3)),
  numeric("rate", has("rate_ra") ? "″/h" : "px/h", (rate) => fixed(rate, 1), rateOf),
  numeric("angle", "PA", (angle) => fixed(angle, 0), angleOf),
  has("false_tracks") && numeric("false_tracks", "N false", (count, row) => (known(count) && count < RARE ? `<${figures(RARE, 1)}` : figures(count, 1)) + (row.extrapolated ? "*" : "")),
  numeric("level", "level", (level) => `L${level}`),
  textual("flags", "flags"),
  textual("verdict", "verdict"),
].filter(Boolean);
const HINTS = { ...data.meanings, rate: "rate of motion", angle: "position angle of the motion, in degrees" };
const FILTERS = { accepted: (row) => row.accepted, all: () => true, unreviewed: (row) => !row.verdict };
const FIELDS = MARKS.slice(1), lines = new Map(), rings = new Map(), undoable = [];
const view = { filter: "all", column: COLUMNS[0], sign: 1, rows: [], selected: null, saved: false };

function lineOf(row) {
  if (!lines.has(row)) {
    const cells = COLUMNS.map((column) => element("td", column.kind ? { class: column.kind, title: column.text(row) } : {}, column.text(row)));
    const line = element("tr", { class: row.accepted ? "" : "rejected", "data-id": row.id, "data-verdict": row.verdict }, cells);
    line.onclick = () => select(row);
    lines.set(row, line);
  }
  return lines.get(row);
}

// Rows without a value come last, whichever way the column is sorted.
function compare(first, second) {
  const a = view.column.value(first), b = view.column.value(second);
  return a === null || b === null ? (a === null) - (b === null) : view.sign * ((a > b) - (a < b));
}

// Marking does not call this, so a row stays in reach until the filter is chosen again.
function list(filter = view.filter, wanted = view.selected) {
  Object.assign(view, { filter, rows: data.rows.filter(FILTERS[filter]).sort(compare) });
  byId("table").tBodies[0].replaceWith(element("tbody", {}, view.rows.map(lineOf)));
  COLUMNS.forEach((column, i) => {
    byId("table").rows[0].cells[i].ariaSort = column === view.column ? (view.sign > 0 ? "ascending" : "descending") : null;
  });
  select(view.rows.includes(wanted) ? wanted : view.rows[0]);
}

function select(row) {
  if (row && !view.rows.includes(row)) return list("all", row);
  if (view.selected) lineOf(view.selected).ariaSelected = null;
  view.selected = row;
  byId("detail").hidden = !row;
  byId("nothing").hidden = Boolean(row);
  byId("nothing").textContent = data.rows.length ? `No candidate is ${view.filter}.` : "The search found no candidates.";
  for (const ring of rings.values()) ring(row);
  if (row) {
    // scrollIntoView would move the page too, and a notebook around it.
    const line = Object.assign(lineOf(row), { ariaSelected: "true" }), box = byId("scroller"), margin = 2 * line.offsetHeight;
    box.scrollTop = Math.min(Math.max(box.scrollTop, line.offsetTop + margin - box.clientHeight), line.offsetTop - margin);
    for (const name of FIELDS) byId(name).value = row[name];
    byId("plots").classList.toggle("bare", !row.curve);
    showFacts(row);
    drawStamps(row);
    drawLightCurve(byId("curve"), row);
    drawGrowth(byId("growth"), row);
  }
  showMarks();
}

function showMarks() {
  for (const button of document.querySelectorAll("[data-filter]")) {
    button.ariaPressed = button.dataset.filter === view.filter;
    button.lastChild.textContent = data.rows.filter(FILTERS[button.dataset.filter]).length;
  }
  for (const button of document.querySelectorAll("button[data-verdict]")) button.ariaPressed = button.dataset.verdict === view.selected?.verdict;
  const unsaved = unsavedMarks();
  byId("save").classList.toggle("due", unsaved > 0);
  byId("status").replaceChildren(
    has("false_tracks") ? element("div", {}, "N false: false tracks per search at this S/N. * Extrapolated.") : "",
    element("b", {}, unsaved ? `${counted(unsaved, "mark")} not saved. ` : view.saved ? "Downloaded. " : ""),
    element("span", { title: data.folder }, `Put verdicts.csv in the folder “${data.name}”.`),
    remembered ? "" : " Marks cannot be kept in this browser, so a reload loses them.",
  );
}

function move(step) {
  const row = view.rows[view.rows.indexOf(view.selected) + step];
  if (row) select(row);
}

function change(row, mark) {
  setMark(row, mark);
  lineOf(row).dataset.verdict = lineOf(row).lastChild.textContent = row.verdict;
  showMarks();
}

function judge(verdict) {
  if (!view.selected) return;
  undoable.push([view.selected, view.selected.verdict]);
  change(view.selected, { verdict });
  if (verdict) move(1);
}

function undo() {
  if (!undoable.length) return;
  const [row, verdict] = undoable.pop();
  change(row, { verdict });
  select(row);
}

function save() {
  saveMarks();
  view.saved = true;
  showMarks();
}

const MOVES = { j: 1, arrowdown: 1, arrowright: 1, k: -1, arrowup: -1, arrowleft: -1 };
const ACTIONS = {
  r: () => judge("real"),
  f: () => judge("false"),
  u: () => judge("unsure"),
  c: () => judge(""),
  z: undo,
  s: save,
  n: () => byId("note").focus(),
  g: () => byId("smooth").click(),
  b: () => byId("blink").click(),
};

function onKey(event) {
  const key = event.key.toLowerCase();
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (FIELDS.includes(event.target.id)) {
    if (key === "enter" || key === "escape") event.target.blur();
    return;
  }
  // Further down the page the arrows scroll, and nothing is marked unseen.
  const away = byId("review").getBoundingClientRect().bottom < innerHeight / 3;
  if (!(key in MOVES || key in ACTIONS) || (away && key !== "s")) return;
  event.preventDefault();
  if (key in MOVES) move(MOVES[key]);
  else if (!event.repeat) ACTIONS[key]();
}

function headOf(column) {
  const button = element("button", { title: HINTS[column.name] ?? "" }, column.label);
  button.onclick = () => {
    Object.assign(view, { column, sign: column === view.column ? -view.sign : 1 });
    list();
  };
  return element("th", { class: column.kind ?? "", "data-column": column.name }, button);
}

function showMap(host) {
  rings.set(host, drawMap(host, (row) => {
    select(row);
    if (host.id !== "locator") scrollTo(0, 0);
  }));
  rings.get(host)(view.selected);
}

restoreMarks();
showOverview();
filled(byId("table").rows[0], {}, COLUMNS.map(headOf));
byId("field").append(absent("A line is a track over the whole span of the exposures, and its dot the place at the epoch. Click one to review it."), plot("tall", showMap));
drawnToFit(byId("locator"), showMap);
drawnToFit(byId("curve"), (host) => drawLightCurve(host, view.selected));
drawnToFit(byId("growth"), (host) => drawGrowth(host, view.selected));
for (const button of document.querySelectorAll("[data-filter]")) button.onclick = () => list(button.dataset.filter);
for (const button of document.querySelectorAll("button[data-verdict]")) button.onclick = () => judge(button.dataset.verdict);
for (const name of FIELDS) byId(name).oninput = () => change(view.selected, { [name]: byId(name).value });
byId("clear").onclick = ACTIONS.c;
byId("undo").onclick = undo;
byId("save").onclick = save;
byId("smooth").onchange = () => view.selected && drawStamps(view.selected);
byId("blink").checked = !matchMedia("(prefers-reduced-motion: reduce)").matches;
addEventListener("keydown", onKey);
addEventListener("beforeunload", (event) => unsavedMarks() && event.preventDefault());
list(data.rows.some(FILTERS.accepted) ? "accepted" : "all");
