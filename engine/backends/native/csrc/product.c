/* A matrix product, in two steps.
 *
 * First the rows are normed, rounded if the weights are integers, and laid out in tiles. Then the threads share out the
 * panels, and multiply each with the tiles. Dense layers and experts differ only in which rows meet which matrix.
 */
#include "product.h"

#include "rows.h"
#include "tile.h"

enum {
    MAX_SWEEP_TILES = 8,       /* The inputs of so many tiles of floats should stay in the cache. */
    PREFETCH_DISTANCE = 8192,  /* A lone tile fetches so many bytes ahead of itself. */
    MIN_CLAIM_BYTES = 1 << 14, /* A thread takes at least so many bytes of weights at a time. */
    MIN_CLAIM_INPUTS = 8192,   /* A thread rounds at least so many inputs at a time. */
};

/* A few neighbouring rows of the output, which come from one matrix. */
typedef struct {
    int64_t matrix;
    int64_t first_row;
    int64_t rows;
} Tile;

/* The tiles that share one reading of their matrix from memory. */
typedef struct {
    const Tile *tiles;
    int64_t tile_count;
} Sweep;

typedef struct {
    const Projection *projection; /* It has no parts. */
    const float *x;
    const int64_t *sources;
    float *y;
    int64_t y_stride; /* The floats from one row of `y` to the next. */
    OutputMode mode;
    uint8_t *tile_inputs; /* Each tile's inputs, in the layout of `tile.h`. */
    Tile *tiles;
    Sweep *sweeps;
    const Tile **tile_of_row;
    int64_t tile_count;
    int64_t sweep_count;
} Product;

INLINE int64_t input_row_bytes(const Projection *projection) {
    return group_count(projection) * group_bytes(projection->format);
}

INLINE int64_t tile_inputs_bytes(const Projection *projection, int64_t rows) {
    return round_up(rows * input_row_bytes(projection), CACHE_LINE);
}

/* One part of a projection, as a projection of its own. It starts at row number `first_row` of the whole. */
static Projection part_of(const Projection *whole, const Part *part, int64_t first_row) {
    Projection projection = *whole;
    projection.panels = part->panels;
    projection.format = part->format;
    projection.outputs = part->rows;
    projection.max_outliers = part->max_outliers;
    projection.gated = 0;
    projection.part_count = 0;
    if (whole->bias) projection.bias += first_row;
    return projection;
}

int64_t product_bytes(const Projection *projection, int64_t rows) {
    if (!projection->part_count)
        return tile_inputs_bytes(projection, rows) + rows * (int64_t)(sizeof(Tile) + sizeof(Sweep) + sizeof(Tile *));
    int64_t bytes = 0;
    for (int64_t i = 0; i < projection->part_count; i++) {
        const Projection part = part_of(projection, projection->parts + i, 0);
        bytes = max64(bytes, product_bytes(&part, rows));
    }
    return bytes;
}

/* The inputs from which a row of the output is computed. */
INLINE const float *source_row(const Product *product, int64_t row) {
    return product->x + (product->sources ? product->sources[row] : row) * product->projection->inputs;
}

INLINE float norm_scale(const Projection *projection, const float *x) {
    return projection->normed ? inverse_rms(x, projection->inputs, projection->eps) : 1;
}

/* ---- Step 1: the inputs ---- */

/* Load a row's group number `group`, times `scale` and the projection's gain. Beyond the row's end there are zeros. */
INLINE void load_group(const Projection *projection, const float *x, float scale, int64_t group,
                       vec to[GROUP_VECTORS]) {
    UNROLLED (int i = 0; i < GROUP_VECTORS; i++) {
        const int64_t k = group * GROUP + i * LANES;
        vec inputs = load_partial(x + k, projection->inputs - k) * scale;
        if (projection->gain) inputs *= load_partial(projection->gain + k, projection->inputs - k);
        to[i] = inputs;
    }
}

/* These write one row's groups to `to`, with room between them for the other rows of a tile of `rows` rows. */
INLINE void lay_out_floats(const Projection *projection, const float *x, float *to, int64_t rows) {
    const float lift = projection->format == BF12 ? power_of_two(BF12_LIFT) : 1;
    const float scale = norm_scale(projection, x) * lift;
    for (int64_t group = 0; group < group_count(projection); group++)
        load_group(projection, x, scale, group, (vec *)(to + group * rows * GROUP));
}

INLINE void lay_out_integers(const Projection *projection, const float *x, IntegerGroup *to, int64_t rows) {
    const float scale = norm_scale(projection, x);
    const int64_t groups = group_count(projection);
    const int spans = spans_in_group(projection->format);
    const int centre = product_centre(projection->format);
    for (int64_t first = 0; first < groups; first += LANES) {
        _Alignas(CACHE_LINE) vec inputs[LANES][GROUP_VECTORS];
        ROLLED (int i = 0; i < LANES; i++) load_group(projection, x, scale, first + i, inputs[i]);
        round_groups(inputs, min64(LANES, groups - first), spans, centre, to + first * rows, rows);
    }
}

static void lay_out_row(const void *argument, int64_t row, int thread) {
    const Product *product = argument;
    const Projection projection = *product->projection; /* No store can change a copy, so it stays in registers. */
    const Tile tile = *product->tile_of_row[row];
    const float *x = source_row(product, row);
    uint8_t *tile_inputs = product->tile_inputs + tile.first_row * input_row_bytes(&projection);
    void *to = tile_inputs + (row - tile.first_row) * group_bytes(projection.format);
    if (is_integer(projection.format)) lay_out_integers(&projection, x, to, tile.rows);
    else lay_out_floats(&projection, x, to, tile.rows);
}

/* How many rows are worth another thread's while. Floats are only copied, which is quick. */
INLINE int64_t rows_per_claim(const Projection *projection) {
    return is_integer(projection->format) ? ceil_div(MIN_CLAIM_INPUTS, projection->inputs) : FLOAT_TILE_ROWS;
}

/* Calibration needs the squares of the inputs. One thread adds the rows in order, so that the sums repeat exactly. */
static void add_input_squares(const Product *product, int64_t rows) {
    const Projection *projection = product->projection;
    for (int64_t row = 0; row < rows; row++) {
        const float *x = source_row(product, row);
        const float scale = norm_scale(projection, x);
        for (int64_t k = 0; k < projection->inputs; k++) {
            const float input = x[k] * scale * (projection->gain ? projection->gain[k] : 1);
            projection->input_squares[k] += input * input;
        }
    }
}

/* ---- Step 2: the panels ---- */

/* A kernel multiplies a panel with a tile, for one format. */
#define WITH_ROWS(format, count) multiply_tile_if(format, count, work);
/* clang-format off */
#define DEFINE_KERNEL(format, ...)                                                                                     \
    static void kernel_##format(const TileWork *restrict work) {                                                       \
        WITH_ROWS(format, 1) WITH_ROWS(format, 2)  WITH_ROWS(format, 3)  WITH_ROWS(format, 4)                          \
        WITH_ROWS(format, 5) WITH_ROWS(format, 6)  WITH_ROWS(format, 7)  WITH_ROWS(format, 8)                          \
        WITH_ROWS(format, 9) WITH_ROWS(format, 10) WITH_ROWS(format, 11) WITH_ROWS(format, 12)                         \
    }
/* clang-format on */
EACH_FORMAT(DEFINE_KERNEL)

#define LIST_KERNEL(format, ...) [format] = kernel_##format,
static void (*const KERNELS[FORMAT_COUNT])(const TileWork *) = {EACH_FORMAT(LIST_KERNEL)};

/* Turn a tile's sums over BF12's codes into sums over its weights. `x` has the tile's inputs, which are lifted. */
INLINE void apply_trailer(const Trailer *trailer, const float *x, int64_t rows, vec sums[][PANEL_VECTORS]) {
    for (int64_t r = 0; r < rows; r++)
        UNROLLED (int v = 0; v < PANEL_VECTORS; v++) sums[r][v] *= load(trailer->scales + v * LANES);
    for (int64_t i = 0; i < trailer->outlier_count; i++) {
        const Outlier outlier = trailer->outliers[i];
        const float *inputs = x + outlier.input / GROUP * rows * GROUP + outlier.input % GROUP;
        for (int64_t r = 0; r < rows; r++)
            ((float *)sums[r])[outlier.row] += inputs[r * GROUP] * power_of_two(-BF12_LIFT) * from_bf16(outlier.weight);
    }
}

/* Add the bias to one row's sums for a panel, apply the gate, and write the outputs to that row, `y`. */
INLINE void write_outputs(const Projection *projection, int64_t panel, const vec sums[PANEL_VECTORS], float *y,
                          OutputMode mode) {
    const int64_t outputs = projection->outputs;
    const float *bias = projection->bias;
    int64_t first = panel * panel_outputs(projection);
    for (int64_t v = 0; v < PANEL_VECTORS && first < outputs; v += projection->gated ? 2 : 1) {
        const int64_t remaining = outputs - first;
        vec result = sums[v];
        if (bias) result += load_partial(bias + first, remaining);
        if (projection->gated) {
            vec value = sums[v + 1];
            if (bias) value += load_partial(bias + outputs + first, remaining);
            result = silu(result) * value;
        }
        if (mode == ACCUMULATE) result += load_partial(y + first, remaining);
        if (mode == GATE) result *= silu(load_partial(y + first, remaining));
        store_partial(y + first, result, remaining);
        first += LANES;
    }
}

/* Ask early for the lines that a tile will write, since another core may hold them. */
INLINE void prefetch_outputs(const Projection *projection, int64_t panel, const float *y, int64_t y_stride,
                             int64_t rows) {
    const int64_t bytes = panel_outputs(projection) * sizeof(float);
    for (int64_t r = 0; r < rows; r++) {
        const uintptr_t start = (uintptr_t)(y + r * y_stride) + panel * bytes;
        for (int64_t offset = 0; offset < bytes; offset += CACHE_LINE)
            __builtin_prefetch((const void *)(start + offset), 1);
    }
}

/* Multiply one panel with all the tiles of one sweep. */
static void sweep_panel(const void *argument, int64_t item, int thread) {
    const Product *product = argument;
    const Projection projection = *product->projection; /* No store can change a copy, so it stays in registers. */
    const Sweep sweep = product->sweeps[item / panel_count(&projection)];
    const int64_t panel = item % panel_count(&projection);
    const uint8_t *weights = panel_at(&projection, sweep.tiles->matrix, panel);
    const int64_t groups = group_count(&projection);
    const int64_t size = panel_bytes(&projection);
    const int64_t prefetch_advance = ceil_div(size / groups, sweep.tile_count);
    for (int64_t t = 0; t < sweep.tile_count; t++) {
        const Tile tile = sweep.tiles[t];
        const uint8_t *x = product->tile_inputs + tile.first_row * input_row_bytes(&projection);
        float *y = product->y + tile.first_row * product->y_stride;

        /* A lone tile fetches a little ahead of itself. Several tiles each fetch a share of the next panel. */
        const int64_t distance = sweep.tile_count == 1 ? PREFETCH_DISTANCE : size + t * groups * prefetch_advance;
        const Prefetcher prefetcher = {(uintptr_t)weights + distance, ceil_div(CACHE_LINE, sweep.tile_count)};
        prefetch_outputs(&projection, panel, y, product->y_stride, tile.rows);

        _Alignas(CACHE_LINE) vec sums[MAX_TILE_ROWS][PANEL_VECTORS];
        const TileWork work = {weights, block_count(&projection), x, tile.rows, sums, prefetcher, prefetch_advance};
        KERNELS[projection.format](&work);
        if (projection.format == BF12)
            apply_trailer((const Trailer *)(weights + trailer_start(&projection)), (const float *)x, tile.rows, sums);
        for (int64_t r = 0; r < tile.rows; r++)
            write_outputs(&projection, panel, sums[r], y + r * product->y_stride, product->mode);
    }
}

/* ---- The whole product ---- */

/* Cut one matrix's rows evenly into as few tiles as can hold them, and those tiles likewise into sweeps. */
static void plan_tiles(Product *product, int64_t matrix, int64_t first_row, int64_t rows) {
    const int64_t tiles = ceil_div(rows, max_tile_rows(product->projection->format));
    /* A tile of integers is large enough to be a sweep of its own. */
    const int64_t sweeps = is_integer(product->projection->format) ? tiles : ceil_div(tiles, MAX_SWEEP_TILES);
    for (int64_t i = 0; i < sweeps; i++) {
        const int64_t begin = tiles * i / sweeps;
        const int64_t end = tiles * (i + 1) / sweeps;
        product->sweeps[product->sweep_count++] = (Sweep){product->tiles + product->tile_count + begin, end - begin};
    }
    for (int64_t i = 0; i < tiles; i++) {
        const int64_t begin = rows * i / tiles;
        const int64_t end = rows * (i + 1) / tiles;
        Tile *tile = product->tiles + product->tile_count++;
        *tile = (Tile){matrix, first_row + begin, end - begin};
        for (int64_t row = begin; row < end; row++) product->tile_of_row[first_row + row] = tile;
    }
}

/* Run a product whose inputs and outputs have been filled in. */
static void run_product(Product product, const int64_t *ends, void *scratch) {
    const Projection *projection = product.projection;
    const int64_t rows = ends[projection->matrices - 1];
    product.tile_inputs = scratch;
    product.tiles = (Tile *)(product.tile_inputs + tile_inputs_bytes(projection, rows));
    product.sweeps = (Sweep *)(product.tiles + rows);
    product.tile_of_row = (const Tile **)(product.sweeps + rows);
    int64_t first_row = 0;
    for (int64_t matrix = 0; matrix < projection->matrices; matrix++) {
        plan_tiles(&product, matrix, first_row, ends[matrix] - first_row);
        first_row = ends[matrix];
    }
    parallel_for(lay_out_row, &product, rows, rows_per_claim(projection));
    const int64_t panels_per_claim = ceil_div(MIN_CLAIM_BYTES, panel_bytes(projection));
    parallel_for(sweep_panel, &product, product.sweep_count * panel_count(projection), panels_per_claim);
}

/* Each part fills its own columns of `y`. If the whole is gated, the second part finds its gates in those columns. */
static void run_parts(Product whole, const int64_t *ends, void *scratch) {
    int64_t first_row = 0;
    for (int64_t i = 0; i < whole.projection->part_count; i++) {
        const Projection part = part_of(whole.projection, whole.projection->parts + i, first_row);
        Product product = whole;
        product.projection = &part;
        if (whole.projection->gated) product.mode = i == 0 ? OVERWRITE : GATE;
        else product.y += first_row;
        run_product(product, ends, scratch);
        first_row += part.outputs;
    }
}

void multiply_assigned(const Projection *projection, const float *x, Assignment assignment, float *y, OutputMode mode,
                       void *scratch) {
    const Product product = {
        .projection = projection,
        .x = x,
        .sources = assignment.sources,
        .y = y,
        .y_stride = projection->outputs,
        .mode = mode,
    };
    if (projection->input_squares) add_input_squares(&product, assignment.ends[projection->matrices - 1]);
    if (projection->part_count) run_parts(product, assignment.ends, scratch);
    else run_product(product, assignment.ends, scratch);
}

int64_t project(const Resources *resources, const Projection *projection, const float *x, int64_t rows, float *y) {
    Arena arena = {resources, 0};
    void *scratch = take_bytes(&arena, product_bytes(projection, rows));
    if (is_exhausted(&arena)) return arena.used;
    acquire_pool(resources);
    multiply(projection, x, rows, y, scratch);
    release_pool();
    return DONE;
}

const char *instruction_set(void) { return INSTRUCTION_SET; }
