// The reviewer's marks: kept in the browser, and saved as verdicts.csv.

const MARKS = ["verdict", "note", "followup", "confirmed"], STORE = `xstack:${data.hash}`;
const markOf = (row) => Object.fromEntries(MARKS.map((name) => [name, row[name]]));
const asBuilt = new Map(data.rows.map((row) => [row.id, JSON.stringify(markOf(row))]));
let edits = {}, remembered = true;

function storedEdits() {
  try {
    return { ...JSON.parse(localStorage.getItem(STORE)) };
  } catch {
    remembered = false;
    return {};
  }
}

// Added to what is stored, since another tab may have written there.
function remember(changed) {
  Object.assign(edits, changed);
  try {
    localStorage.setItem(STORE, JSON.stringify({ ...storedEdits(), ...changed }));
  } catch {
    remembered = false;
  }
}

// Once a mark is saved, a newer verdicts.csv overrules it.
function restoreMarks() {
  const stored = storedEdits();
  for (const row of data.rows) {
    const edit = stored[row.id];
    if (!edit?.mark || (edit.saved && edit.over !== asBuilt.get(row.id))) continue;
    Object.assign(row, markOf(edit.mark));
    edits[row.id] = edit;
  }
}

function setMark(row, change) {
  Object.assign(row, change);
  remember({ [row.id]: { mark: markOf(row), over: asBuilt.get(row.id), saved: false } });
}

const unsavedMarks = () => Object.values(edits).filter((edit) => !edit.saved).length;

// The apostrophe stops a spreadsheet from running the text as a formula.
function csvField(value) {
  const text = String(value).replace(/^[=+\-@\t\r]/, "'$&");
  return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

function saveMarks() {
  const lines = data.rows
    .filter((row) => MARKS.some((name) => row[name]))
    .map((row) => [row.id, ...MARKS.map((name) => row[name]), row.digest && `sha256:${row.digest.slice(0, 16)}`]);
  const text = [["id", ...MARKS, "bundle"], ...lines].map((line) => `${line.map(csvField).join(",")}\r\n`).join("");
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv;charset=utf-8" }));
  element("a", { href, download: "verdicts.csv" }).click();
  remember(Object.fromEntries(Object.entries(edits).map(([id, edit]) => [id, { ...edit, saved: true }])));
}
