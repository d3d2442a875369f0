/* A product in two steps: the rows are normed, rounded if the weights are integers, and laid out in tiles; then the
 * threads share the panels. Dense layers and experts differ only in which rows meet which matrix. */
#include "product.h"

#include "rows.h"
#include "tile.h"

enum {
    SWEEP_TILES = 8,       /* that share one reading of a matrix; their inputs should stay in the cache */
    DISTANCE = 8192,       /* bytes that a lone tile fetches ahead of itself */
    CLAIM_BYTES = 1 << 14, /* of weights that a thread takes at a time, at least */
};

typedef struct {
    int64_t matrix, first, rows;
} Tile;

typedef struct {
    const Tile *tiles;
    int64_t count;
} Sweep;

typedef struct {
    const Projection *p;
    const float *x;
    const int64_t *sources;
    float *y;
    int adding;
    uint8_t *inputs; /* for each tile, [groups][rows] blocks */
    Tile *tiles;
    Sweep *sweeps;
} Product;

INLINE int64_t row_bytes(const Projection *p) { return group_count(p) * input_bytes(p->format); }

int64_t product_bytes(const Projection *p, int64_t rows) {
    return round_up(rows * row_bytes(p), LINE) + rows * (int64_t)(sizeof(Tile) + sizeof(Sweep));
}

INLINE void round_block(const vec x[GROUP / LANES], Rounded *to) {
    vec tops = {0}, sums = {0};
    UNROLLED (int i = 0; i < GROUP / LANES; i++) tops = larger(magnitude(x[i]), tops);
    const float top = largest_lane(tops), factor = top > 1e-30f ? 127 / top : 0;
    UNROLLED (int i = 0; i < GROUP / LANES; i++) {
        typedef VECTOR(int8_t, LANES) bytes;
        const vec steps = x[i] * factor;
        /* As in `nearest`, which leaves the integer in the lowest bits. */
        ((bytes *)to->words)[i] = __builtin_convertvector((ivec)(steps + 12582912.0f), bytes);
        sums += nearest(steps);
    }
    const float sum = sum_lanes(sums);
    const int finite = sum == sum; /* bytes can't hold a NaN, so the scale passes it on */
    to->scale = finite ? top / 127 : NAN;
    to->sum = to->scale * sum;
    to->offset = finite ? -DOT8_OFFSET * (int32_t)sum : 0;
}

static void lay_out(const void *argument, int64_t item, int thread) {
    const Product *job = argument;
    const Projection own = *job->p, *p = &own;
    const Tile tile = job->tiles[item];
    const int64_t size = input_bytes(p->format), inputs = p->inputs;
    for (int64_t r = 0; r < tile.rows; r++) {
        const float *x = job->x + (job->sources ? job->sources[tile.first + r] : tile.first + r) * inputs;
        const float lift = p->format == BF12 ? power_of_two(LIFT) : 1;
        const float scale = (p->normed ? inverse_rms(x, inputs, p->eps) : 1) * lift, *gain = p->gain;
        uint8_t *to = job->inputs + tile.first * row_bytes(p) + r * size;
        for (int64_t first = 0; first < inputs; first += GROUP, to += tile.rows * size) {
            vec block[GROUP / LANES];
            UNROLLED (int i = 0; i < GROUP / LANES; i++) {
                const int64_t k = first + i * LANES;
                block[i] = load_some(x + k, inputs - k) * scale;
                if (gain) block[i] *= load_some(gain + k, inputs - k);
            }
            if (is_integer(p->format)) round_block(block, (Rounded *)to);
            else
                UNROLLED (int i = 0; i < GROUP / LANES; i++) ((vec *)to)[i] = block[i];
        }
    }
}

/* For calibration. One thread adds the rows in order, so that the sums repeat exactly. */
static void add_squares(const Product *job, Tile tile) {
    const Projection *p = job->p;
    for (int64_t row = tile.first; row < tile.first + tile.rows; row++) {
        const float *x = job->x + (job->sources ? job->sources[row] : row) * p->inputs;
        const float scale = p->normed ? inverse_rms(x, p->inputs, p->eps) : 1;
        for (int64_t k = 0; k < p->inputs; k++) {
            const float input = x[k] * scale * (p->gain ? p->gain[k] : 1);
            p->squares[k] += input * input;
        }
    }
}

typedef void Kernel(int64_t rows, const uint8_t *panel, int64_t groups, const uint8_t *x, vec sums[][WIDE], Ahead ahead,
                    int64_t advance);

/* The skeleton, compiled for each format and each number of rows. */
#define CASE(format, n)                                                                                                \
    if (n <= tile_rows(format) && rows == n) tile(format, n, panel, groups, x, sums, ahead, advance);
#define KERNEL(f)                                                                                                      \
    static void kernel_##f(int64_t rows, const uint8_t *panel, int64_t groups, const uint8_t *x, vec sums[][WIDE],     \
                           Ahead ahead, int64_t advance) {                                                             \
        CASE(f, 1)                                                                                                     \
        CASE(f, 2)                                                                                                     \
        CASE(f, 3)                                                                                                     \
        CASE(f, 4) CASE(f, 5) CASE(f, 6) CASE(f, 7) CASE(f, 8) CASE(f, 9) CASE(f, 10) CASE(f, 11) CASE(f, 12)          \
    }
KERNEL(F32)
KERNEL(F16)
KERNEL(BF16)
KERNEL(BF12)
KERNEL(Q8_0)
KERNEL(Q4_0)
KERNEL(INT4)
static Kernel *const kernels[] = {kernel_F32,  kernel_F16,  kernel_BF16, kernel_BF12,
                                  kernel_Q8_0, kernel_Q4_0, kernel_INT4};

/* The sums of a tile over BF12's codes -> those over its weights. x: [groups][rows][GROUP], lifted. */
INLINE void apply_trailer(const Trailer *trailer, const float *x, int64_t rows, vec sums[][WIDE]) {
    for (int64_t r = 0; r < rows; r++)
        UNROLLED (int v = 0; v < WIDE; v++) sums[r][v] *= load(trailer->scales + v * LANES);
    for (const Stray *it = trailer->strays; it < trailer->strays + trailer->count; it++) {
        const float *inputs = x + it->input / GROUP * rows * GROUP + it->input % GROUP;
        for (int64_t r = 0; r < rows; r++)
            ((float *)sums[r])[it->place] += inputs[r * GROUP] * power_of_two(-LIFT) * from_bfloat(it->weight);
    }
}

/* One row's sums for a panel -> its outputs. */
INLINE void finish(const Projection *p, int64_t panel, const vec sums[WIDE], float *y, int adding) {
    const int64_t outputs = p->outputs, step = p->gated ? 2 : 1;
    for (int64_t v = 0, at = panel * panel_outputs(p); v < WIDE && at < outputs; v += step, at += LANES) {
        vec value = p->bias ? sums[v] + load_some(p->bias + at, outputs - at) : sums[v];
        if (p->gated) {
            const vec other = p->bias ? sums[v + 1] + load_some(p->bias + outputs + at, outputs - at) : sums[v + 1];
            value = value / (1.0f + exponential(-value)) * other;
        }
        if (adding) value += load_some(y + at, outputs - at);
        store_some(y + at, value, outputs - at);
    }
}

static void sweep_panel(const void *argument, int64_t item, int thread) {
    const Product *job = argument;
    const Projection own = *job->p, *p = &own; /* a copy, which no store can change */
    const Sweep sweep = job->sweeps[item / panel_count(p)];
    const int64_t panel = item % panel_count(p), groups = group_count(p), size = panel_bytes(p);
    const uint8_t *weights = panel_at(p, sweep.tiles->matrix, panel);
    const int64_t advance = pieces_of(size / groups, sweep.count);
    for (int64_t t = 0; t < sweep.count; t++) {
        const Tile tile = sweep.tiles[t];
        /* A lone tile fetches a little ahead of itself, and several share the fetching of the next panel. */
        const int64_t distance = sweep.count == 1 ? DISTANCE : size + t * groups * advance;
        const Ahead ahead = {(uintptr_t)weights + distance, pieces_of(LINE, sweep.count)};
        float *y = job->y + tile.first * p->outputs;
        for (int64_t r = 0; r < tile.rows; r++) /* another core may hold these lines */
            for (int64_t at = 0; at < panel_outputs(p); at += LINE / sizeof *y)
                __builtin_prefetch(
                    (const void *)((uintptr_t)(y + r * p->outputs) + (panel * panel_outputs(p) + at) * sizeof *y), 1);
        vec sums[FLOAT_TILE][WIDE];
        const uint8_t *x = job->inputs + tile.first * row_bytes(p);
        kernels[p->format](tile.rows, weights, groups, x, sums, ahead, advance);
        if (p->format == BF12)
            apply_trailer((const Trailer *)(weights + groups_bytes(p)), (const float *)x, tile.rows, sums);
        for (int64_t r = 0; r < tile.rows; r++) finish(p, panel, sums[r], y + r * p->outputs, job->adding);
    }
}

void multiply_assigned(const Projection *p, const float *x, Assignment assignment, float *y, int adding,
                       void *scratch) {
    const int64_t rows = assignment.ends[p->count - 1];
    Product job = {p, x, assignment.sources, y, adding, scratch, NULL, NULL};
    job.tiles = (Tile *)(job.inputs + round_up(rows * row_bytes(p), LINE));
    job.sweeps = (Sweep *)(job.tiles + rows);
    int64_t tiles = 0, sweeps = 0;
    for (int64_t matrix = 0, first = 0; matrix < p->count; first = assignment.ends[matrix++]) {
        const int64_t own = assignment.ends[matrix] - first;
        const int64_t cuts = pieces_of(own, tile_rows(p->format)), turns = pieces_of(cuts, SWEEP_TILES);
        for (int64_t i = 0; i < turns; i++)
            job.sweeps[sweeps++] =
                (Sweep){job.tiles + tiles + cuts * i / turns, cuts * (i + 1) / turns - cuts * i / turns};
        for (int64_t i = 0; i < cuts; i++)
            job.tiles[tiles++] = (Tile){matrix, first + own * i / cuts, own * (i + 1) / cuts - own * i / cuts};
    }
    for (int64_t t = 0; p->squares && t < tiles; t++) add_squares(&job, job.tiles[t]);
    parallel(lay_out, &job, tiles, 1);
    parallel(sweep_panel, &job, sweeps * panel_count(p), pieces_of(CLAIM_BYTES, panel_bytes(p)));
}

int64_t project(const Resources *resources, const Projection *p, const float *x, int64_t rows, float *y) {
    Arena arena = {resources, 0};
    void *scratch = take(&arena, product_bytes(p, rows));
    if (exhausted(&arena)) return arena.used;
    enter(resources);
    multiply(p, x, rows, y, scratch);
    leave();
    return DONE;
}

const char *instruction_set(void) { return INSTRUCTION_SET; }
