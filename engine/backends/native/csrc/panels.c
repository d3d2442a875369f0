/* Putting rows into panels, and reading them back. */
#include "panels.h"

#include "pool.h"

typedef struct {
    uint8_t *panel;
    int64_t unit, row; /* its place among PANEL units, and among PANEL of anything else */
} Place;

static Place locate(const Projection *p, int64_t matrix, int64_t row) {
    const int64_t output = row % p->outputs, within = output % panel_outputs(p), lane = within % LANES;
    const int64_t vector = p->gated ? within / LANES * 2 + row / p->outputs : within / LANES;
    const int64_t plain = vector * LANES + lane;
    return (Place){panel_at(p, matrix, output / panel_outputs(p)), p->format == BF16 ? paired(plain) : plain, plain};
}

typedef struct {
    const Projection *p;
    int64_t matrix, first, count;
    const uint8_t *rows;
    const int64_t *order;
} Packing;

/* PANEL rows, a group at a time, so that what is written stays in the cache. */
INLINE void pack_as(Format format, const Packing *job, int64_t item) {
    const int64_t groups = group_count(job->p), size = unit_bytes(format), units = block_units(format);
    const int64_t first = item * PANEL, count = least(PANEL, job->count - first);
    Place places[PANEL];
    for (int64_t i = 0; i < count; i++) places[i] = locate(job->p, job->matrix, job->first + first + i);
    for (int64_t group = 0; group < groups; group++)
        for (int64_t i = 0; i < count; i++) {
            const int64_t row = job->order ? job->order[first + i] : first + i;
            const uint8_t *from = job->rows + (row * groups + group) * block_bytes(format);
            uint8_t *to = places[i].panel + group * PANEL * block_bytes(format);
            if (is_integer(format)) memcpy(to + units * PANEL * size + places[i].row * 2, from, 2);
            for (int64_t unit = 0; unit < units; unit++)
                memcpy(to + (unit * PANEL + places[i].unit) * size, from + header_bytes(format) + unit * size, size);
        }
}

static void pack_rows(const void *job, int64_t item, int thread) {
    switch ((Format)((const Packing *)job)->p->format) {
    case F32: pack_as(F32, job, item); break;
    case F16:
    case BF16: pack_as(F16, job, item); break;
    case Q8_0: pack_as(Q8_0, job, item); break;
    case Q4_0:
    case INT4: pack_as(Q4_0, job, item); break;
    case BF12: break; /* `squeeze` makes it */
    }
}

int64_t packed_bytes(const Projection *p) { return p->count * panel_count(p) * panel_bytes(p); }

int64_t pack(const Resources *resources, const Projection *p, int64_t matrix, int64_t first, int64_t count,
             const void *rows, const int64_t *order) {
    enter(resources);
    parallel(pack_rows, &(Packing){p, matrix, first, count, rows, order}, pieces_of(count, PANEL), 1);
    leave();
    return DONE;
}

static void read_block(Format format, const uint8_t *group, Place place, float weights[GROUP]) {
    const int64_t size = unit_bytes(format), step = PANEL * size;
    const uint8_t *unit = group + place.unit * size;
    if (is_integer(format)) {
        const hvec header = {*(const uint16_t *)(group + block_units(format) * step + place.row * 2)};
        const float scale = header_scale(format, header)[0], zero = header_zero(format, header)[0];
        for (int k = 0; k < GROUP; k++) {
            const uint8_t byte = unit[(format == Q8_0 ? k : k % 16) / 4 * step + k % 4];
            weights[k] = scale * ((format == Q8_0 ? (int8_t)byte : k < 16 ? byte & 15 : byte >> 4) - zero);
        }
    } else if (format == F32) {
        for (int k = 0; k < GROUP; k++) weights[k] = *(const float *)(unit + k * step);
    } else if (format == BF16) {
        for (int k = 0; k < GROUP; k++) weights[k] = from_bfloat(*(const uint16_t *)(unit + k * step));
    } else if (format == BF12) {
        const int64_t vector = place.row / LANES, lane = place.row % LANES;
        for (int k = 0; k < GROUP; k++) {
            const uvec *words = (const uvec *)(group + k / 4 * 3 * step) + vector / 2;
            const uvec codes = k % 4 < 3 ? words[k % 4 * WORDS] : fourth_codes(words);
            weights[k] = from_bfloat(codes[lane] >> vector % 2 * 16 & CODE);
        }
    } else {
        uint16_t halves[GROUP];
        for (int k = 0; k < GROUP; k++) halves[k] = *(const uint16_t *)(unit + k * step);
        for (int k = 0; k < GROUP; k += LANES) store(weights + k, from_half(*(const hvec *)(halves + k)));
    }
}

void read_row(const Projection *p, int64_t row, float *weights) {
    const Place place = locate(p, 0, row);
    for (int64_t k = 0; k < p->inputs; k += GROUP) {
        float block[GROUP];
        read_block(p->format, place.panel + k / GROUP * PANEL * block_bytes(p->format), place, block);
        memcpy(weights + k, block, least(GROUP, p->inputs - k) * sizeof(float));
    }
    if (p->format != BF12) return;
    const Trailer *trailer = (const Trailer *)(place.panel + groups_bytes(p));
    for (int64_t k = 0; k < p->inputs; k++) weights[k] = weights[k] * power_of_two(LIFT) * trailer->scales[place.row];
    for (const Stray *it = trailer->strays; it < trailer->strays + trailer->count; it++)
        if (it->place == place.row) weights[it->input] = from_bfloat(it->weight);
}
