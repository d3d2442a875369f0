/* Panels in BF16 -> panels in BF12. */
#include "panels.h"
#include "pool.h"

enum {
    EXPONENTS = 15,   /* that a code can have, from 1 up */
    MOST_SHIFT = 200, /* which keeps a scale finite */
};

typedef VECTOR(int16_t, 2 * LANES) Halves; /* of a vector of words */

INLINE Halves exponents(Halves weights) { return weights >> 7 & 0xff; }
INLINE Halves pick(Halves where, Halves a, Halves b) { return (where & a) | (~where & b); }

/* What to take from each row's exponents, so that the largest is a code's largest. */
static Halves find_shifts(const Halves *weights, int64_t inputs) {
    const Halves highest = (Halves){0} + (MOST_SHIFT + EXPONENTS);
    Halves top = (Halves){0} + EXPONENTS;
    for (int64_t k = 0; k < inputs; k++) {
        const Halves own = exponents(weights[k * WORDS]);
        top = pick(own > top, own, top);
    }
    return pick(top > highest, highest, top) - EXPONENTS;
}

/* Returns the number of its strays. Without `narrow`, nothing is written. */
static int64_t squeeze_panel(const Projection *wide, const Projection *narrow, int64_t panel) {
    uint8_t *to = narrow ? panel_at(narrow, 0, panel) : NULL;
    Trailer *trailer = narrow ? (Trailer *)(to + groups_bytes(narrow)) : NULL;
    const int64_t inputs = group_count(wide) * GROUP;
    int64_t count = 0;
    for (int word = 0; word < WORDS; word++) {
        const Halves *weights = (const Halves *)panel_at(wide, 0, panel) + word, none = {0};
        const Halves shifts = find_shifts(weights, inputs);
        const int64_t first = word * 2 * LANES; /* of its units */
        uvec codes[4];
        for (int64_t k = 0; k < inputs; k++) {
            const Halves own = weights[k * WORDS], exponent = exponents(own) - shifts;
            const Halves fits = (exponent > 0) & (exponent <= EXPONENTS), strays = ~fits & own & 0x7fff;
            codes[k % 4] = (uvec)(((own & ~0x7f80) | (exponent & EXPONENTS) << 7) & fits);
            if (narrow && k % 4 == 3) store_codes((uvec *)to + k / 4 * 3 * WORDS + word, codes);
            if (!memcmp(&strays, &none, sizeof none)) continue;
            for (int half = 0; half < 2 * LANES; count += strays[half++] != 0)
                if (narrow && strays[half]) trailer->strays[count] = (Stray){k, unpaired(first + half), own[half]};
        }
        for (int half = 0; narrow && half < 2 * LANES; half++)
            trailer->scales[unpaired(first + half)] = power_of_two(shifts[half] - LIFT);
    }
    if (narrow) trailer->count = count;
    return count;
}

typedef struct {
    const Projection *wide, *narrow;
    int64_t *strays; /* [threads]: the most in a panel */
} Squeezing;

static void squeeze_item(const void *argument, int64_t item, int thread) {
    const Squeezing *job = argument;
    job->strays[thread] = most(job->strays[thread], squeeze_panel(job->wide, job->narrow, item));
}

static int64_t squeeze_all(const Resources *resources, const Projection *wide, const Projection *narrow) {
    int64_t strays[MAX_THREADS] = {0}, found = 0;
    enter(resources);
    parallel(squeeze_item, &(Squeezing){wide, narrow, strays}, wide->count * panel_count(wide), 1);
    leave();
    for (int thread = 0; thread < MAX_THREADS; thread++) found = most(found, strays[thread]);
    return found;
}

int64_t count_strays(const Resources *resources, const Projection *wide, int64_t *strays) {
    *strays = squeeze_all(resources, wide, NULL);
    return DONE;
}

int64_t squeeze(const Resources *resources, const Projection *wide, const Projection *narrow) {
    squeeze_all(resources, wide, narrow);
    return DONE;
}
