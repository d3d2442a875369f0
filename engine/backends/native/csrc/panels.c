/* Putting a matrix's rows into panels, and reading a row back. */
#include "panels.h"

#include "pool.h"

/* Where one row of a matrix lies. */
typedef struct {
    uint8_t *panel;
    int64_t row; /* Counted within the panel: its vector times LANES, plus its lane. */
} Location;

static Location locate(const Projection *projection, int64_t matrix, int64_t row) {
    const int64_t output = row % projection->outputs;
    const int64_t within_panel = output % panel_outputs(projection);
    int64_t vector = within_panel / LANES;
    /* A gated matrix has all its gates first, and then all its values. In a panel they take turns. */
    if (projection->gated) vector = 2 * vector + row / projection->outputs;
    return (Location){
        .panel = panel_at(projection, matrix, output / panel_outputs(projection)),
        .row = vector * LANES + within_panel % LANES,
    };
}

/* ---- Packing ---- */

/* The arguments of `pack`. */
typedef struct {
    const Projection *projection;
    int64_t matrix;
    int64_t first;
    int64_t count;
    const uint8_t *rows;
    const int64_t *order;
} PackJob;

/* These spread one row's block over the panel block that it belongs to. */
INLINE void pack_floats(Format format, const uint8_t *block, int64_t row, uint8_t *panel_block) {
    const int64_t unit_bytes = TRAITS[format].unit_bytes;
    const int64_t place = format == BF16 ? paired_place(row) : row;
    for (int64_t unit = 0; unit < GROUP; unit++)
        memcpy(panel_block + (unit * PANEL_WIDTH + place) * unit_bytes, block + unit * unit_bytes, unit_bytes);
}

INLINE void pack_integers(Format format, const uint8_t *block, int64_t row, uint8_t *panel_block) {
    for (int start = 0; start < factor_bytes(format); start += FACTOR_BYTES)
        memcpy(panel_block + start * PANEL_WIDTH + row * FACTOR_BYTES, stored_factors(format, block) + start,
               FACTOR_BYTES);
    uint8_t *scales = (uint8_t *)scale_bytes(format, panel_block, 0, 0) + row;
    for (int i = 0; i < header_bytes(format) - factor_bytes(format); i++)
        scales[i * PANEL_WIDTH] = stored_scales(format, block)[i];
    for (int group = 0; group < groups_in_block(format); group++) {
        uint32_t quads[QUADS];
        uint32_t units[QUADS];
        UNROLLED (int quad = 0; quad < QUADS; quad++) quads[quad] = stored_quad(format, block, group, quad);
        encode_group(format, quads, units);
        uint32_t *to = (uint32_t *)group_units(format, panel_block, group) + row;
        UNROLLED (int unit = 0; unit < TRAITS[format].code_bits; unit++) to[unit * PANEL_WIDTH] = units[unit];
    }
}

/* Pack PANEL_WIDTH rows together, block by block, so that what is being written stays in the cache. */
INLINE void pack_rows_as(Format format, const PackJob *job, int64_t item) {
    const int64_t blocks = block_count(job->projection);
    const int64_t first = item * PANEL_WIDTH;
    const int64_t count = min64(PANEL_WIDTH, job->count - first);
    Location locations[PANEL_WIDTH];
    for (int64_t i = 0; i < count; i++) locations[i] = locate(job->projection, job->matrix, job->first + first + i);
    for (int64_t block = 0; block < blocks; block++) {
        for (int64_t i = 0; i < count; i++) {
            const int64_t source_row = job->order ? job->order[first + i] : first + i;
            const uint8_t *from = job->rows + (source_row * blocks + block) * TRAITS[format].block_bytes;
            uint8_t *to = locations[i].panel + block * panel_block_bytes(format);
            if (is_integer(format)) pack_integers(format, from, locations[i].row, to);
            else pack_floats(format, from, locations[i].row, to);
        }
    }
}

static void pack_rows(const void *argument, int64_t item, int thread) {
    const PackJob *job = argument;
#define PACK_AS(name, ...)                                                                                             \
    if (name != BF12 && job->projection->format == name) pack_rows_as(name, job, item);
    EACH_FORMAT(PACK_AS)
}

int64_t packed_bytes(const Projection *projection) {
    return projection->matrices * panel_count(projection) * panel_bytes(projection);
}

int64_t pack(const Resources *resources, const Projection *projection, int64_t matrix, int64_t first, int64_t count,
             const void *rows, const int64_t *order) {
    const PackJob job = {projection, matrix, first, count, rows, order};
    acquire_pool(resources);
    parallel_for(pack_rows, &job, ceil_div(count, PANEL_WIDTH), 1);
    release_pool();
    return DONE;
}

/* ---- Unpacking ---- */

/* The arguments of `unpack`. */
typedef struct {
    const Projection *projection;
    int64_t matrix;
    const int64_t *chosen;
    uint8_t *rows;
} UnpackJob;

/* In these two formats, a header is one factor, and packing leaves the units as they are stored. */
INLINE void unpack_row_as(Format format, const UnpackJob *job, int64_t item) {
    const int64_t blocks = block_count(job->projection);
    const Location location = locate(job->projection, job->matrix, job->chosen[item]);
    for (int64_t block = 0; block < blocks; block++) {
        const uint8_t *panel_block = location.panel + block * panel_block_bytes(format);
        const uint32_t *units = (const uint32_t *)group_units(format, panel_block, 0) + location.row;
        uint8_t *to = job->rows + (item * blocks + block) * TRAITS[format].block_bytes;
        memcpy(to, panel_block + location.row * FACTOR_BYTES, FACTOR_BYTES);
        UNROLLED (int unit = 0; unit < TRAITS[format].code_bits; unit++)
            memcpy(to + FACTOR_BYTES + unit * sizeof *units, units + unit * PANEL_WIDTH, sizeof *units);
    }
}

static void unpack_row(const void *argument, int64_t item, int thread) {
    const UnpackJob *job = argument;
    if (job->projection->format == INT4) unpack_row_as(INT4, job, item);
    else unpack_row_as(Q8_0, job, item);
}

int64_t unpack(const Resources *resources, const Projection *projection, int64_t matrix, int64_t count,
               const int64_t *chosen, void *rows) {
    const UnpackJob job = {projection, matrix, chosen, rows};
    acquire_pool(resources);
    parallel_for(unpack_row, &job, count, PANEL_WIDTH);
    release_pool();
    return DONE;
}

/* ---- Reading a row, with the loaders that products use ---- */

INLINE void read_floats(Format format, const uint8_t *block, int64_t row, float weights[GROUP]) {
    for (int first = 0; first < GROUP; first += step_inputs(format)) {
        FloatStep step;
        begin_step(format, block, &step);
        UNROLLED (int k = 0; k < step_inputs(format); k++)
            weights[first + k] = load_floats(format, &step, k, row / LANES)[row % LANES];
        block += step_bytes(format);
    }
}

INLINE void read_integers(Format format, const uint8_t *block, int group, int64_t row, float weights[GROUP]) {
    const int vector = row / LANES;
    const int lane = row % LANES;
    int8_t codes[GROUP];
    UNROLLED (int quad = 0; quad < QUADS; quad++) {
        const uint32_t four_codes = load_codes(format, block, group, quad, vector)[lane];
        memcpy(codes + 4 * quad, &four_codes, sizeof four_codes);
    }
    const int span = TRAITS[format].span;
    for (int first = 0; first < GROUP; first += span) {
        const Scaling scaling = load_scaling(format, block, (group * GROUP + first) / span, vector);
        for (int k = first; k < first + span; k++) weights[k] = scaling.scale[lane] * codes[k] + scaling.offset[lane];
    }
}

INLINE void read_row_as(Format format, Location location, int64_t inputs, float *weights) {
    for (int64_t group = 0; group * GROUP < inputs; group++) {
        const uint8_t *block = location.panel + group / groups_in_block(format) * panel_block_bytes(format);
        float values[GROUP];
        if (is_integer(format)) read_integers(format, block, group % groups_in_block(format), location.row, values);
        else read_floats(format, block, location.row, values);
        memcpy(weights + group * GROUP, values, min64(GROUP, inputs - group * GROUP) * sizeof(float));
    }
}

/* Turn a row of BF12's codes into its weights. */
static void apply_trailer_to_row(const Trailer *trailer, int64_t row, int64_t inputs, float *weights) {
    for (int64_t k = 0; k < inputs; k++) weights[k] = weights[k] * power_of_two(BF12_LIFT) * trailer->scales[row];
    for (int64_t i = 0; i < trailer->outlier_count; i++) {
        const Outlier outlier = trailer->outliers[i];
        if (outlier.row == row) weights[outlier.input] = from_bf16(outlier.weight);
    }
}

void read_row(const Projection *projection, int64_t row, float *weights) {
    const Location location = locate(projection, 0, row);
#define READ_AS(name, ...)                                                                                             \
    if (projection->format == name) read_row_as(name, location, projection->inputs, weights);
    EACH_FORMAT(READ_AS)
    if (projection->format == BF12) {
        const Trailer *trailer = (const Trailer *)(location.panel + trailer_start(projection));
        apply_trailer_to_row(trailer, location.row, projection->inputs, weights);
    }
}
