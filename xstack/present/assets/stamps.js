// Stamps, from bytes to a canvas. Values are S/N, and NaN where there are no data.

function decoded(text) {
  return Float32Array.from(atob(text), (letter) => {
    const code = (letter.charCodeAt(0) << 24) >> 24;
    return code === data.coding.no_data ? NaN : Math.sinh(code / data.coding.per_asinh);
  });
}

// Each pass keeps white noise at unit variance, beside edges and gaps too.
function smoothed(values, [height, width], sigma) {
  const reach = Math.ceil(2.5 * sigma);
  const pass = (from, stride, length) =>
    from.map((value, i) => {
      const place = Math.floor(i / stride) % length;
      let sum = 0, squares = 0;
      for (let k = Math.max(-reach, -place); k <= Math.min(reach, length - 1 - place); k++) {
        const weight = Math.exp((-0.5 * k * k) / sigma ** 2), other = from[i + k * stride];
        if (known(other)) [sum, squares] = [sum + weight * other, squares + weight * weight];
      }
      return known(value) ? sum / Math.sqrt(squares) : NaN;
    });
  return pass(pass(values, 1, width), width, height);
}

// The sky near a star is not at 0. Noise has its lower quartile at -0.67.
function levelled(values) {
  const sorted = values.filter(known).sort(), sky = sorted[sorted.length >> 2] + 0.67;
  return values.map((value) => value - sky);
}

const fwhmOf = (stamps) => stamps.fwhm / stamps.scale;

function pixelsOf(text, stamps, smooth) {
  if (!text) return null;
  return smooth ? smoothed(decoded(text), stamps.shape, fwhmOf(stamps) / 2.8) : decoded(text);
}

// White is set by the middle, so that a bright neighbour does not hide the source.
function whiteOf(images, stamps) {
  const [height, width] = stamps.shape, reach = Math.max(1, fwhmOf(stamps) / 2);
  const central = (_, i) => Math.hypot((i % width) - (width - 1) / 2, Math.floor(i / width) - (height - 1) / 2) <= reach;
  const peaks = images.filter(Boolean).map((image) => Math.max(0, ...image.filter(central).filter(known)));
  return Math.max(5, peaks.sort((a, b) => a - b)[peaks.length >> 1] ?? 0);
}

function paint(canvas, values, stamps, white, smooth) {
  const [height, width] = stamps.shape, side = 360, pen = Object.assign(canvas, { width: side, height: side }).getContext("2d");
  if (!values) {
    Object.assign(pen, { fillStyle: "#c3c9d2", font: "34px sans-serif", textAlign: "center" }).fillText("no data", side / 2, side / 2);
    return;
  }
  const image = new ImageData(width, height), stretch = (value) => Math.asinh((value + 2) / 8);
  values.forEach((value, i) => {
    const grey = (255 * stretch(value)) / stretch(white), flipped = (height - 1 - Math.floor(i / width)) * width + (i % width);
    if (known(value)) image.data.set([grey, grey, grey, 255], 4 * flipped);
  });
  const small = element("canvas", { width, height });
  small.getContext("2d").putImageData(image, 0, 0);
  pen.imageSmoothingEnabled = smooth;
  pen.drawImage(small, 0, 0, side, side);
  const gap = Math.min((1.6 * fwhmOf(stamps) * side) / width, side / 3), middle = side / 2;
  for (const [dx, dy] of [[1, 0], [0, -1]]) {
    pen.moveTo(middle + dx * gap, middle + dy * gap);
    pen.lineTo(middle + dx * (gap + 32), middle + dy * (gap + 32));
  }
  Object.assign(pen, { strokeStyle: "#ffc233", lineWidth: 4 }).stroke();
}
