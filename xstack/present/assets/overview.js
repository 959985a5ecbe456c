// The run as a whole: summary, nulls, exposures, completeness and settings.

const KIND_HUES = { real: "blue", shuffled: "amber", inverted: "green", reversed: "pink" };
const absent = (words) => element("p", { class: "quiet" }, words);
const heading = (words) => element("h3", {}, words);

function showSummary() {
  const accepted = data.rows.filter((row) => row.accepted), replicated = accepted.filter((row) => row.level >= 2).length;
  const parts = [
    replicated && `${replicated} at L2 or above`,
    data.fields ? counted(Object.keys(data.fields).length, "field") : counted(data.inputs, "exposure") + (data.plan ? ` over ${fixed(data.plan.span_h, 1)} h` : ""),
    known(data.threshold) && `threshold S/N ${fixed(data.threshold, 2)} `,
  ];
  document.title = `${data.name} · xstack report`;
  byId("name").textContent = data.name;
  filled(byId("summary"), {}, [
    element("b", {}, `${accepted.length.toLocaleString("en")} accepted`),
    [` of ${counted(data.rows.length, "candidate")}`, ...parts.filter(Boolean)].join(" · "),
    data.nulls?.extrapolated && badge("extrapolated", "warning"),
  ]);
  const limit = data.most_pictured && `Only ${counted(data.most_pictured, "candidate")} have pictures here: the accepted first, then the strongest.`;
  filled(byId("notes"), {}, [...data.notes, limit].filter(Boolean).map((note) => element("li", {}, note)));
}

function drawScores(host) {
  const { curve, floor, runs } = data.nulls, tops = (some) => some.map((run) => run.highest ?? floor);
  const highest = Math.max(floor, ...tops(runs.filter((run) => run.pooled)));
  const right = Math.min(Math.max(data.threshold + 2, ...tops(runs).map((top) => top + 0.5)), 3 * data.threshold);
  const most = Math.max(10, ...data.scores.map((each) => each.count.at(-1) ?? 0));
  const least = Math.min(1e-3, (data.settings?.false_alarm ?? 1) / 10);
  const scores = chart(host, { label: "S/N", range: [floor, right] }, { label: "tracks per search at this S/N or above", range: [least, 2 * most], log: true });
  const along = (values) => curve.snr.map((snr, i) => [snr, values[i]]), fitted = along(curve.fitted);
  const last = fitted.findLastIndex(([snr]) => snr <= highest);
  scores.line(along(curve.gaussian), "grey dotted");
  scores.line(fitted.slice(0, last + 1), "ink");
  scores.line(fitted.slice(Math.max(last, 0)), "ink dashed extrapolation");
  scores.upright(data.threshold, "red");
  for (const { kind, pooled, snr, count } of data.scores) {
    const steps = snr.flatMap((value, i) => [[value, count[i - 1] ?? least], [value, count[i]]]);
    scores.line([...steps, [floor, count.at(-1)]], KIND_HUES[kind] ?? "grey");
    scores.key(`— ${kind}${pooled ? "" : " (not fitted)"}`, KIND_HUES[kind] ?? "grey");
  }
  scores.key("— fit, - - extrapolated", "ink");
  scores.key("··· Gaussian", "grey");
  scores.key("| threshold", "red");
}

function nullParts() {
  const { nulls } = data;
  if (data.fields) return [absent("Each field has its own null searches. Make a report of its folder, under fields/, to see them.")];
  if (!nulls) return [absent("No null searches ran, so the rate of false tracks in these data was not measured.")];
  const runs = nulls.runs.map((run) => [run.kind, run.tracks, fixed(run.highest, 2), figures(run.searches), run.pooled ? "yes" : "no"]);
  const words = element("div", {},
    paragraph("A null search is the same search, on data in which no real mover can add up. Its tracks are false."),
    element("dl", {}, terms([
      ["Threshold", `S/N ${fixed(data.threshold, 2)} `, nulls.extrapolated && badge("extrapolated", "warning")],
      ["For Gaussian noise", `S/N ${fixed(nulls.gaussian_threshold, 2)}`],
      ["Without a fit", `the runs certify a false-alarm chance of ${figures(nulls.certified_false_alarm)}, and no less`],
      ["Movers taken out first", String(nulls.movers_removed)],
    ])),
    heading("The null runs"),
    tableOf(["Kind", "Tracks", "Highest S/N", "Searches' worth", "In the fit"], runs),
    heading("What each kind cannot see"),
    element("dl", {}, terms(Object.entries(nulls.cannot_see))),
  );
  return [plot("medium", drawScores), words];
}

function exposureParts() {
  const { exposures } = data, isUsed = (each) => each.share > 0, used = exposures.filter(isUsed);
  const aside = exposures.length
    ? exposures.filter((each) => !isUsed(each)).map((each) => [each.file, each.notes])
    : Object.entries(data.set_aside ?? {});
  const noted = used.filter((each) => each.notes).map((each) => [each.file, each.notes]);
  const folded = (name, rows, attributes) =>
    rows.length && element("details", attributes, element("summary", {}, `${name} (${rows.length})`), tableOf(["File", "Notes"], rows));
  const lists = [folded("Set aside", aside, { open: "" }), folded("Notes on those used", noted, {})];
  if (data.fields) {
    const rows = Object.entries(data.fields).map(([name, f]) => [name, f.state, f.exposures, f.accepted, f.flagged, fixed(f.threshold, 2), f.cause]);
    return [tableOf(["Field", "State", "Exposures", "Accepted", "Not accepted", "Threshold", "Cause of failure"], rows)];
  }
  if (!exposures.length) return [absent("This result does not record the quality of its exposures."), ...lists];

  const [start] = extent(used.map((each) => each.mjd_utc), 0), hoursOf = (each) => ((each.mjd_utc ?? NaN) - start) * 24;
  // An exposure set aside for a wrong date would squeeze the rest into one line.
  const [, span] = extent(used.map(hoursOf), 0), range = extent(exposures.map(hoursOf).filter((t) => t > -span && t < 2 * span), 0.03);
  const pointed = absent("Point at an exposure to see its file.");
  const panel = ([label, valueOf]) => plot("short", (host) => {
    const values = extent(used.map(valueOf), 0.15), inset = 0.04 * (values[1] - values[0]);
    const within = (each) => Math.min(Math.max(valueOf(each) ?? -Infinity, values[0] + inset), values[1] - inset);
    const points = exposures.map((each) => [hoursOf(each), isUsed(each) ? valueOf(each) : within(each)]);
    const quality = chart(host, { label: `hours from MJD ${fixed(start, 4)} UTC`, range }, { label, range: values });
    quality.marks(points.filter((_, i) => isUsed(exposures[i])), `blue ${used.length > 300 ? "specks" : "dots"}`);
    quality.marks(points.filter((_, i) => !isUsed(exposures[i])), "red", CROSS);
    quality.svg.addEventListener("pointermove", (event) => {
      const each = exposures[quality.nearest(points, event)];
      if (each) pointed.textContent = `${each.file}: ${label} ${figures(valueOf(each), 3)}`;
    });
  });
  const panels = [
    ["FWHM (px)", (each) => each.fwhm],
    ["noise (counts)", (each) => each.noise],
    ["background (counts)", (each) => each.background],
    ["flux scale", (each) => each.flux_scale],
    ["information (%)", (each) => 100 * each.share],
    ["exposure (s)", (each) => each.exposure_s],
  ].map(panel);
  const crosses = aside.length ? " A cross is one that was set aside; it is at the edge if its value is off the scale or unknown." : "";
  return [paragraph(`${used.length} of ${counted(exposures.length, "exposure")} were used.${crosses}`), element("div", { class: "columns" }, panels), pointed, ...lists];
}

function drawGrid(host) {
  const { axis, at, completeness, lower, upper } = data.completeness.grid, x = axis === "mag" ? at : at.map(Math.log10);
  const grid = chart(host, { label: axis === "mag" ? "magnitude" : "log10 flux (counts)", range: extent(x) }, { label: "completeness", range: [-0.03, 1.03] });
  grid.lines(x.map((value, i) => (known(completeness[i]) ? [[value, lower[i]], [value, upper[i]]] : [])), "blue thin");
  grid.marks(x.map((value, i) => [value, completeness[i]]), "blue dots");
  grid.key("● all fakes together, with intervals", "blue");
}

function completenessParts() {
  const { figure, grid, fits, rate_unit: unit } = data.completeness;
  if (!(figure || grid || fits)) return [absent("Not measured. Run xstack completeness into this folder, and make the report again.")];
  const measure = (fit, name, digits) => (known(fit[name]) ? `${figures(fit[name], digits)} ± ${figures(fit[`${name}_err`])}` : "–");
  const by = fits?.some((fit) => known(fit.distance_low)) ? "distance" : "rate";
  const rates = (fit) => (fit.all_rates ? "all" : `${figures(fit[`${by}_low`], 3)} to ${figures(fit[`${by}_high`], 3)}`);
  return [
    figure && element("img", { src: `data:image/png;base64,${figure}`, alt: "Completeness curves, losses and biases" }),
    grid && plot("medium", drawGrid),
    fits && tableOf(
      [by === "rate" ? `Rate (${unit})` : "Distance (au)", "Fakes", "Half at magnitude", "Half at flux (counts)", "Plateau", "Width (mag)", ""],
      fits.map((fit) => [rates(fit), fit.n, measure(fit, "m50", 4), measure(fit, "flux50", 3), measure(fit, "plateau", 3), measure(fit, "width", 2), fit.note]),
    ),
  ];
}

function settingParts() {
  const shown = (value) => (typeof value === "string" ? value : known(value) && value % 1 ? figures(value, 5) : JSON.stringify(value));
  const source = { folder: data.folder, recipe: data.recipe, reference_file: data.reference_file };
  const blocks = Object.entries({ "Asked for": { ...source, ...data.settings }, Plan: data.plan, Versions: data.versions });
  return [element("div", { class: "columns" }, blocks.map(([name, values]) => {
    const pairs = Object.entries(values ?? {}).filter(([, value]) => value !== null);
    return values && element("div", {}, heading(name), element("dl", {}, terms(pairs.map(([key, value]) => [key, shown(value)]))));
  }))];
}

function showOverview() {
  showSummary();
  const sections = { nulls: nullParts, exposures: exposureParts, completeness: completenessParts, settings: settingParts };
  for (const [id, parts] of Object.entries(sections)) filled(byId(id), {}, parts());
  for (const button of document.querySelectorAll("[data-goto]")) button.onclick = () => byId(button.dataset.goto).scrollIntoView();
}
