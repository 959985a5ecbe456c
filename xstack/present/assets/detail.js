// The selected candidate: its stamps, curves and evidence.

const LEVELS = [
  "a statistical detection",
  "stands out from the nulls in one third",
  "stands out from the nulls in two of three thirds",
  "seen again in an independent observation",
  "confirmed by an orbit or a designation",
];
const flagsOf = (row) => row.flags.split("|").filter(Boolean);
const rateOf = (row) => (known(row.rate_ra) ? Math.hypot(row.rate_ra, row.rate_dec) : Math.hypot(row.vx, row.vy));
const angleOf = (row) =>
  (((known(row.rate_ra) ? Math.atan2(row.rate_ra, row.rate_dec) : Math.atan2(-row.vx, row.vy)) * 180) / Math.PI + 360) % 360;
const RARE = 1e-6; // No fitted tail can be trusted to tell smaller numbers of false tracks apart.
let blinker;

function drawStamps(row) {
  clearInterval(blinker);
  const { stamps } = row, smooth = byId("smooth").checked;
  if (!stamps) {
    const why = row.digest
      ? `Only ${counted(data.most_pictured, "candidate")} have pictures in this report. This one's are in its bundle.`
      : "This result has no evidence bundles, and so no pictures. Search again to make them.";
    byId("stamps").replaceChildren(element("p", { class: "empty" }, why));
    return;
  }
  const [[stack, withStars], thirds, frames] = [[stamps.stack, stamps.with_stars], stamps.thirds, stamps.frames].map(
    (texts) => texts.map((text) => pixelsOf(text, stamps, smooth)),
  );
  const title = `${figures(stamps.shape[1] * stamps.scale)} px a side, centred on the track, with x to the right and y up`;
  const panel = (image, white, words) => {
    const canvas = element("canvas", { title, role: "img", "aria-label": words });
    paint(canvas, image, stamps, white, smooth);
    return element("figure", {}, canvas, element("figcaption", {}, words));
  };
  const thirdName = (i) => {
    const snr = row.views.find((view) => view.group === i)?.snr;
    return `${["1st", "2nd", "3rd"][i]} third${known(snr) ? `, S/N ${figures(snr)}` : ""}`;
  };
  const frameWhite = whiteOf(frames, stamps), frameName = (i) => `Blink ${i + 1} of ${frames.length}`;
  const blink = panel(frames[0], frameWhite, frames.length ? frameName(0) : "Blink");
  byId("stamps").replaceChildren(
    panel(stack, whiteOf([stack], stamps), `Stack, ${figures(stamps.shape[1] * stamps.scale)} px wide`),
    panel(levelled(withStars), whiteOf([levelled(withStars)], stamps), "With stars"),
    ...thirds.map((image, i) => panel(image, whiteOf(thirds, stamps), thirdName(i))),
    blink,
  );
  let frame = 0;
  blinker = setInterval(() => {
    if (!byId("blink").checked || !frames.length) return;
    frame = (frame + 1) % frames.length;
    paint(blink.firstChild, frames[frame], stamps, frameWhite, smooth);
    blink.lastChild.textContent = frameName(frame);
  }, frames.length > 6 ? 250 : 400);
}

function drawLightCurve(host, row) {
  if (!row?.curve) return host.replaceChildren();
  const { used, left_out: left, per_point: binned } = row.curve;
  // An exposure that barely covers the track has a huge error, which must not set the scale.
  const usual = [...used.error].sort((a, b) => a - b)[used.error.length >> 1];
  const ends = used.flux.flatMap((flux, i) => (used.error[i] < 3 * usual ? [flux - used.error[i], flux + used.error[i]] : []));
  const range = extent([0, row.flux, ...ends], 0.1), inset = 0.04 * (range[1] - range[0]);
  const within = (flux) => Math.min(Math.max(flux ?? -Infinity, range[0] + inset), range[1] - inset);
  const hours = { label: "hours from the first exposure", range: extent([...used.hours, ...left.hours], 0.03) };
  const curve = chart(host, hours, { label: "flux (counts)", range });
  curve.level(0, "ink thin");
  curve.level(row.flux, "ink dashed thin");
  curve.lines(used.hours.map((t, i) => [[t, used.flux[i] - used.error[i]], [t, used.flux[i] + used.error[i]]]), "blue thin");
  curve.marks(used.hours.map((t, i) => [t, used.flux[i]]), "blue dots used");
  curve.marks(left.hours.map((t, i) => [t, within(left.flux[i])]), "red left-out", CROSS);
  curve.key(binned > 1 ? `● ${binned} exposures a point` : "● light curve", "blue");
  curve.key("- - fitted flux", "grey");
  if (left.hours.length) curve.key("× left out", "red");
}

function drawGrowth(host, row) {
  if (!row?.curve?.used.flux.length) return host.replaceChildren();
  const { flux, error } = row.curve.used;
  let a = 0, b = 0;
  const sums = flux.map((value, i) => [(a += value / error[i] ** 2), (b += error[i] ** -2)]);
  const measured = [[0, 0], ...sums.map(([sumA, sumB]) => [(100 * sumB) / b, sumA / Math.sqrt(sumB)])];
  // Given the total, a steady source's S/N so far has a variance of 1 less its share of the information.
  const law = (sigmas) =>
    Array.from({ length: 41 }, (_, i) => i / 40).map((root) => [100 * root ** 2, (root * a) / Math.sqrt(b) + sigmas * Math.sqrt(1 - root ** 2)]);
  const range = extent([row.snr, ...[...measured, ...law(2)].map((point) => point[1])]);
  const growth = chart(host, { label: "share of the information (%)", range: [0, 100] }, { label: "raw S/N so far", range });
  growth.line([...law(2), ...law(-2).reverse()], "grey band");
  growth.line(law(0), "ink dashed thin");
  growth.line(measured, "blue");
  growth.level(row.snr, "ink dotted");
  growth.key("— sum", "blue");
  growth.key("- - √ law ± 2σ", "grey");
  growth.key("··· final S/N", "ink");
}

function falseTracks(row) {
  if (!known(row.false_tracks)) return [data.nulls ? "not measured for a track that fails the vetting" : "not measured by null searches"];
  const interval = `${figures(row.false_tracks_low)} to ${figures(row.false_tracks_high)}`;
  return [
    `${row.false_tracks < RARE ? `under ${figures(RARE, 1)}` : figures(row.false_tracks)} per search (95%: ${interval}) `,
    row.extrapolated && badge("extrapolated", "warning"),
  ];
}

function showFacts(row) {
  const sky = known(row.ra), listed = (pairs) => pairs.filter(([, p]) => known(p)).map(([name, p]) => `${name} ${figures(p)}`).join(", ");
  const chances = listed([["L1 p", row.p_l1], ["L2 p", row.p_l2], ["L2 q", row.q_l2]]);
  const thirds = row.views?.some((view) => known(view.p)) ? `; thirds ${row.views.map((view) => figures(view.p)).join(", ")}` : "";
  byId("title").textContent = `Candidate ${row.id}`;
  byId("badges").replaceChildren(
    row.accepted ? badge("accepted", "blue") : badge("not accepted"),
    badge(`S/N ${fixed(row.snr, 1)}`, "ink"),
    ...flagsOf(row).map((flag) => badge(flag, "warning")),
  );
  byId("measured").replaceChildren(...terms([
    row.field && ["Field", `${row.field}, id ${row.field_id}${row.also_in ? `; also in ${row.also_in.replaceAll("|", ", ")}` : ""}`],
    sky && ["RA, Dec", `${fixed(row.ra, 5)}°, ${fixed(row.dec, 5)}°`],
    ["x, y", `${fixed(row.x, 1)}, ${fixed(row.y, 1)} px at MJD ${fixed(row.mjd_utc, 5)} UTC`],
    ["Motion", `${sky ? `${fixed(rateOf(row), 2)}″/h at PA ${fixed(angleOf(row), 1)}°; ` : ""}${fixed(row.vx, 2)}, ${fixed(row.vy, 2)} px/h`],
    known(row.distance) && ["Distance", `${figures(row.distance, 3)} au from the Sun${known(row.distance_low) ? ` (95%: ${figures(row.distance_low, 3)} to ${figures(row.distance_high, 3)})` : ""}`],
    known(row.e) && ["Orbit", `e ${fixed(row.e, 2)} ± ${fixed(row.e_err, 2)}, i ${fixed(row.inc, 1)}° ± ${fixed(row.inc_err, 1)}°, q ${figures(row.q, 3)} ± ${figures(row.q_err)} au`],
    known(row.predicted_ra) && ["Predicted", `${fixed(row.predicted_ra, 5)}°, ${fixed(row.predicted_dec, 5)}° within ${figures(row.predicted_err)}″ at MJD ${fixed(row.predicted_mjd_utc, 3)}`],
    (row.known || row.ObjID) && ["Known as", row.known || row.ObjID],
    ["Flux", `${figures(row.flux, 3)} ± ${figures(row.flux_err)} counts${known(row.mag) ? `, mag ${fixed(row.mag, 2)}` : ""}`],
    ["Exposures", `${row.n_exposures}${row.curve ? ` of ${row.curve.exposures}` : ""}`],
  ]));
  byId("flags").replaceChildren(...terms(flagsOf(row).map((flag) => [flag, data.flags[flag] ?? ""])));
  byId("evidence").replaceChildren(...terms([
    ["Level", `L${row.level}: ${LEVELS[row.level]}`],
    ["False tracks", ...falseTracks(row)],
    chances && ["p-values", chances + thirds],
    row.motion_class && ["Motion class", `${row.motion_class}${known(row.p_class) ? ` (p ${figures(row.p_class)})` : ""}`],
    row.digest && ["Bundle", element("span", { title: row.digest }, `sha256:${row.digest.slice(0, 16)}`)],
  ]));
}
