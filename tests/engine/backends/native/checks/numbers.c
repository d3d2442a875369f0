/* Conversions between number formats, and the checksum. */
#include "checks.h"

/* Every fp16 value, as a weight that is multiplied with 1. */
static void check_widening(void) {
    enum { ALL = 1 << 16 };
    Projection p = {.format = F16, .inputs = 1, .outputs = ALL, .matrices = 1};
    p.panels = memset(reserve(packed_bytes(&p)), 0, packed_bytes(&p));
    uint16_t *rows = memset(NEW(uint16_t, (ALL * GROUP)), 0, ALL * GROUP * 2);
    float *y = NEW(float, ALL);
    EACH (bits, ALL) rows[bits * GROUP] = bits;
    RUN(3, pack, &p, 0, 0, ALL, rows, NULL);
    RUN(3, project, &p, &(float){1}, 1, y);
    EACH (bits, ALL)
        REQUIRE(isnan(from_fp16(bits)) ? isnan(y[bits]) : y[bits] == from_fp16(bits), "%x is %a", (int)bits, y[bits]);
}

/* Into an fp16 cache go, as a head's biases: every finite value, each tie, and the floats on both sides of it. */
static void check_narrowing(void) {
    enum { FINITE = 0x7c00, DIM = 2 * 4 + 1, HEADS = 124 };
    float *bias = floats(3 * HEADS * DIM, 0, 0);
    uint16_t expected[HEADS * DIM];
    uint16_t *store = NEW(uint16_t, 2 * HEADS * DIM);
    const Layer layer = {
        .mixer = MIXER_ATTENTION,
        .into = random_matrix((Projection){.inputs = 1, .outputs = 3 * HEADS * DIM, .bias = bias}).p,
        .out = random_matrix((Projection){.inputs = HEADS * DIM, .outputs = 1}).p,
        .up = random_matrix((Projection){.inputs = 1, .outputs = 1}).p,
        .down = random_matrix((Projection){.inputs = 1, .outputs = 1}).p,
        .attention = {.heads = HEADS, .kv_heads = HEADS, .head_dim = DIM},
    };
    const Backbone backbone = {
        .stack = {.layers = &layer, .depth = 1, .hidden = 1},
        .norm = {.enabled = 1, .weight = &(float){1}, .eps = 1},
    };
    const Segment segment = {.rows = 1, .kv_slots = (int64_t[]){0}};
    Batch batch = {.segments = &segment, .parents = (int64_t[]){ROOT}, .segment_count = 1, .rows = 1};
    batch.tokens = (int64_t[]){MASK - 1};
    batch.embeddings = &(float){0};
    batch.embedding_count = 1;
    batch.stores = (void *[]){store};
    batch.capacity = 1;
    batch.kv_in_fp16 = 1;
    RUN(1, forward, &backbone, &batch, &(float){0}); /* and its scratch serves again */
    for (int first = 0; first < FINITE; first += HEADS) {
        float *values = bias + 2 * HEADS * DIM;
        EACH (i, HEADS * DIM) {
            /* beyond the range: its end */
            const int low = first + i / DIM;
            const int high = low + 1 < FINITE ? low + 1 : low;
            const float tie = low == high ? 65520 : (from_fp16(low) + from_fp16(high)) / 2;
            const float cases[] = {from_fp16(low), nextafterf(tie, 0), tie, nextafterf(tie, INFINITY), 1e30f};
            const int results[] = {low, low, low % 2 ? high : low, high, FINITE - 1};
            const int which = i % DIM == DIM - 1 ? 4 : i % DIM / 2;
            const int negative = which == 4 ? low % 2 : i % DIM % 2;
            values[i] = negative ? -cases[which] : cases[which];
            expected[i] = negative << 15 | results[which];
        }
        REQUIRE(forward(&resources, &backbone, &batch, &(float){0}) == DONE, "it did not finish");
        EACH (i, HEADS * DIM) {
            const uint16_t actual = store[HEADS * DIM + i];
            REQUIRE(actual == expected[i] || !values[i], "%a became %x, not %x", values[i], actual, expected[i]);
        }
    }
}

void check_halves(void) {
    check_widening();
    check_narrowing();
}

/* Every bf16 value comes out of BF12 as it went in, when it shares a row with others from a range of `span` values. */
static void check_every_bfloat(int64_t span) {
    enum { ALL = 1 << 16, INPUTS = 64, OUTPUTS = ALL / INPUTS };
    Projection bf16 = {.format = BF16, .inputs = INPUTS, .outputs = OUTPUTS, .matrices = 1};
    bf16.panels = memset(reserve(packed_bytes(&bf16)), 0, packed_bytes(&bf16));
    uint16_t *rows = NEW(uint16_t, ALL);
    const int64_t *order = shuffled(span);
    EACH (i, ALL) {
        const int64_t rank = i / span * span + order[i % span];
        rows[i] = rank % 2 << 15 | rank / 2;
    }
    RUN(2, pack, &bf16, 0, 0, OUTPUTS, rows, NULL);
    const Projection bf12 = as_bf12(bf16);
    float *x = floats(INPUTS * INPUTS, 0, 0);
    float *y = NEW(float, (INPUTS * OUTPUTS));
    EACH (k, INPUTS) x[k * INPUTS + k] = 1;
    RUN(2, project, &bf12, x, INPUTS, y);
    EACH (j, OUTPUTS) {
        double weights[INPUTS];
        double sum = 0;
        EACH (k, INPUTS / GROUP) decode_block(BF16, (uint8_t *)(rows + j * INPUTS + k * GROUP), weights + k * GROUP);
        EACH (k, INPUTS) sum += weights[k];
        EACH (k, INPUTS) {
            const float actual = y[k * OUTPUTS + j];
            REQUIRE(isfinite(sum) ? actual == weights[k] : !isfinite(actual), "%a became %a", weights[k], actual);
        }
    }
}

/* A power of two has 256 values. So: no outliers but at the ends of the range, half, and nearly all. */
void check_bf12(void) {
    check_every_bfloat(8 * 256);
    check_every_bfloat(32 * 256);
    check_every_bfloat(1 << 16);
}

static double *round_trip(Format format, const float *weights, const float *importance, int64_t rows, int64_t groups) {
    const int64_t size = bytes_of_block(format);
    uint8_t *blocks = reserve(rows * groups * size);
    uint8_t *last = reserve(groups * size);
    RUN(1 + below(3), quantize, format, weights, importance, rows, groups, blocks);
    RUN(1, quantize, format, weights + (rows - 1) * groups * GROUP, importance, 1, groups, last);
    REQUIRE(!memcmp(last, blocks + (rows - 1) * groups * size, groups * size), "a row depends on the others");
    double *values = NEW(double, (rows * groups) * GROUP);
    EACH (i, rows * groups) decode_block(format, blocks + i * size, values + i * GROUP);
    return values;
}

/* The step of plain rounding, which spreads its codes over the block's range. */
static double plain_step(Format format, const float *block, double *lowest) {
    double low = 0;
    double high = 0;
    EACH (k, GROUP) {
        low = fmin(low, block[k]);
        high = fmax(high, block[k]);
    }
    *lowest = format == Q8_0 ? 0 : low;
    return format == Q8_0 ? fmax(high, -low) / 127 : (high - low) / 15;
}

static void check_rounding(Format format, int64_t rows, int64_t groups, double size) {
    const int64_t inputs = groups * GROUP;
    float *weights = NEW(float, (rows * inputs));
    float *uneven = NEW(float, inputs);
    EACH (i, rows * inputs) weights[i] = size * (uniform() + uniform() + uniform());
    EACH (k, inputs) uneven[k] = k % 8 ? 1 : 100;
    const double *values = round_trip(format, weights, floats(inputs, 1, 0), rows, groups);
    const double *careful = round_trip(format, weights, uneven, rows, groups);
    double plain = 0;
    double searched = 0;
    double careless = 0;
    double weighted = 0;
    EACH (i, rows * inputs) {
        double lowest;
        const double step = plain_step(format, weights + i / GROUP * GROUP, &lowest);
        const double miss = values[i] - weights[i];
        REQUIRE(fabs(miss) < 2 * step, "format %d: %g became %g", format, weights[i], values[i]);
        plain += pow(remainder(weights[i] - lowest, step), 2);
        searched += miss * miss;
        careless += uneven[i % inputs] * miss * miss;
        weighted += uneven[i % inputs] * pow(careful[i] - weights[i], 2);
    }
    REQUIRE(searched < 0.97 * plain, "format %d at %g: %g of plain rounding's error", format, size, searched / plain);
    REQUIRE(weighted < 0.9 * careless, "format %d: importance leaves %g of the error", format, weighted / careless);
}

static void check_extremes(Format format) {
    static const float sizes[] = {0, 1e-42f, 1e-20f, 1e-9f, 0.3f, 1e9f, 3e38f};
    EACH (i, 2 * 3 * COUNT(sizes)) {
        /* no input may matter at all */
        const float size = sizes[i / 6];
        const float *importance = floats(GROUP, i % 2, 0);
        const float *weights = i / 2 % 3 ? floats(GROUP, i / 2 % 3 == 1 ? size : -size, 0) : floats(GROUP, 0, size);
        const double *values = round_trip(format, weights, importance, 1, 1);
        EACH (k, GROUP) {
            const double allowed = size > 1e3 ? fabs(weights[k]) * 1.001 + 1e5 : size ? size / 7 + 1e-7 : 0;
            REQUIRE(fabs(values[k] - weights[k]) <= allowed, "format %d: %g became %g", format, weights[k], values[k]);
        }
    }
}

void check_quantize(void) {
    static const Format formats[] = {Q8_0, INT4};
    EACH (i, COUNT(formats)) {
        check_rounding(formats[i], 37, 3, 0.02);
        check_rounding(formats[i], 67, 1, 100);
        check_rounding(formats[i], 1, 50, 1e-3);
        check_extremes(formats[i]);
    }
}

void check_checksum(void) {
    static const int64_t sizes[] = {1, 7, 63, 64, 65, 1000, (2 << 20) + 77};
    EACH (i, COUNT(sizes)) {
        const int64_t size = sizes[i];
        const int64_t places[] = {0, below(size), size - 1};
        uint8_t *data = (uint8_t *)memset(reserve(size + 1), 0, size + 1) + 1; /* not aligned */
        uint64_t whole;
        uint64_t other;
        RUN(1, checksum, data, size, &whole);
        RUN(3, checksum, data, size, &other);
        REQUIRE(other == whole, "it depends on the threads");
        RUN(2, checksum, data, size - 1, &other);
        REQUIRE(other != whole, "a missing zero does not show");
        EACH (j, COUNT(places)) {
            data[places[j]] = 1 << below(8);
            RUN(2, checksum, data, size, &other);
            REQUIRE(other != whole, "a bit of byte %d does not show", (int)places[j]);
            data[places[j]] = 0;
        }
    }
}
