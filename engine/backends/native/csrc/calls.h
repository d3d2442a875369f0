/* The native engine's interface starts here, and goes on in `weights.h`, `engine.h` and the other headers that have a
 * mirror in the package `abi`. Every field takes 8 bytes so that no compiler adds padding.
 *
 * The caller owns all memory. Activations are fp32. A row holds one token's values, and rows lie one after another.
 *
 * The engine is invariant: no sum's order depends on which rows share a call, on where keys lie, or on the number of
 * threads. The compiler must therefore not fuse or reorder arithmetic by itself, so build with -ffp-contract=off.
 * Vectors are read through pointers of other types, which needs -fno-strict-aliasing.
 */
#pragma once

#include <stdint.h>

#ifdef _WIN32
#define API __declspec(dllexport)
#else
#define API __attribute__((visibility("default")))
#endif

/* A call returns DONE or one of these faults. If its scratch memory is too small, it does nothing, and returns the
 * number of bytes that it needs. */
enum { DONE = 0, BAD_TOKEN = -1, BAD_PARENT = -2, BAD_KV_SLOT = -3, BAD_POSITION = -4, BAD_SEGMENT = -5 };

/* Scratch memory and packed matrices must start at a multiple of this many bytes. */
enum { ALIGNMENT = 64 };

/* What a call may use. */
typedef struct {
    uint8_t *scratch;
    int64_t bytes; /* The size of `scratch`. */
    int64_t threads;
} Resources;

/* The name of the instruction set that this build uses. */
API const char *instruction_set(void);

/* Compute a digest of `data` that shows accidental damage. */
API int64_t checksum(const Resources *resources, const void *data, int64_t bytes, uint64_t *digest);
