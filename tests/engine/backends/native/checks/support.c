/* Memory, random data, and the references that several checks share. */
#define _POSIX_C_SOURCE 200809L
#include "checks.h"

enum { MAX_BLOCK = 256 };

_Thread_local Resources resources;
static _Thread_local void **allocations;
static _Thread_local int64_t allocation_count;
static _Thread_local uint64_t state = 1;

#ifdef _WIN32
#include <malloc.h>
static void *allocate_aligned(size_t bytes) { return _aligned_malloc(bytes, ALIGNMENT); }
static void free_aligned(void *memory) { _aligned_free(memory); }
#else
static void *allocate_aligned(size_t bytes) {
    void *memory;
    return posix_memalign(&memory, ALIGNMENT, bytes) ? NULL : memory;
}
static void free_aligned(void *memory) { free(memory); }
#endif

void *reserve(int64_t bytes) {
    void *memory = allocate_aligned(bytes ? bytes : 1);
    REQUIRE(memory, "out of memory");
    allocations = realloc(allocations, (allocation_count + 1) * sizeof *allocations);
    return allocations[allocation_count++] = memset(memory, 0xff, bytes);
}

void release(void) {
    while (allocation_count) free_aligned(allocations[--allocation_count]);
    free(allocations);
    allocations = NULL;
}

int64_t offer(int64_t bytes) {
    if (bytes > 0) resources.scratch = reserve(bytes);
    return resources.bytes = bytes;
}

int64_t below(int64_t limit) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (int64_t)(state >> 33) % limit;
}

double uniform(void) { return below(1 << 30) * 0x1p-29 - 1; }

float *floats(int64_t count, double centre, double spread) {
    float *values = NEW(float, count);
    EACH (i, count) values[i] = centre + spread * uniform();
    return values;
}

int64_t *shuffled(int64_t count) {
    int64_t *order = NEW(int64_t, count);
    EACH (i, count) {
        const int64_t other = below(i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    return order;
}

double from_fp16(uint16_t bits) {
    const int exponent = bits >> 10 & 31;
    const int fraction = bits & 1023;
    const double finite = exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24);
    const double special = fraction ? NAN : INFINITY;
    const double magnitude = exponent < 31 ? finite : special;
    return bits >> 15 ? -magnitude : magnitude;
}

int64_t bytes_of_block(Format format) {
    switch (format) {
    case F32: return 4 * GROUP;
    case Q8_0: return 2 + GROUP;
    case Q4_0:
    case INT4: return 2 + GROUP / 2;
    case Q5_0: return 2 + 4 + GROUP / 2;
    case Q4_K: return 4 + 12 + 128;
    case Q5_K: return 4 + 12 + 32 + 128;
    case Q6_K: return 128 + 64 + 16 + 2;
    default: return 2 * GROUP;
    }
}

int64_t size_of_block(Format format) { return format >= Q4_K ? MAX_BLOCK : GROUP; }

static double fp16_at(const uint8_t *bytes) { return from_fp16(bytes[0] | bytes[1] << 8); }

/* `count` bits of a little-endian string of bits. */
static int bits_at(const uint8_t *bytes, int first, int count) {
    return bytes[first / 8] >> first % 8 & ((1 << count) - 1);
}

/* Weight number k of a block of Q4_K or Q5_K. */
static double weight_with_minimum(Format format, const uint8_t *block, int k) {
    const uint8_t *packed = block + 4;
    const int j = k / 32;
    int scale = packed[j] & 63;
    int minimum = packed[j + 4] & 63;
    if (j >= 4) {
        scale = packed[j + 4] % 16 + packed[j - 4] / 64 * 16;
        minimum = packed[j + 4] / 16 + packed[j] / 64 * 16;
    }
    const uint8_t *nibbles = block + bytes_of_block(format) - 128;
    int code = bits_at(nibbles + k / 64 * 32 + k % 32, k % 64 / 32 * 4, 4);
    if (format == Q5_K) code += 16 * bits_at(block + 16 + k % 32, j, 1);
    return (float)(fp16_at(block) * scale * code - fp16_at(block + 2) * minimum);
}

static double q6_k_weight(const uint8_t *block, int k) {
    const int low = bits_at(block + k / 128 * 64 + k % 64, k % 128 / 64 * 4, 4);
    const int high = bits_at(block + 128 + k / 128 * 32 + k % 32, k % 128 / 32 * 2, 2);
    return fp16_at(block + 208) * (int8_t)block[192 + k / 16] * (low + 16 * high - 32);
}

static double weight_of(Format format, const uint8_t *block, int k) {
    const int nibble = k % 16 * 8 + k / 16 * 4; /* its first bit, among 16 bytes */
    float value = 0;
    switch (format) {
    case F32: memcpy(&value, block + 4 * k, 4); return value;
    case F16: return fp16_at(block + 2 * k);
    case Q8_0: return fp16_at(block) * (int8_t)block[2 + k];
    case Q4_0: return fp16_at(block) * (bits_at(block + 2, nibble, 4) - 8);
    case INT4: {
        const uint16_t header = block[0] | block[1] << 8;
        const double scale = ldexp(32 + (header >> 6 & 31), (header >> 11) - 29);
        return scale * (bits_at(block + 2, nibble, 4) - (header & 63) / 4.0);
    }
    case Q5_0: return fp16_at(block) * (bits_at(block + 6, nibble, 4) + 16 * bits_at(block + 2, k, 1) - 16);
    case Q4_K:
    case Q5_K: return weight_with_minimum(format, block, k);
    case Q6_K: return q6_k_weight(block, k);
    default: memcpy((uint8_t *)&value + 2, block + 2 * k, 2); return value;
    }
}

void decode_block(Format format, const uint8_t *block, double *weights) {
    EACH (k, size_of_block(format)) weights[k] = weight_of(format, block, k);
}

/* Below fp16's normal range, it is a denormal number. */
static uint16_t random_fp16(int exponent) {
    const int magnitude = exponent > -15 ? (exponent + 15) << 10 | below(1024) : below(1024) >> (-15 - exponent);
    return below(2) << 15 | magnitude;
}

/* Weights up to about 2^exponent. Floats beyond `used` are zeros; integers can't promise that. */
static void random_block(Format format, int exponent, int64_t used, uint8_t *block) {
    if (format >= Q8_0) {
        const int extreme = below(8) ? -1 : (int[]){0, 0x7f, 0x80, 0xff}[below(4)]; /* for sums that might overflow */
        EACH (i, bytes_of_block(format)) block[i] = extreme < 0 ? below(256) : extreme;
        static const int integer_bits[] = {[Q8_0] = 8, [Q4_0] = 4, [Q5_0] = 5, [Q4_K] = 10, [Q5_K] = 11, [Q6_K] = 12};
        const uint16_t factor =
            format == INT4 ? (exponent + 20) << 11 | below(2048) : random_fp16(exponent - integer_bits[format]);
        memcpy(block + (format == Q6_K ? 208 : 0), &factor, 2);
        if (format == Q4_K || format == Q5_K) memcpy(block + 2, &(uint16_t){random_fp16(exponent - 7)}, 2);
        return;
    }
    memset(block, 0, bytes_of_block(format));
    EACH (k, used < GROUP ? used : GROUP) {
        const float value = ldexp(uniform(), exponent - (below(16) ? 0 : below(20))); /* some are outliers in BF12 */
        if (format == F32) memcpy(block + 4 * k, &value, 4);
        if (format == BF16) memcpy(block + 2 * k, (const uint8_t *)&value + 2, 2);
        if (format == F16) memcpy(block + 2 * k, &(uint16_t){random_fp16(exponent - 1 - below(3))}, 2);
    }
}

Projection as_bf12(Projection bf16) {
    Projection bf12 = bf16;
    bf12.format = BF12;
    RUN(1 + below(3), count_outliers, &bf16, &bf12.max_outliers);
    bf12.panels = reserve(packed_bytes(&bf12));
    RUN(1 + below(3), encode_bf12, &bf16, &bf12);
    return bf12;
}

/* What was just packed with these arguments comes back as it went in. */
static void check_unpacking(const Projection *p, int64_t matrix, int64_t first, int64_t count, const uint8_t *blocks,
                            const int64_t *order) {
    const int64_t bytes = count * ((p->inputs + GROUP - 1) / GROUP) * bytes_of_block(p->format);
    int64_t *chosen = NEW(int64_t, count);
    uint8_t *unpacked = reserve(bytes);
    EACH (i, count) chosen[order ? order[i] : i] = first + i;
    RUN(2, unpack, p, matrix, count, chosen, unpacked);
    REQUIRE(!memcmp(unpacked, blocks, bytes), "format %d", (int)p->format);
}

Matrix random_matrix(Projection p) {
    if (p.format == BF12) {
        p.format = BF16;
        const Matrix bf16 = random_matrix(p);
        return (Matrix){as_bf12(bf16.p), bf16.weights};
    }
    p.matrices = p.matrices ? p.matrices : 1;
    const int64_t rows = p.outputs * (1 + p.gated);
    const int64_t width = size_of_block(p.format);
    const int64_t row_blocks = (p.inputs + width - 1) / width;
    const int64_t size = bytes_of_block(p.format);
    const int64_t cut = below(rows + 1);
    p.panels = memset(reserve(packed_bytes(&p)), 0, packed_bytes(&p));
    const Matrix m = {p, NEW(double, (p.matrices * rows) * p.inputs)};
    /* In two parts, as matrices that stand side by side are. The second has an order. */
    EACH (part, 2 * p.matrices) {
        const int64_t first = part % 2 ? cut : 0;
        const int64_t count = part % 2 ? rows - cut : cut;
        const int64_t *order = part % 2 ? shuffled(count) : NULL;
        uint8_t *blocks = reserve(count * row_blocks * size);
        EACH (i, count * row_blocks) {
            const int64_t row = order ? order[i / row_blocks] : i / row_blocks;
            const int64_t k = i % row_blocks * width;
            uint8_t *block = blocks + (row * row_blocks + i % row_blocks) * size;
            double weights[MAX_BLOCK];
            double *to = m.weights + (part / 2 * rows + first + i / row_blocks) * p.inputs + k;
            random_block(p.format, 1 - ilogb(p.inputs) / 2, p.inputs - k, block);
            decode_block(p.format, block, weights);
            EACH (j, p.inputs - k < width ? p.inputs - k : width) to[j] = weights[j];
        }
        RUN(1 + below(3), pack, &p, part / 2, first, count, blocks, order);
        if (p.format == Q8_0 || p.format == INT4) check_unpacking(&p, part / 2, first, count, blocks, order);
    }
    return m;
}

void rms_norm(double *x, int64_t width, const float *weight, double eps) {
    double sum = 0;
    EACH (k, width) sum += x[k] * x[k];
    EACH (k, width) x[k] *= (weight ? weight[k] : 1) / sqrt(sum / width + eps);
}

/* To 8 bits, block by block. `doubts` gets the step of each input that fp32 might round the other way. */
static void round_inputs(double *x, int64_t width, double *doubts) {
    for (int64_t first = 0; first < width; first += GROUP) {
        const int64_t end = first + GROUP < width ? first + GROUP : width;
        double step = 0;
        for (int64_t k = first; k < end; k++) step = fmax(step, fabs(x[k]) / 127);
        for (int64_t k = first; k < end && step; k++) {
            const double steps = x[k] / step;
            doubts[k] = fabs(steps - rint(steps)) > 0.4999 ? step : 0;
            x[k] = rint(steps) * step;
        }
    }
}

void apply(const Matrix *m, int64_t index, const double *row, double *y, double *slack) {
    const Projection *p = &m->p;
    const int64_t inputs = p->inputs;
    const int64_t outputs = p->outputs;
    const int64_t rows = outputs * (1 + p->gated);
    double x[inputs];
    double doubts[inputs];
    double sums[rows];
    double slacks[rows];
    EACH (k, inputs) {
        x[k] = row[k];
        doubts[k] = 0;
    }
    if (p->normed) rms_norm(x, inputs, NULL, p->eps);
    EACH (k, p->gain ? inputs : 0) x[k] *= p->gain[k];
    if (p->format >= Q8_0) round_inputs(x, inputs, doubts);
    EACH (j, rows) {
        const double *w = m->weights + (index * rows + j) * inputs;
        double sum = p->bias ? p->bias[j] : 0;
        double size = fabs(sum);
        double doubt = 0;
        EACH (k, inputs) sum += w[k] * x[k];
        /* A zero point is subtracted after the products, so a weight of 0 has an error too. */
        EACH (k, slack ? inputs : 0) {
            size += (fabs(w[k]) + 0.1) * fabs(x[k]);
            doubt += fabs(w[k]) * doubts[k];
        }
        sums[j] = sum;
        slacks[j] = 2e-6 * size + doubt;
    }
    EACH (j, outputs) {
        const double gate = sums[j];
        const double gate_slack = slacks[j];
        y[j] = p->gated ? gate / (1 + exp(-gate)) * sums[outputs + j] : gate;
        if (!slack) continue;
        slack[j] = gate_slack;
        if (p->gated) slack[j] = 1.2 * (gate_slack * fabs(sums[outputs + j]) + fabs(gate) * slacks[outputs + j]) + 1e-6;
    }
}

float *angle_table(int64_t length, int64_t pairs) {
    float *table = NEW(float, length * 2 * pairs);
    EACH (position, length)
        EACH (d, pairs) {
            const double angle = position * pow(100, -(double)d / pairs);
            table[position * 2 * pairs + d] = cos(angle);
            table[(position * 2 + 1) * pairs + d] = sin(angle);
        }
    return table;
}
