/* Products, and the pool of threads under them. */
#include <pthread.h>

#include "checks.h"

static void check_product(Projection shape, int64_t rows) {
    const int64_t inputs = shape.inputs;
    const int64_t outputs = shape.outputs;
    const Matrix m = random_matrix(shape);
    float *x = floats(rows * inputs, 0, 2);
    float *y = NEW(float, (rows * outputs));
    if (rows > 3)
        EACH (k, inputs) {
            x[k] = 0;
            x[inputs + k] = 1.5;
            x[2 * inputs + k] = -1.5;
        }
    RUN(1 + below(3), project, &m.p, x, rows, y);
    EACH (r, rows) {
        double row[inputs];
        double expected[outputs];
        double slack[outputs];
        EACH (k, inputs) row[k] = x[r * inputs + k];
        apply(&m, 0, row, expected, slack);
        EACH (j, outputs)
            REQUIRE(fabs(y[r * outputs + j] - expected[j]) <= slack[j], "format %d, [%d, %d] of %d rows: %g is not %g",
                    (int)shape.format, (int)r, (int)j, (int)rows, y[r * outputs + j], expected[j]);
    }
    for (int64_t count = 1; count <= rows; count += count < 14 ? 1 : 29) {
        const int64_t first = below(rows - count + 1);
        float *part = NEW(float, (count * outputs));
        RUN(1 + count % 3, project, &m.p, x + first * inputs, count, part);
        REQUIRE(!memcmp(part, y + first * outputs, count * outputs * sizeof *y), "format %d: %d rows differ among %d",
                (int)shape.format, (int)count, (int)rows);
    }
}

/* A matrix in parts gives the bits that each part gives alone. If it is gated, the first gates the second. */
static void check_parts(Format first_format, Format second_format, int gated) {
    enum { ROWS = 14, INPUTS = 300, FIRST = 37 };
    const int64_t second = gated ? FIRST : 21;
    Projection whole = {.inputs = INPUTS, .outputs = gated ? FIRST : FIRST + second, .gated = gated, .matrices = 1};
    whole.normed = 1;
    whole.gain = floats(INPUTS, 1, 0.5);
    whole.bias = floats(FIRST + second, 0, 1);
    const float *x = floats(ROWS * INPUTS, 0, 2);
    Part parts[2];
    float *alone[2];
    EACH (i, 2) {
        Projection shape = whole;
        shape.format = i ? second_format : first_format;
        shape.outputs = i ? second : FIRST;
        shape.gated = 0;
        shape.bias += i * FIRST;
        const Projection p = random_matrix(shape).p;
        parts[i] = (Part){p.panels, p.format, p.outputs, p.max_outliers};
        alone[i] = NEW(float, (ROWS * p.outputs));
        RUN(1, project, &p, x, ROWS, alone[i]);
    }
    whole.parts = parts;
    whole.part_count = 2;
    float *y = NEW(float, (ROWS * whole.outputs));
    RUN(2, project, &whole, x, ROWS, y);
    EACH (r, ROWS)
        EACH (j, whole.outputs) {
            double expected = j < FIRST ? alone[0][r * FIRST + j] : alone[1][r * second + j - FIRST];
            if (gated) expected = expected / (1 + exp(-expected)) * alone[1][r * second + j];
            const double slack = gated ? 1e-6 * fabs(expected) : 0;
            REQUIRE(fabs(y[r * whole.outputs + j] - expected) <= slack, "formats %d and %d, at [%d, %d]", first_format,
                    second_format, (int)r, (int)j);
        }
}

/* A row that is not finite must show, and must not touch the others. */
static void check_poison(Format format, float poison) {
    enum { ROWS = 3, INPUTS = 45, OUTPUTS = 21 };
    const Matrix m = random_matrix((Projection){.format = format, .inputs = INPUTS, .outputs = OUTPUTS});
    float *x = floats(ROWS * INPUTS, 0, 1);
    float *y = NEW(float, (ROWS * OUTPUTS));
    x[INPUTS + below(INPUTS)] = poison;
    RUN(1, project, &m.p, x, ROWS, y);
    EACH (i, ROWS * OUTPUTS) REQUIRE(!isfinite(y[i]) == (i / OUTPUTS == 1), "format %d, at %d", format, (int)i);
}

static void check_squares(void) {
    enum { ROWS = 19, INPUTS = 45 };
    Projection shape = {.inputs = INPUTS, .outputs = 5, .normed = 1, .eps = 0.01};
    shape.gain = floats(INPUTS, 1, 0.5);
    shape.input_squares = floats(INPUTS, 7, 0);
    const Matrix m = random_matrix(shape);
    const float *x = floats(ROWS * INPUTS, 0, 3);
    float *y = NEW(float, ROWS * 5);
    RUN(2, project, &m.p, x, ROWS, y);
    double row[INPUTS];
    double sums[INPUTS] = {0};
    EACH (r, ROWS) {
        EACH (k, INPUTS) row[k] = x[r * INPUTS + k];
        rms_norm(row, INPUTS, shape.gain, shape.eps);
        EACH (k, INPUTS) sums[k] += row[k] * row[k];
    }
    EACH (k, INPUTS) REQUIRE(fabs(shape.input_squares[k] - 7 - sums[k]) < 1e-4, "input %d", (int)k);
}

void check_products(void) {
    /* Inputs, outputs and rows. The last is large enough to be shared among threads in every format. */
    static const int64_t sizes[][3] = {{1, 1, 1},    {31, 17, 14}, {32, 32, 5}, {33, 15, 131},
                                       {97, 65, 27}, {64, 3, 0},   {70, 33, 7}, {333, 301, 3}};
    EACH (format, FORMAT_COUNT) {
        EACH (i, 2 * COUNT(sizes)) {
            const int64_t *size = sizes[i / 2];
            Projection p = {.format = format, .inputs = size[0], .outputs = size[1], .gated = i % 2};
            p.normed = below(2);
            p.eps = 0.01;
            if (below(2)) p.gain = floats(p.inputs, 1, 0.5);
            if (below(2)) p.bias = floats(p.outputs * (1 + p.gated), 0, 1);
            check_product(p, size[2]);
            release();
        }
        EACH (gated, 2) check_parts(format, (format + 1 + below(FORMAT_COUNT - 1)) % FORMAT_COUNT, gated);
        check_poison(format, NAN);
        check_poison(format, INFINITY);
    }
    check_squares();
}

/* With an input of 0 the outputs are the bias, which has many ties, and may be all negative. */
void check_best(void) {
    enum { ROWS = 5 };
    EACH (trial, 140) {
        const int64_t outputs = 1 + trial / 2;
        float *bias = NEW(float, outputs);
        float *x = floats(ROWS, 0, 9);
        float *y = NEW(float, (ROWS * outputs));
        EACH (j, outputs) bias[j] = below(outputs / 3 + 1) - trial % 2 * 100;
        const Matrix m = random_matrix((Projection){.inputs = 1, .outputs = outputs, .bias = bias});
        const int64_t count = 1 + below(6);
        double *best = NEW(double, (1 + 2 * count) * ROWS);
        x[0] = 0;
        x[ROWS - 1] = NAN;
        RUN(1, project, &m.p, x, ROWS, y);
        RUN(1 + trial % 3, find_best, y, ROWS, outputs, count, best);
        for (int64_t r = 0; r < ROWS - 1; r++, y += outputs, best += 1 + 2 * count) {
            double sum = 0;
            double size = 0;
            EACH (j, outputs) {
                int64_t rank = 0;
                EACH (k, outputs) rank += y[k] > y[j] || (y[k] == y[j] && k < j);
                REQUIRE(rank >= count || (best[1 + rank] == j && best[1 + count + rank] == y[j]), "%g is not %d, of %d",
                        best[1 + rank], (int)j, (int)outputs);
                sum += y[j];
                size += fabs(y[j]);
            }
            REQUIRE(fabs(best[0] - sum) <= 2e-6 * size, "the sum is %g, not %g", best[0], sum);
        }
        REQUIRE(best[1] >= 0 && best[1] < outputs && isnan(best[0]), "a row of NaNs must show in its sum");
        release();
    }
}

/* Many short jobs, while the number of threads goes up and down. */
static void *keep_multiplying(void *unused) {
    enum { ROWS = 2, INPUTS = 64, OUTPUTS = 400 };
    const Matrix m = random_matrix((Projection){.inputs = INPUTS, .outputs = OUTPUTS});
    float *x = floats(ROWS * INPUTS, 0, 1);
    float *expected = NEW(float, (ROWS * OUTPUTS));
    RUN(1, project, &m.p, x, ROWS, expected);
    EACH (turn, 100) {
        float *y = NEW(float, (ROWS * OUTPUTS));
        RUN(below(7) - 1, project, &m.p, x, ROWS, y); /* fewer than one count as one */
        REQUIRE(!memcmp(y, expected, ROWS * OUTPUTS * sizeof *y), "turn %d", (int)turn);
    }
    release();
    return NULL;
}

void check_pool(void) {
    pthread_t callers[3];
    EACH (i, COUNT(callers)) REQUIRE(!pthread_create(callers + i, NULL, keep_multiplying, NULL), "no thread");
    EACH (i, COUNT(callers)) pthread_join(callers[i], NULL);
}
