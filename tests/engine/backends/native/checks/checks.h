/* Checks of the engine against float64 references. They know `engine.h`, and nothing of what is behind it. */
#pragma once

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "drafting.h"

#define COUNT(array) (int64_t)(sizeof(array) / sizeof *(array))
#define EACH(i, count) for (int64_t i = 0; i < (count); i++)

#define REQUIRE(condition, ...)                                                                                        \
    do {                                                                                                               \
        if (condition) break;                                                                                          \
        fprintf(stderr, "%s:%d: %s: ", __FILE__, __LINE__, #condition);                                                \
        fprintf(stderr, __VA_ARGS__);                                                                                  \
        fprintf(stderr, "\n");                                                                                         \
        exit(1);                                                                                                       \
    } while (0)

/* Memory of exactly this size, so that the sanitiser sees an overrun. It is full of NaNs, and lasts until `release`. */
void *reserve(int64_t bytes);
void release(void);
#define NEW(type, count) ((type *)reserve((count) * (int64_t)sizeof(type)))

/* Call the engine without scratch, and then with just what it asked for. Gives DONE or the fault. */
extern _Thread_local Resources resources;
#define CALL(threads, function, ...)                                                                                   \
    (resources = (Resources){NULL, 0, threads},                                                                        \
     offer(function(&resources, __VA_ARGS__)) > 0 ? function(&resources, __VA_ARGS__) : resources.bytes)
#define RUN(threads, function, ...) REQUIRE(CALL(threads, function, __VA_ARGS__) == DONE, "it did not finish")
int64_t offer(int64_t bytes);

int64_t below(int64_t limit);
double uniform(void); /* from -1 to 1 */
float *floats(int64_t count, double centre, double spread);
int64_t *shuffled(int64_t count);

double from_fp16(uint16_t bits);
int64_t bytes_of_block(Format format);
int64_t size_of_block(Format format); /* in weights */
void decode_block(Format format, const uint8_t *block, double *weights);

/* A projection, and its weights: [count][outputs, twice if gated][inputs]. */
typedef struct {
    Projection p;
    double *weights;
} Matrix;

/* Packs random weights of the format and the shape that `p` has. Its outputs are about as large as its inputs. */
Matrix random_matrix(Projection p);
Projection as_bf12(Projection bf16);

/* One row through matrix number `index`. If not NULL, `slack` gets how far fp32 may be from each output. */
void apply(const Matrix *m, int64_t index, const double *x, double *y, double *slack);
void rms_norm(double *x, int64_t width, const float *weight, double eps);

/* [length][2][pairs] */
float *angle_table(int64_t length, int64_t pairs);

void check_products(void);
void check_best(void);
void check_halves(void);
void check_quantize(void);
void check_checksum(void);
void check_bf12(void);
void check_forests(void);
void check_faults(void);
void check_adapter(void);
void check_pool(void);
void check_sampling(void);
void check_published(void);
