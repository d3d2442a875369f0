/* A digest that keeps up with memory, to notice damaged or changed weights. It is no defence against forgery. */
#include "pool.h"

enum {
    PIECE_BYTES = 1 << 20, /* Threads digest pieces of this size on their own. */
    STREAMS = 8,           /* Within a piece, so many digests run side by side, to keep the multiplier busy. */
};

typedef struct {
    const uint8_t *data;
    int64_t bytes;
    uint64_t *piece_digests;
} ChecksumJob;

/* This is one to one in `state` and in `word`, so a single changed word always shows. */
INLINE uint64_t mix(uint64_t state, uint64_t word) {
    state = (state ^ word) * 0x9e3779b97f4a7c15;
    return state ^ state >> 29;
}

static void digest_piece(const void *argument, int64_t piece, int thread) {
    const ChecksumJob *job = argument;
    const uint8_t *next = job->data + piece * PIECE_BYTES;
    const uint8_t *end = next + min64(PIECE_BYTES, job->bytes - piece * PIECE_BYTES);
    uint64_t streams[STREAMS] = {0};
    uint64_t words[STREAMS];
    for (; end - next >= (int64_t)sizeof words; next += sizeof words) {
        memcpy(words, next, sizeof words);
        UNROLLED (int i = 0; i < STREAMS; i++) streams[i] = mix(streams[i] + 1, words[i]);
    }
    /* Join the bytes that are left over and the streams. */
    uint64_t digest = 1;
    for (; next < end; next++) digest = mix(digest, *next);
    for (int i = 0; i < STREAMS; i++) digest = mix(digest, streams[i]);
    job->piece_digests[piece] = digest;
}

int64_t checksum(const Resources *resources, const void *data, int64_t bytes, uint64_t *digest) {
    Arena arena = {resources, 0};
    const int64_t pieces = ceil_div(bytes, PIECE_BYTES);
    const ChecksumJob job = {data, bytes, TAKE(&arena, uint64_t, pieces)};
    if (is_exhausted(&arena)) return arena.used;
    acquire_pool(resources);
    parallel_for(digest_piece, &job, pieces, 1);
    release_pool();
    *digest = bytes;
    for (int64_t piece = 0; piece < pieces; piece++) *digest = mix(*digest, job.piece_digests[piece]);
    return DONE;
}
