/* The pool of threads, and the scratch memory of a call. */
#pragma once

#include "calls.h"
#include "simd.h"

enum { MAX_THREADS = 256 };

/* Does item number `item` of a job. `thread` is below the call's number of threads, so it can index scratch memory. */
typedef void Task(const void *job, int64_t item, int thread);

/* There is one pool, at which calls take turns. Between these two, the caller's thread may use `parallel_for`. */
void acquire_pool(const Resources *resources);
void release_pool(void);

/* Run `task` on each of `count` items, and wait for all. Threads take `grain` items at a time. */
void parallel_for(Task *task, const void *job, int64_t count, int64_t grain);

INLINE int64_t thread_count(const Resources *resources) { return min64(max64(resources->threads, 1), MAX_THREADS); }

/* An arena hands out the caller's scratch memory. Once that is used up, it gives NULL and goes on counting. So a call
 * first takes all that it needs, and if the arena is then exhausted, it returns `used`. */
typedef struct {
    const Resources *resources;
    int64_t used;
} Arena;

INLINE int is_exhausted(const Arena *arena) { return arena->used > arena->resources->bytes; }

INLINE void *take_bytes(Arena *arena, int64_t bytes) {
    const int64_t offset = arena->used;
    arena->used += round_up(max64(bytes, 1), ALIGNMENT);
    return is_exhausted(arena) ? NULL : arena->resources->scratch + offset;
}

INLINE float *take_floats(Arena *arena, int64_t count) { return take_bytes(arena, count * (int64_t)sizeof(float)); }

#define TAKE(arena, type, count) (type *)take_bytes(arena, (count) * (int64_t)sizeof(type))
