/* What a pass of uniform diffusion reads beside its tokens. `model/conditioning.py` has the terms.
 *
 * A modulated layer reads u = x (1 + scale) + shift in place of its input x, and gives x + (1 + gate) (layer(u) - u).
 */
#include "pass.h"
#include "rows.h"

/* A modulation has these three parts, each of `hidden` floats. */
enum { INPUT_SCALE, INPUT_SHIFT, UPDATE_GATE, PARTS };

void add_feedback(const Batch *batch, int64_t hidden, float *residual) {
    const float *feedback = batch->feedback;
    int64_t end = 0;
    for (int64_t i = 0; i < batch->segment_count; i++) {
        const Segment *segment = batch->segments + i;
        end += segment->rows;
        add_row(residual + (end - segment->canvas) * hidden, feedback, segment->canvas * hidden);
        feedback += segment->canvas * hidden;
    }
}

/* A row's modulation in the running layer is the sum of these two. */
typedef struct {
    const float *of_noise;
    const float *of_layer;
    int64_t hidden;
} Modulation;

INLINE Modulation modulation_of(const Pass *pass, int64_t row) {
    const int64_t index = pass->rows[row].segment;
    const Segment *segment = pass->batch->segments + index;
    const int on_canvas = pass->rows[row].key >= segment->cached + segment->rows - segment->canvas;
    const int64_t size = PARTS * pass->hidden;
    return (Modulation){
        .of_noise = pass->batch->modulations + (on_canvas ? 1 + index : 0) * size,
        .of_layer = pass->stack->layer_offsets + (pass->layer - pass->stack->layers) * size,
        .hidden = pass->hidden,
    };
}

INLINE float part(Modulation modulation, int which, int64_t k) {
    return modulation.of_noise[which * modulation.hidden + k] + modulation.of_layer[which * modulation.hidden + k];
}

INLINE float modulated(Modulation modulation, float x, int64_t k) {
    return x * (1 + part(modulation, INPUT_SCALE, k)) + part(modulation, INPUT_SHIFT, k);
}

static void modulate_row(const void *argument, int64_t row, int thread) {
    const Pass *pass = argument;
    const Modulation modulation = modulation_of(pass, row);
    float *restrict stream = pass->residual + row * modulation.hidden;
    float *restrict input = pass->unmodulated + row * modulation.hidden;
    for (int64_t k = 0; k < modulation.hidden; k++) {
        input[k] = stream[k];
        stream[k] = modulated(modulation, input[k], k);
    }
}

static void gate_row(const void *argument, int64_t row, int thread) {
    const Pass *pass = argument;
    const Modulation modulation = modulation_of(pass, row);
    float *restrict stream = pass->residual + row * modulation.hidden;
    const float *restrict input = pass->unmodulated + row * modulation.hidden;
    for (int64_t k = 0; k < modulation.hidden; k++) {
        const float update = stream[k] - modulated(modulation, input[k], k);
        stream[k] = input[k] + (1 + part(modulation, UPDATE_GATE, k)) * update;
    }
}

void modulate(const Pass *pass) { parallel_for(modulate_row, pass, pass->row_count, ROW_GRAIN); }

void gate_update(const Pass *pass) { parallel_for(gate_row, pass, pass->row_count, ROW_GRAIN); }
