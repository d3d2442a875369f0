/* A matrix product, in two steps.
 *
 * First the rows are normed, rounded if the weights are integers, and laid out in tiles. Then the threads share out the
 * panels, and multiply each with the tiles. Dense layers and experts differ only in which rows meet which matrix.
 */
#include "product.h"

#include "rows.h"
#include "tile.h"

enum {
    MAX_SWEEP_TILES = 8,       /* The inputs of so many tiles should stay in the cache. */
    PREFETCH_DISTANCE = 8192,  /* A lone tile fetches so many bytes ahead of itself. */
    MIN_CLAIM_BYTES = 1 << 14, /* A thread takes at least so many bytes of weights at a time. */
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
        return tile_inputs_bytes(projection, rows) + rows * (int64_t)(sizeof(Tile) + sizeof(Sweep));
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

/* What a dot product with these whole numbers must start from, so that it counts each code as `centre` lower. */
INLINE uint32_t dot_start(vec inputs, int centre) {
    if (!SHORT_SUMS) return (uint32_t)(int32_t)sum_lanes(inputs) * -centre;
    /* The first two inputs of each quad go to the low sum, and the other two to the high one. */
    UNROLLED (int half = LANES / 2; half >= 4; half /= 2)
        UNROLLED (int i = 0; i < half; i++) inputs[i] += inputs[i + half];
    const uint16_t low = (int32_t)(inputs[0] + inputs[1]) * -centre;
    const uint16_t high = (int32_t)(inputs[2] + inputs[3]) * -centre;
    return low | (uint32_t)high << 16;
}

/* Round a group of inputs to 8 bits, so that the largest becomes 127 or -127. */
INLINE void round_group(Format format, const vec x[GROUP / LANES], IntegerGroup *rounded) {
    typedef VECTOR(int8_t, LANES) SignedBytes;
    vec magnitudes = {0};
    UNROLLED (int i = 0; i < GROUP / LANES; i++) magnitudes = vec_max(vec_abs(x[i]), magnitudes);
    const float largest = largest_lane(magnitudes);
    const float factor = largest > 1e-30f ? 127 / largest : 0;
    vec halves[2] = {{0}};
    UNROLLED (int i = 0; i < GROUP / LANES; i++) {
        const vec scaled = x[i] * factor;
        ((SignedBytes *)rounded->quads)[i] = __builtin_convertvector((ivec)(scaled + ROUNDING_BIAS), SignedBytes);
        halves[2 * i * LANES / GROUP] += round_to_nearest(scaled);
    }
    /* Bytes can't hold a NaN, so the scale passes it on. */
    const float sum = sum_lanes(halves[0] + halves[1]);
    const int finite = sum == sum;
    rounded->scale = finite ? largest / 127 : NAN;
    rounded->sum = rounded->scale * sum;
    if (!finite) {
        memset(rounded->starts, 0, sizeof rounded->starts);
    } else if (TRAITS[format].span == GROUP) {
        rounded->starts[0] = dot_start(halves[0] + halves[1], product_centre(format));
    } else {
        UNROLLED (int i = 0; i < 2; i++) rounded->starts[i] = dot_start(halves[i], product_centre(format));
    }
}

static void lay_out_tile(const void *argument, int64_t item, int thread) {
    const Product *product = argument;
    const Projection projection = *product->projection; /* No store can change a copy, so it stays in registers. */
    const Tile tile = product->tiles[item];
    const int64_t inputs = projection.inputs;
    const int64_t padded_inputs = group_count(&projection) * GROUP;
    const int integers = is_integer(projection.format);
    const int64_t size = group_bytes(projection.format);
    const float lift = projection.format == BF12 ? power_of_two(BF12_LIFT) : 1;
    uint8_t *tile_inputs = product->tile_inputs + tile.first_row * input_row_bytes(&projection);
    for (int64_t r = 0; r < tile.rows; r++) {
        const float *x = source_row(product, tile.first_row + r);
        const float scale = norm_scale(&projection, x) * lift;
        uint8_t *to = tile_inputs + r * size;
        for (int64_t first = 0; first < padded_inputs; first += GROUP) {
            vec group[GROUP / LANES];
            UNROLLED (int i = 0; i < GROUP / LANES; i++) {
                const int64_t k = first + i * LANES;
                group[i] = load_partial(x + k, inputs - k) * scale;
                if (projection.gain) group[i] *= load_partial(projection.gain + k, inputs - k);
            }
            if (integers) {
                round_group(projection.format, group, (IntegerGroup *)to);
            } else {
                UNROLLED (int i = 0; i < GROUP / LANES; i++) ((vec *)to)[i] = group[i];
            }
            to += tile.rows * size;
        }
    }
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

/* A kernel is `multiply_tile`, compiled for one format and each number of rows, so that its sums fit in registers. */
#define KERNEL_PARAMETERS                                                                                              \
    int64_t rows, const uint8_t *panel, int64_t blocks, const uint8_t *x, vec sums[][PANEL_VECTORS],                   \
        Prefetcher prefetcher, int64_t prefetch_advance
#define WITH_ROWS(format, count)                                                                                       \
    if (count <= max_tile_rows(format) && rows == count)                                                               \
        multiply_tile(format, count, panel, blocks, x, sums, prefetcher, prefetch_advance);
/* clang-format off */
#define DEFINE_KERNEL(format, ...)                                                                                     \
    static void kernel_##format(KERNEL_PARAMETERS) {                                                                   \
        WITH_ROWS(format, 1) WITH_ROWS(format, 2)  WITH_ROWS(format, 3)  WITH_ROWS(format, 4)                          \
        WITH_ROWS(format, 5) WITH_ROWS(format, 6)  WITH_ROWS(format, 7)  WITH_ROWS(format, 8)                          \
        WITH_ROWS(format, 9) WITH_ROWS(format, 10) WITH_ROWS(format, 11) WITH_ROWS(format, 12)                         \
    }
/* clang-format on */
EACH_FORMAT(DEFINE_KERNEL)

#define LIST_KERNEL(format, ...) [format] = kernel_##format,
static void (*const KERNELS[FORMAT_COUNT])(KERNEL_PARAMETERS) = {EACH_FORMAT(LIST_KERNEL)};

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

        vec sums[FLOAT_TILE_ROWS][PANEL_VECTORS];
        KERNELS[projection.format](tile.rows, weights, block_count(&projection), x, sums, prefetcher, prefetch_advance);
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
    const int64_t sweeps = ceil_div(tiles, MAX_SWEEP_TILES);
    for (int64_t i = 0; i < sweeps; i++) {
        const int64_t begin = tiles * i / sweeps;
        const int64_t end = tiles * (i + 1) / sweeps;
        product->sweeps[product->sweep_count++] = (Sweep){product->tiles + product->tile_count + begin, end - begin};
    }
    for (int64_t i = 0; i < tiles; i++) {
        const int64_t begin = rows * i / tiles;
        const int64_t end = rows * (i + 1) / tiles;
        product->tiles[product->tile_count++] = (Tile){matrix, first_row + begin, end - begin};
    }
}

/* Run a product whose inputs and outputs have been filled in. */
static void run_product(Product product, const int64_t *ends, void *scratch) {
    const Projection *projection = product.projection;
    const int64_t rows = ends[projection->matrices - 1];
    product.tile_inputs = scratch;
    product.tiles = (Tile *)(product.tile_inputs + tile_inputs_bytes(projection, rows));
    product.sweeps = (Sweep *)(product.tiles + rows);
    int64_t first_row = 0;
    for (int64_t matrix = 0; matrix < projection->matrices; matrix++) {
        plan_tiles(&product, matrix, first_row, ends[matrix] - first_row);
        first_row = ends[matrix];
    }
    parallel_for(lay_out_tile, &product, product.tile_count, 1);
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
