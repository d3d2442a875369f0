/* Narrowing a row of scores by the sampling options' cut-offs. */
#pragma once

#include "drafting.h"

/* The floats of scratch memory that `cut_off_row` needs. */
int64_t cutoff_floats(int64_t width);

/* Set the scores that the cut-offs drop to -INFINITY. The best score must be 0, and the row must be padded with
 * -INFINITY to a multiple of LANES. */
void cut_off_row(float *scores, int64_t width, const Cutoff *cutoffs, int64_t count, float *scratch);
