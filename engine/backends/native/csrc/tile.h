/* The one inner loop: a panel times a few rows. Each sum runs over the inputs in order, whatever the tile's size. */
#pragma once

#include "panels.h"

/* A tile's inputs are [groups][rows] of these, or of float[GROUP] for weights that are floats. */
typedef struct {
    uint32_t words[GROUP / 4]; /* signed bytes */
    float scale, sum;          /* a byte's worth, and the worth of all */
    int32_t offset;            /* takes back what DOT8_OFFSET adds */
} Rounded;

INLINE int64_t input_bytes(Format format) { return is_integer(format) ? sizeof(Rounded) : GROUP * sizeof(float); }
INLINE int64_t tile_rows(Format format) { return is_integer(format) ? INTEGER_TILE : FLOAT_TILE; }

/* Memory must stay busy during the arithmetic. For each line that a tile reads, it asks for one here, and moves on. */
typedef struct {
    uintptr_t at, step;
} Ahead;

INLINE void fetch(Ahead *ahead, int64_t lines) {
    UNROLLED (int64_t i = 0; i < lines; i++, ahead->at += ahead->step)
        __builtin_prefetch((const void *)ahead->at, 0, 2);
}

/* One vector of the weights at a step's input `k`. */
INLINE vec load_floats(Format format, const uint8_t *units, const uvec fourth[WORDS], int k, int vector) {
    if (format == F32) return ((const vec *)units)[k * WIDE + vector];
    if (format == F16) return from_half(((const hvec *)units)[k * WIDE + vector]);
    const uvec words = k < 3 ? ((const uvec *)units)[k * WORDS + vector / 2] : fourth[vector / 2];
    return (vec)((vector % 2 ? words : words << 16) & (format == BF12 ? CODE : 0xffff) << 16);
}

INLINE void add_floats(Format format, int rows, const uint8_t *units, const float *x, vec sums[][WIDE], Ahead *ahead) {
    const int step = format == BF12 ? 4 : 2, size = PANEL * block_bytes(format) * step / GROUP;
    ROLLED (const float *end = x + GROUP; x < end; x += step, units += size) {
        fetch(ahead, pieces_of(size, LINE));
        uvec fourth[WORDS]; /* gathered where they are used, they make a tile a fifth slower */
        UNROLLED (int w = 0; w < WORDS; w++)
            fourth[w] = format == BF12 ? fourth_codes((const uvec *)units + w) : (uvec){0};
        UNROLLED (int k = 0; k < step; k++) {
            vec weights[WIDE];
            UNROLLED (int v = 0; v < WIDE; v++) weights[v] = load_floats(format, units, fourth, k, v);
            UNROLLED (int r = 0; r < rows; r++)
                UNROLLED (int v = 0; v < WIDE; v++) sums[r][v] = fused(weights[v], splat(x[r * GROUP + k]), sums[r][v]);
        }
    }
}

INLINE void add_integers(Format format, int rows, const uint8_t *group, const Rounded *x, vec sums[][WIDE],
                         Ahead *ahead) {
    const uvec *units = (const uvec *)group;
    const hvec *headers = (const hvec *)(units + block_units(format) * WIDE);
    const int steps = block_units(format), halves = format == Q8_0 ? 1 : 2;
    ivec dots[INTEGER_TILE][WIDE];
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int v = 0; v < WIDE; v++)
            dots[r][v] = (ivec){0} + (format == Q8_0 && DOT8_OFFSET != 0 ? x[r].offset : 0);
    fetch(ahead, 1);
    EACH_DOT (int unit = 0; unit < steps; unit++) {
        fetch(ahead, PANEL * 4 / LINE);
        UNROLLED (int half = 0; half < halves; half++) { /* a byte of a 4-bit block holds inputs k and k + 16 */
            uvec weights[WIDE];
            UNROLLED (int v = 0; v < WIDE; v++)
                weights[v] = format == Q8_0 ? units[unit * WIDE + v] : units[unit * WIDE + v] >> 4 * half & 0x0f0f0f0f;
            UNROLLED (int r = 0; r < rows; r++) {
                const uvec inputs = (uvec){0} + x[r].words[unit + 4 * half];
                UNROLLED (int v = 0; v < WIDE; v++)
                    if (format == Q8_0) dots[r][v] = dot8(dots[r][v], weights[v], inputs);
                    else dots[r][v] = dot4(dots[r][v], weights[v], inputs);
            }
        }
    }
    UNROLLED (int v = 0; v < WIDE; v++) {
        const vec scale = header_scale(format, headers[v]), lowest = -scale * header_zero(format, headers[v]);
        UNROLLED (int r = 0; r < rows; r++) {
            const vec dot = to_float(format == Q8_0 ? dots[r][v] : widen4(dots[r][v]));
            sums[r][v] = fused(dot, scale * x[r].scale, sums[r][v]);
            if (format != Q8_0) sums[r][v] = fused(lowest, splat(x[r].sum), sums[r][v]);
        }
    }
}

INLINE void tile(Format format, int rows, const uint8_t *panel, int64_t groups, const uint8_t *x, vec out[][WIDE],
                 Ahead ahead, int64_t advance) {
    vec sums[FLOAT_TILE][WIDE];
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int v = 0; v < WIDE; v++) sums[r][v] = splat(0);
    for (; groups; groups--, panel += PANEL * block_bytes(format), x += rows * input_bytes(format)) {
        Ahead within = ahead;
        if (is_integer(format)) add_integers(format, rows, panel, (const Rounded *)x, sums, &within);
        else add_floats(format, rows, panel, (const float *)x, sums, &within);
        ahead.at += advance;
    }
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int v = 0; v < WIDE; v++) out[r][v] = sums[r][v];
}
