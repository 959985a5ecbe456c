// The static sky and the filters, with one thread to a pixel. static.py and filters.py explain the steps.

constexpr f32 PER_STEP = 1.0f / WEIGHT_STEPS;

__device__ bool is_valid(f32 value, u16 weight) { return weight > 0 && fabsf(value) <= 3.4028234e38f; }

KERNEL(mean_sky, f32* image, u16* weight, i32 count, const f32* gain, const f32* response, f32* mean, f32* precision,
       f32* worst) {
    THREAD;
    f32 sum = 0, total = 0, most = 0;
    for (i64 i = 0, at = x; i < count; i++, at += nx) {
        if (!is_valid(image[at], weight[at])) image[at] = 0, weight[at] = 0;
        const f32 w = weight[at] * PER_STEP * response[i];
        sum += w * image[at] * gain[i];
        total += w * response[i];
    }
    sum /= total + 1e-20f;
    for (i64 i = 0, at = x; i < count; i++, at += nx) {
        const f32 residual = image[at] * gain[i] - response[i] * sum;
        most = fmaxf(most, residual * residual * weight[at] * PER_STEP);
    }
    mean[x] = sum, precision[x] = total, worst[x] = most;
}

// One pixel through all exposures, and its fit.
struct LightCurve {
    const f32 *image, *gain, *design, *errors;
    const u16* weights;
    i64 pitch;
    i32 terms;
    f32 error, fit[MOST_TERMS];

    __device__ f32 weight(i32 i) const {
        const f32 w = weights[i * pitch] * PER_STEP;
        return w / (1 + w * errors[i] * error);
    }

    __device__ f32 residual(i32 i) const {
        f32 value = image[i * pitch] * gain[i];
        for (i32 k = 0; k < MOST_TERMS; k++) value -= k < terms ? design[i * terms + k] * fit[k] : 0;
        return value;
    }

    // Weighted least squares. Returns the first term's precision. Fixed bounds keep the matrix in registers.
    __device__ f32 solve(i32 count, const u8* kept, i64 kept_pitch) {
        f32 normal[MOST_TERMS][MOST_TERMS + 1] = {};
        for (i32 k = 0; k < MOST_TERMS; k++) normal[k][k] = k ? 1 / (error + 1e-12f) : 1e-20f;
        for (i32 i = 0; i < count; i++) {
            f32 row[MOST_TERMS + 1];
            for (i32 k = 0; k < MOST_TERMS; k++) row[k] = k < terms ? design[i * terms + k] : 0;
            row[MOST_TERMS] = image[i * pitch] * gain[i];
            const f32 w = kept[i * kept_pitch] ? weight(i) : 0;
            for (i32 k = 0; k < MOST_TERMS; k++)
                for (i32 j = k; j <= MOST_TERMS; j++) normal[k][j] += w * row[k] * row[j];
        }
        for (i32 k = 0; k < MOST_TERMS; k++)
            for (i32 row = k + 1; row < MOST_TERMS; row++)
                for (i32 j = row; j <= MOST_TERMS; j++) normal[row][j] -= normal[k][row] * normal[k][j] / normal[k][k];
        for (i32 k = MOST_TERMS - 1; k >= 0; k--) {
            for (i32 j = k + 1; j < MOST_TERMS; j++) normal[k][MOST_TERMS] -= normal[k][j] * fit[j];
            fit[k] = normal[k][MOST_TERMS] / normal[k][k];
        }
        return normal[0][0];
    }

    __device__ bool clip(i32 count, f32 contrast, u8* kept, i64 kept_pitch) const {
        f32 above = 0, below = 0, n_above = 1e-6f, n_below = 1e-6f;
        for (i32 i = 0; i < count; i++) {
            if (!kept[i * kept_pitch]) continue;
            const f32 r = residual(i), square = r * r * weight(i);
            if (r > 0) above += square, n_above += 1;
            else below += square, n_below += 1;
        }
        const f32 upper = fmaxf(BRIGHT_OUTLIER * BRIGHT_OUTLIER, contrast * contrast * below / n_below);
        const f32 lower = fmaxf(OUTLIER * OUTLIER, DARK_CONTRAST * DARK_CONTRAST * above / n_above);
        bool changed = false;
        for (i32 i = 0; i < count; i++) {
            const f32 r = residual(i), w = weight(i);
            const u8 wanted = w > 0 && r * r * w < (r > 0 ? upper : lower);
            changed |= wanted != kept[i * kept_pitch];
            kept[i * kept_pitch] = wanted;
        }
        return changed;
    }
};

KERNEL(robust_sky, f32* image, u16* weight, i32 count, i64 pitch, const f32* gain, const f32* design, i32 terms,
       const f32* errors, const i64* pixels, const f32* light, i32 final, i32 attempts, f32 contrast, u8* kept, f32* out) {
    THREAD;
    image += pixels[x], weight += pixels[x], kept += x;
    LightCurve curve = {image, gain, design, errors, weight, pitch, terms, light[x] * light[x], {}};
    for (i64 i = 0; i < count; i++) kept[i * nx] = curve.weight(i) > 0;
    for (i32 attempt = 0; attempt < attempts; attempt++) {
        const f32 precision = curve.solve(count, kept, nx);
        if (attempt == 0) out[nx + x] = precision;
        if (!curve.clip(count, contrast, kept, nx)) break;
    }
    out[x] = curve.fit[0];
    for (i32 i = 0; final && i < count; i++) {
        image[i * pitch] = curve.residual(i) / gain[i];
        weight[i * pitch] = i32(curve.weight(i) * WEIGHT_STEPS + 0.5f);
    }
}

KERNEL(subtract, f32* image, const f32* mean, const f32* counts) {
    THREAD;
    image[i64(z) * nx + x] -= counts[z] * mean[x];
}

// What psi and phi are filtered from, side by side.
KERNEL(weigh, const f32* image, const u16* weight, const f32* gain, const f32* response, const f32* inverse_precision,
       f32* out) {
    THREAD;
    const i64 at = i64(z) * nx + x;
    const f32 w = is_valid(image[at], weight[at]) ? weight[at] * PER_STEP : 0;
    out[2 * at] = w > 0 ? w * gain[z] * image[at] : 0;
    out[2 * at + 1] = w * (1 - w * response[z] * response[z] * inverse_precision[x]);
}

struct alignas(8) Pair {
    f32 psi, phi;
};

KERNEL(correlate, const f32* inputs, i32 count, const f32* filters, i32 size, const f32* response, f32* snr, u16* root,
       f32* maps) {
    THREAD;
    const i32 top = y - size / 2, left = x - size / 2;
    const i32 j0 = max(-top, 0), j1 = min(size, ny - top), k0 = max(-left, 0), k1 = min(size, nx - left);
    f32 negative = 0, seen = 0;
    for (i64 i = 0; i < count; i++) {
        f32 psi = 0, phi = 0;
        for (i32 j = j0; j < j1; j++) {
            const Pair* row = (const Pair*)inputs + (i * ny + top + j) * nx + left;
            const Pair* taps = (const Pair*)filters + (i * size + j) * size;
            for (i32 k = k0; k < k1; k++) {
                const Pair pixel = row[k], tap = taps[k];
                psi += pixel.psi * tap.psi, phi += pixel.phi * tap.phi;
            }
        }
        const f32 inverse = phi > LEAST_PHI ? 1 / sqrtf(phi) : 0, value = psi * inverse;
        const i64 at = (i * ny + y) * nx + x;
        snr[at] = value, root[at] = i32(phi * inverse * WEIGHT_STEPS + 0.5f);
        negative += response[i] * response[i] * value * fminf(value, 0);
        seen += phi > LEAST_PHI ? response[i] * response[i] : 0;
    }
    maps[i64(y) * nx + x] = negative, maps[(i64(ny) + y) * nx + x] = seen;
}

KERNEL(pack, const f32* snr, const u16* root, const f32* trust, i32 halo, u16* out) {
    THREAD;
    const i64 pitch = nx + 2 * halo, pixel = (y + halo) * pitch + x + halo, at = z * pitch * (ny + 2 * halo) + pixel;
    const f32 value = snr[at] * trust[pixel];
    const i32 code = value > LINEAR_SNR ? min(KNEE + ((__float_as_int(value) - KNEE_BITS) >> 21), 127)
                                        : i32(rintf(fmaxf(value, -LINEAR_SNR) * SNR_STEPS));
    const f32 level = root[at] * trust[pixel] * (f32(FULL_ROOT) / WEIGHT_STEPS) + 0.5f;
    out[(i64(z) * ny + y) * nx + x] = i32(fminf(level, 255)) << 8 | (code & 255);
}
