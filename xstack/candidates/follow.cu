// One thread climbs from one seed. follow.py explains the steps, under the same names.

struct Peak {
    f64 snr, gain, step[4];
};

__device__ void cubic(f64 part, f64* weights, f64* slopes) {
    const f64 square = part * part, cube = square * part;
    weights[0] = -0.5 * part + square - 0.5 * cube, slopes[0] = -0.5 + 2 * part - 1.5 * square;
    weights[1] = 1 - 2.5 * square + 1.5 * cube, slopes[1] = -5 * part + 4.5 * square;
    weights[2] = 0.5 * part + 2 * square - 1.5 * cube, slopes[2] = 0.5 + 4 * part - 4.5 * square;
    weights[3] = -0.5 * square + 0.5 * cube, slopes[3] = 1.5 * square - part;
}

struct Night {
    const u16* values;
    const Window* layout;
    i32 count;
    const f64 *hours, *exposure_h, *response, *snr_of_code;
    f64 sigma;
    const f64 *speeds, *kept;
    i32 n_speeds;

    __device__ f64 kept_at(f64 speed) const {
        const f64 place = log(fmax(speed / speeds[0], 1.0)) / log(speeds[1] / speeds[0]);
        const i32 index = min(i32(place), n_speeds - 2);
        return kept[index] + fmin(place - index, 1.0) * (kept[index + 1] - kept[index]);
    }

    __device__ f64 nearest_snr(const f64* track) const {
        f64 a = 0, b = 1e-30;
        for (i32 i = 0; i < count; i++) {
            const Window window = layout[i];
            const i64 x = i64(floor(track[0] + track[2] * hours[i] + 0.5)) - window.left;
            const i64 y = i64(floor(track[1] + track[3] * hours[i] + 0.5)) - window.top;
            if (x < 0 || x >= window.columns || y < 0 || y >= window.rows) continue;
            const u16 packed = values[window.start + y * window.columns + x];
            const f64 root = (packed >> 8) * response[i];
            a += root * snr_of_code[packed & 255], b += root * root;
        }
        return a / sqrt(b);
    }

    __device__ Peak measure(const f64* track) const {
        const f64 speed = hypot(track[2], track[3]);
        f64 a = 0, b = 0, bt = 0, btt = 0, gx = 0, gy = 0, gxt = 0, gyt = 0;
        for (i32 i = 0; i < count; i++) {
            const Window window = layout[i];
            const f64 trail = speed * exposure_h[i] / sigma, hour = hours[i];
            const i32 parts = i32(trail / 1.5) + 1;
            f64 light = 0, along_x = 0, along_y = 0, weight = 0;
            for (i32 part = 0; part < parts; part++) {
                const f64 when = hour + ((part + 0.5) / parts - 0.5) * exposure_h[i];
                const f64 x = track[0] + track[2] * when - window.left, y = track[1] + track[3] * when - window.top;
                if (!(x >= 1 && x < window.columns - 2 && y >= 1 && y < window.rows - 2)) continue;
                const u16* pixels = values + window.start;
                const f64 root = (pixels[i32(y + 0.5) * window.columns + i32(x + 0.5)] >> 8) * response[i];
                f64 across[4], x_slope[4], down[4], y_slope[4];
                cubic(x - i32(x), across, x_slope), cubic(y - i32(y), down, y_slope);
                pixels += (i32(y) - 1) * window.columns + i32(x) - 1;
                for (i32 j = 0; j < 4; j++) {
                    f64 level = 0, slope = 0;
                    for (i32 k = 0; k < 4; k++) {
                        const f64 value = snr_of_code[pixels[j * window.columns + k] & 255];
                        level += across[k] * value, slope += x_slope[k] * value;
                    }
                    light += root * down[j] * level;
                    along_x += root * down[j] * slope, along_y += root * y_slope[j] * level;
                }
                weight += root * root;
            }
            if (parts > 1) {
                light /= parts, along_x /= parts, along_y /= parts;
                weight /= parts * sqrt(1 + trail * trail * (1 - 1.0 / parts / parts) / 12);
            }
            a += light, b += weight, bt += weight * hour, btt += weight * hour * hour;
            gx += along_x, gy += along_y, gxt += along_x * hour, gyt += along_y * hour;
        }
        if (!(a > 0 && b > 0)) return {};
        const f64 mean = bt / b, scale = 2 * sigma * sigma / a, root = sqrt(b * kept_at(speed));
        const f64 variance = btt / b - mean * mean + 1e-6 * hours[0] * hours[0];
        const f64 dvx = scale * (gxt - mean * gx) / variance, dvy = scale * (gyt - mean * gy) / variance;
        const f64 dx = scale * gx - mean * dvx, dy = scale * gy - mean * dvy;
        return {a / root, (gx * dx + gy * dy + gxt * dvx + gyt * dvy) / (2 * root), {dx, dy, dvx, dvy}};
    }

    // Whether the climb reaches `keep`. It need go no higher.
    __device__ bool reaches(const f64* seed, f64 keep) const {
        f64 track[4] = {seed[0], seed[1], seed[2], seed[3]}, trial[4], boost = 1;
        const f64 longest = fmax(-hours[0], hours[count - 1]);
        Peak best = measure(track);
        for (i32 step = 0; step < 40 && best.snr < keep; step++) {
            if (best.snr + 4 * best.gain + 0.3 < keep || best.gain < 2e-3 || boost < 0.1) break;
            const f64 length = hypot(best.step[0], best.step[1]) + longest * hypot(best.step[2], best.step[3]);
            for (i32 k = 0; k < 4; k++) trial[k] = track[k] + fmin(boost, 4 * sigma / length) * best.step[k];
            const Peak reached = measure(trial);
            if (reached.snr > best.snr) {
                boost = reached.snr - best.snr > 1.4 * boost * best.gain ? 2 * boost : fmax(boost / 2, fmin(boost, 1.0));
                best = reached;
                for (i32 k = 0; k < 4; k++) track[k] = trial[k];
            } else {
                boost /= 3;
            }
        }
        return best.snr >= keep;
    }
};

KERNEL(climb, const u16* values, const i64* layout, i32 count, const f64* hours, const f64* exposure_h, const f64* response,
       const f64* snr_of_code, f64 sigma, const f64* speeds, const f64* kept, i32 n_speeds, const f64* seeds, f64 keep,
       f64 slack, u8* passed) {
    THREAD;
    const Night night = {values, (const Window*)layout, count, hours, exposure_h, response, snr_of_code, sigma, speeds, kept, n_speeds};
    const f64* seed = seeds + 5 * i64(x);
    passed[x] = night.nearest_snr(seed) >= seed[4] - slack && night.reaches(seed, keep - slack);
}
