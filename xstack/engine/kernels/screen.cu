// The screen. cpu.py explains the sums, and layout.py the arrays.

KERNEL(fill_signal, const u16* packed, const i64* cutouts, const i64* layout, i32 unit, i32 phases, i32 limit,
       const f32* scales, i8* out) {
    THREAD;
    const Window from = ((const Window*)cutouts)[z], to = ((const Window*)layout)[z];
    if (x >= to.columns * phases || y >= to.rows * phases) return;
    const u16 pixel = packed[from.start + (y * from.columns + x) * unit];
    const f32 value = f32(clamp<i32>(i8(pixel), -limit, limit) * (pixel >> 8)) * scales[z];
    const i64 row = (y % phases * phases + x % phases) * to.rows + y / phases;
    out[to.start + row * (to.columns + PAD) + x / phases] = i32(rintf(clamp(value, -127.0f, 127.0f)));
}

KERNEL(fill_information, const u16* packed, const i64* cutouts, const i64* layout, i32 step, const f32* scales,
       const f32* dither, i16* out) {
    THREAD;
    const Window from = ((const Window*)cutouts)[z], to = ((const Window*)layout)[z];
    if (x >= to.columns || y >= to.rows) return;
    const f32 root = packed[from.start + (y * step + step / 4) * from.columns + x * step + step / 4] >> 8;
    out[to.start + y * (to.columns + PAD) + x] = i32(fminf(root * root * scales[z] + dither[z], 32767));
}

__device__ i32 floor_divide(i32 value, i32 by) { return (value < 0 ? value - by + 1 : value) / by; }

// ROWS rows of one column, of plane z of the array (cell, segment, phase, row, column).
template <class T, i32 MOST>
__device__ void sum_rows(i32 x, i32 y, i32 z, i32 nx, const T* values, const i64* layout, i32 phases, i32 bits,
                         i32 exposures, const i32* segments, i32 count, const i32* within, const i32* corners, i32 rows,
                         T* out) {
    const i32 phase = z % (phases * phases), part = z / (phases * phases), segment = part % count;
    const i32* path = within + 2 * i64(part / count) * exposures;
    i32 sums[ROWS];
    for (i32 k = 0; k < ROWS; k++) sums[k] = (1 << bits) / 2;
    for (i32 i = segments[segment]; i < segments[segment + 1]; i++) {
        const Window plane = ((const Window*)layout)[i];
        const i32 u = phase % phases + path[2 * i], v = phase / phases + path[2 * i + 1];
        const i32 right = floor_divide(u, phases), down = floor_divide(v, phases), pitch = plane.columns + PAD;
        const i32 column = corners[2 * part] + right + x - plane.left;
        const i32 row = corners[2 * part + 1] + down + y * ROWS - plane.top, height = plane.rows;
        if (column < 0 || column >= plane.columns) continue;
        const i64 first = ((v - down * phases) * phases + u - right * phases) * plane.rows + row;
        const T* at = values + plane.start + first * pitch + column;
        for (i32 k = 0; k < ROWS; k++) sums[k] += unsigned(row + k) < unsigned(height) ? at[k * pitch] : 0;
    }
    for (i32 k = 0; k < ROWS; k++)
        if (y * ROWS + k < rows) out[(i64(z) * rows + y * ROWS + k) * nx + x] = clamp(sums[k] >> bits, -MOST - 1, MOST);
}

KERNEL(sum_signal, const i8* values, const i64* layout, i32 phases, i32 bits, i32 exposures, const i32* segments,
       i32 count, const i32* within, const i32* corners, const u8* used, i32 rows, i8* out) {
    THREAD;
    if (used[z])
        sum_rows<i8, 127>(x, y, z, nx, values, layout, phases, bits, exposures, segments, count, within, corners, rows, out);
}

KERNEL(sum_information, const i16* values, const i64* layout, i32 phases, i32 bits, i32 exposures, const i32* segments,
       i32 count, const i32* within, const i32* corners, const u8* used, i32 rows, i16* out) {
    THREAD;
    if (used[z])
        sum_rows<i16, 32767>(x, y, z, nx, values, layout, phases, bits, exposures, segments, count, within, corners, rows, out);
}

__device__ i32 add_saturating(i32 sum, i8 term) { return clamp(sum + term, -128, 127); }

__device__ i32 signal_at(const i8* sums, const i64* where, i32 count) {
    i32 sum = 0;
    for (i32 s = 0; s < count; s++) sum = add_saturating(sum, sums[where[s]]);
    return sum;
}

// Two by two starts of one template, which share their information.
KERNEL(test_tracks, const i8* a_sums, const i64* a_where, i64 a_first, i32 a_pitch, const i16* b_sums, const i64* b_where,
       i64 b_first, i32 b_pitch, i32 count, i32 first_template, const f32* factors, i32 least, i32 top, i32 rows, i32 left,
       i32 columns, i32* found, i64 room, i64* total) {
    THREAD;
    const i64 m = first_template + z;
    a_sums += 2 * (i64(y) * a_pitch + x) - a_first, a_where += m * count;
    b_sums += i64(y) * b_pitch + x - b_first, b_where += m * count;
    i32 a[4] = {}, b = 0;
    for (i32 s = 0; s < count; s++) {
        const i8* at = a_sums + a_where[s];
        for (i32 k = 0; k < 4; k++) a[k] = add_saturating(a[k], at[k / 2 * a_pitch + k % 2]);
        b += b_sums[b_where[s]];
    }
    const i32 limit = min(i32(sqrtf(f32(clamp(b, least, 32767))) * factors[m]), 127) - 1;
#pragma unroll
    for (i32 k = 0; k < 4; k++) {
        const i32 row = 2 * y + k / 2, column = 2 * x + k % 2, outward = k % 2 ? 1 : -1;
        if (a[k] <= limit || row >= rows || column >= columns || a[k] < a[k ^ 1]) continue;
        const bool ends_run = column % RUN == (k % 2 ? RUN - 1 : 0);
        if (!ends_run && a[k] < signal_at(a_sums + k / 2 * a_pitch + k % 2 + outward, a_where, count)) continue;
        const i64 slot = atomicAdd((unsigned long long*)total, 1ull);
        if (slot >= room) continue;
        found[4 * slot] = left + column, found[4 * slot + 1] = top + row;
        found[4 * slot + 2] = m, found[4 * slot + 3] = 1024 * a[k] / max(limit, 1);
    }
}
