/* LFM's gated short convolution, over a forest. A row reads its ancestors, and before those its segment's tail. */
#include "pass.h"
#include "rows.h"

/* A row of `projected` has these three parts, each of `hidden` floats. */
enum { INPUT_GATE, OUTPUT_GATE, VALUE, PARTS };

typedef struct {
    const Pass *pass;
    int64_t tail_rows; /* The number of inputs that come before each segment. */
    float *tails;      /* [segments][tail_rows][hidden] */
    float *inputs;     /* [rows][hidden] */
} ConvolutionJob;

INLINE const float *part_of_row(const Pass *pass, int64_t row, int part) {
    return pass->projected + (row * PARTS + part) * pass->hidden;
}

/* A row's input to the convolution is its value times its input gate. */
static void gate_input(const void *argument, int64_t row, int thread) {
    const ConvolutionJob *job = argument;
    const int64_t hidden = job->pass->hidden;
    const float *restrict gate = part_of_row(job->pass, row, INPUT_GATE);
    const float *restrict value = part_of_row(job->pass, row, VALUE);
    float *restrict input = job->inputs + row * hidden;
    for (int64_t k = 0; k < hidden; k++) input[k] = gate[k] * value[k];
}

static void convolve_row(const void *argument, int64_t row, int thread) {
    const ConvolutionJob *job = argument;
    const Pass *pass = job->pass;
    const Convolution *convolution = &pass->layer->convolution;
    const int64_t hidden = pass->hidden;
    float *restrict output = pass->mixed + row * hidden;
    for (int64_t k = 0; k < hidden; k++) output[k] = convolution->bias ? convolution->bias[k] : 0;

    /* The kernel's last row is for this token. Walk back through its ancestors, and then through the tail. */
    int64_t ancestor = row;
    int64_t tail_row = (pass->rows[row].segment + 1) * job->tail_rows;
    for (int64_t kernel_row = convolution->size - 1; kernel_row >= 0; kernel_row--) {
        const float *input;
        if (ancestor == ROOT) {
            tail_row--;
            input = job->tails + tail_row * hidden;
        } else {
            input = job->inputs + ancestor * hidden;
            ancestor = pass->rows[ancestor].parent;
        }
        for (int64_t k = 0; k < hidden; k++) output[k] += input[k] * convolution->kernel[kernel_row * hidden + k];
    }

    const float *restrict gate = part_of_row(pass, row, OUTPUT_GATE);
    for (int64_t k = 0; k < hidden; k++) output[k] *= gate[k];
}

void convolve(Pass *pass) {
    const Batch *batch = pass->batch;
    const int64_t tail_rows = pass->layer->convolution.size - 1;
    const int64_t tail_floats = batch->segment_count * tail_rows * pass->hidden;

    /* This layer's part of `conv_inputs` gets the tails and then the new inputs, from which the caller cuts new tails.
     */
    float *tails = batch->conv_inputs + pass->convolutions_done * (tail_floats + pass->row_count * pass->hidden);
    if (tail_rows) copy_floats(tails, batch->conv_tails + pass->convolutions_done * tail_floats, tail_floats);
    pass->convolutions_done++;

    const ConvolutionJob job = {.pass = pass, .tail_rows = tail_rows, .tails = tails, .inputs = tails + tail_floats};
    multiply(&pass->layer->into, pass->residual, pass->row_count, pass->projected, pass->product_scratch);
    parallel_for(gate_input, &job, pass->row_count, ROW_GRAIN);
    parallel_for(convolve_row, &job, pass->row_count, ROW_GRAIN);
}
