// The reference search as a GPU would plainly do it: one thread for each track, in float32.
KERNEL(plain, const f32* psi, const f32* phi, const i32* offsets, i32 count, i32* best) {
    THREAD;
    f32 a = 0, b = 1e-20f;
    for (i32 i = 0; i < count; i++) {
        const i32 column = x + offsets[2 * (z * count + i)], row = y + offsets[2 * (z * count + i) + 1];
        if (column < 0 || column >= nx || row < 0 || row >= ny) continue;
        a += psi[(i * ny + row) * nx + column], b += phi[(i * ny + row) * nx + column];
    }
    atomicMax(best + y * nx + x, __float_as_int(a / sqrtf(b)));  // Positive floats sort as their bits do.
}
