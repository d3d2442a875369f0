/* Attention over a forest.
 *
 * A band of rows reads each key once for all of its queries. A query's weights are computed with its keys in the order
 * of their positions, and a key that it does not see gets an exact 0. So a token's result is the same bits in a prompt,
 * in a tree and alone.
 */
#include "pass.h"
#include "rows.h"

enum {
    SPAN_VECTORS = 4,            /* So many vectors of a head's output are summed in registers at a time. */
    SPAN = SPAN_VECTORS * LANES, /* A head is padded to a multiple of this many dimensions. */
    PREFETCH_KEYS = 64,          /* Keys and values are fetched so far ahead. */
};

/* The number of heads of queries that share one head of keys. */
INLINE int64_t heads_per_kv_head(const Attention *attention) { return attention->heads / attention->kv_heads; }

/* The start of one head in the layer's store, where the heads of keys come before the heads of values. */
static uint8_t *stored_head(const Pass *pass, int64_t head) {
    const Attention *attention = &pass->layer->attention;
    const int64_t number_bytes = pass->batch->kv_in_fp16 ? 2 : 4;
    uint8_t *kv_store = pass->batch->stores[attention->store_index];
    return kv_store + head * pass->batch->capacity * attention->head_dim * number_bytes;
}

/* ---- Step 1: prepare the queries, and store the keys and values ---- */

/* Rotate each pair of one dimension from `low` and one from `high`. `angles` has the cosines, and then the sines. */
static void rotate(float *restrict low, float *restrict high, const float *angles, int64_t pairs) {
    for (int64_t d = 0; d < pairs; d++) {
        const float cosine = angles[d];
        const float sine = angles[pairs + d];
        const float first = low[d];
        const float second = high[d];
        low[d] = first * cosine - second * sine;
        high[d] = second * cosine + first * sine;
    }
}

static void store_as_fp16(uint16_t *to, const float *x, int64_t count) {
    for (int64_t d = 0; d < count; d += LANES) {
        const hvec halves = to_fp16(clamp(load_partial(x + d, count - d), -LARGEST_FP16, LARGEST_FP16));
        if (count - d >= LANES) *(hvec *)(to + d) = halves;
        else memcpy(to + d, &halves, (count - d) * sizeof *to);
    }
}

/* A row of `projected` has the heads of queries, then those of keys, and then those of values. */
static void prepare_row(const void *argument, int64_t index, int thread) {
    const Pass *pass = argument;
    const Attention *attention = &pass->layer->attention;
    const Row row = pass->rows[index];
    const int64_t dim = attention->head_dim;
    const int64_t query_and_key_heads = attention->heads + attention->kv_heads;
    float *heads = pass->projected + index * pass->layer->into.outputs;

    /* Norm the queries and keys, and give them their position. */
    const Norm norm = attention->head_norm;
    if (norm.enabled) {
        for (int64_t head = 0; head < query_and_key_heads; head++)
            normalise(heads + head * dim, dim, norm.weight + head * dim, norm.eps, heads + head * dim);
    }
    if (attention->rotary) {
        const Angles angles = pass->batch->angles[attention->angles_index];
        const float *row_angles = angles.table + (angles.by_row ? index : row.position) * 2 * angles.pairs;
        for (int64_t head = 0; head < query_and_key_heads; head++)
            rotate(heads + head * dim, heads + head * dim + angles.pairs, row_angles, angles.pairs);
    }

    /* Write the keys and values to the row's KV slot. */
    const int64_t kv_slot = pass->batch->segments[row.segment].kv_slots[row.key];
    for (int64_t head = 0; head < 2 * attention->kv_heads; head++) {
        const float *x = heads + (attention->heads + head) * dim;
        if (pass->batch->kv_in_fp16) store_as_fp16((uint16_t *)stored_head(pass, head) + kv_slot * dim, x, dim);
        else copy_floats((float *)stored_head(pass, head) + kv_slot * dim, x, dim);
    }
}

/* ---- Step 2: attend ---- */

/* One thread's work: all the queries of a band that share one head of keys. They are numbered row by row. */
typedef struct {
    const Pass *pass;
    const Segment *segment;
    int64_t query_count;
    int64_t dim;
    int64_t padded_dim;
    int64_t first_key; /* No query sees a key before this one, which is a multiple of LANES. */
    int64_t end_key;   /* No query sees this key, or a later one. */
    int64_t score_stride;
    float *queries;      /* [query_count][padded_dim] */
    float *sums;         /* [query_count][padded_dim]: the weighted sums of the values. */
    float *block;        /* [LANES][padded_dim]: the keys or values that are being read. */
    float *spare_scores; /* [score_stride] */
    float *scores;       /* [query_count][score_stride]: first the scores, and then the weights. */
} BandWork;

int64_t attention_bytes(const Attention *attention, int64_t keys) {
    const int64_t queries = MAX_BAND_ROWS * heads_per_kv_head(attention);
    const int64_t head_floats = (2 * queries + LANES) * round_up(attention->head_dim, SPAN);
    const int64_t score_floats = (queries + 1) * round_up(keys, LANES);
    return round_up((head_floats + score_floats) * sizeof(float), CACHE_LINE);
}

/* The first position that lies within a row's window. */
INLINE int64_t oldest_visible(const Attention *attention, const Row *row) {
    return attention->window ? max64(row->position - attention->window + 1, 0) : 0;
}

/* The first position after those that a row sees. Only a row on a canvas sees later ones than its own. */
INLINE int64_t end_of_visible(const Attention *attention, const Row *row) {
    const int64_t end = max64(row->visible_prefix, row->position + 1);
    return attention->forward_window ? min64(end, row->position + attention->forward_window) : end;
}

/* Find the keys that a band sees, and divide the thread's scratch memory. */
INLINE BandWork plan_band(int64_t dim, const Pass *pass, Band band, int thread) {
    const Attention *attention = &pass->layer->attention;
    const Row *rows = pass->rows + band.first_row;
    BandWork work = {
        .pass = pass,
        .segment = pass->batch->segments + rows->segment,
        .query_count = band.rows * heads_per_kv_head(attention),
        .dim = dim,
        .padded_dim = round_up(dim, SPAN),
        .first_key = INT64_MAX,
    };
    for (const Row *row = rows; row < rows + band.rows; row++) {
        work.first_key = min64(work.first_key, oldest_visible(attention, row) / LANES * LANES);
        work.end_key = max64(work.end_key, max64(row->visible_prefix, row->key + 1));
    }
    work.score_stride = round_up(work.end_key, LANES);
    work.queries = (float *)(pass->thread_scratch + thread * pass->thread_scratch_bytes);
    work.sums = work.queries + work.query_count * work.padded_dim;
    work.block = work.sums + work.query_count * work.padded_dim;
    work.spare_scores = work.block + LANES * work.padded_dim;
    work.scores = work.spare_scores + work.score_stride;
    /* The sums start at zero, and so does the padding of the queries and of the block. */
    memset(work.queries, 0, (work.spare_scores - work.queries) * sizeof(float));
    return work;
}

/* The head of keys or values that a thread is reading, and the one that it will probably read next. */
typedef struct {
    const uint8_t *head;
    const uint8_t *next_head;
} Reading;

INLINE void gather_block_as(int fp16, const BandWork *work, Reading reading, int64_t first_key) {
    const int64_t *kv_slots = work->segment->kv_slots;
    const int64_t dim = work->dim;
    const int64_t slot_bytes = dim * (fp16 ? 2 : 4);
    const int64_t last_key = work->end_key - 1;

    /* Near the end of a head, the fetching goes on at the start of the next. */
    const uint8_t *head_ahead = reading.head;
    int64_t key_ahead = first_key + PREFETCH_KEYS;
    if (key_ahead > last_key) {
        head_ahead = reading.next_head;
        key_ahead = work->first_key + (key_ahead - work->first_key) % (work->score_stride - work->first_key);
    }

    for (int64_t j = 0; j < LANES; j++) {
        const uint8_t *from = reading.head + kv_slots[min64(first_key + j, last_key)] * slot_bytes;
        const uint8_t *ahead = head_ahead + kv_slots[min64(key_ahead + j, last_key)] * slot_bytes;
        float *to = work->block + j * work->padded_dim;
        for (int64_t offset = 0; offset < slot_bytes; offset += CACHE_LINE) __builtin_prefetch(ahead + offset, 0, 2);
        int64_t d = 0;
        for (; d + LANES <= dim; d += LANES)
            store(to + d, fp16 ? from_fp16(*(const hvec *)(from + 2 * d)) : load(from + 4 * d));
        for (; d < dim; d++)
            to[d] = fp16 ? from_fp16((hvec){((const uint16_t *)from)[d]})[0] : ((const float *)from)[d];
    }
}

/* Copy LANES keys or values from their KV slots into `block`, as fp32. Beyond the end, the last one repeats. */
INLINE void gather_block(const BandWork *work, Reading reading, int64_t first_key) {
    if (work->pass->batch->kv_in_fp16) gather_block_as(1, work, reading, first_key);
    else gather_block_as(0, work, reading, first_key);
}

/* A tile is `count` queries from number `first` on, which share each load from the block. */

/* Take the dot product of each query in a tile with each key in the block. */
INLINE void score_tile(int count, const BandWork *work, int64_t first, int64_t first_key) {
    /* So many keys at a time make LANES products, whose lanes are then summed together. */
    const int keys = LANES / count;
    const int64_t padded_dim = work->padded_dim;
    const float *queries = work->queries + first * padded_dim;
    float *scores = work->scores + first * work->score_stride + first_key;
    ROLLED (int64_t done = 0; done < LANES; done += keys) {
        vec dots[LANES];
        UNROLLED (int i = 0; i < LANES; i++) dots[i] = splat(0);
        for (int64_t d = 0; d < padded_dim; d += LANES) {
            vec query[TILE_QUERIES];
            UNROLLED (int q = 0; q < count; q++) query[q] = load_once(queries + q * padded_dim + d);
            UNROLLED (int j = 0; j < keys; j++) {
                const vec key = load_once(work->block + (done + j) * padded_dim + d);
                UNROLLED (int q = 0; q < count; q++)
                    dots[q * keys + j] = multiply_add(query[q], key, dots[q * keys + j]);
            }
        }
        const vec totals = sum_each(dots);
        UNROLLED (int q = 0; q < count; q++)
            copy_floats(scores + q * work->score_stride + done, (const float *)&totals + q * keys, keys);
    }
}

/* Add the values in the block to the sums of each query in a tile, by that query's weights. */
INLINE void mix_tile(int count, const BandWork *work, int64_t first, int64_t first_key) {
    const int64_t padded_dim = work->padded_dim;
    const float *weights = work->scores + first * work->score_stride + first_key;
    for (int64_t d = 0; d < padded_dim; d += SPAN) {
        float *stored_sums = work->sums + first * padded_dim + d;
        vec sums[TILE_QUERIES][SPAN_VECTORS];
        UNROLLED (int q = 0; q < count; q++)
            UNROLLED (int v = 0; v < SPAN_VECTORS; v++) sums[q][v] = load(stored_sums + q * padded_dim + v * LANES);
        UNROLLED (int j = 0; j < LANES; j++) {
            UNROLLED (int v = 0; v < SPAN_VECTORS; v++) {
                const vec value = load_once(work->block + j * padded_dim + d + v * LANES);
                UNROLLED (int q = 0; q < count; q++)
                    sums[q][v] = multiply_add(splat(weights[q * work->score_stride + j]), value, sums[q][v]);
            }
        }
        UNROLLED (int q = 0; q < count; q++)
            UNROLLED (int v = 0; v < SPAN_VECTORS; v++) store(stored_sums + q * padded_dim + v * LANES, sums[q][v]);
    }
}

/* These two take the queries in full tiles, and any that are left over singly. */
INLINE void score_block(const BandWork *work, int64_t first_key) {
    int64_t q = 0;
    for (; q + TILE_QUERIES <= work->query_count; q += TILE_QUERIES) score_tile(TILE_QUERIES, work, q, first_key);
    for (; q < work->query_count; q++) score_tile(1, work, q, first_key);
}

INLINE void mix_block(const BandWork *work, int64_t first_key) {
    int64_t q = 0;
    for (; q + TILE_QUERIES <= work->query_count; q += TILE_QUERIES) mix_tile(TILE_QUERIES, work, q, first_key);
    for (; q < work->query_count; q++) mix_tile(1, work, q, first_key);
}

INLINE void fill(float *x, int64_t begin, int64_t end, float value) {
    for (int64_t j = begin; j < end; j++) x[j] = value;
}

INLINE const Row *parent_of(const Pass *pass, const Row *row) {
    return row->parent == ROOT ? NULL : pass->rows + row->parent;
}

/* Turn a query's scores into its weights, in place, and return their sum.
 *
 * On a side branch, the ancestors' keys lie scattered behind the fork. Their scores move to their positions for the
 * softmax, so that it adds them in the order that it would in a chain, and then their weights move back. */
INLINE float weigh_scores(const BandWork *work, const Row *row, float *scores) {
    const Pass *pass = work->pass;
    const int64_t end = work->score_stride;
    const int64_t fork = row->visible_prefix;
    const int on_side_branch = fork <= row->key;
    if (on_side_branch) {
        copy_floats(work->spare_scores + fork, scores + fork, end - fork);
        for (const Row *ancestor = row; ancestor && ancestor->key >= fork; ancestor = parent_of(pass, ancestor))
            scores[ancestor->position] = work->spare_scores[ancestor->key];
    }

    /* Hide what lies before the window, and what comes after the row. */
    fill(scores, work->first_key, oldest_visible(&pass->layer->attention, row), -INFINITY);
    fill(scores, end_of_visible(&pass->layer->attention, row), end, -INFINITY);
    const float total = exponentiate(scores + work->first_key, end - work->first_key);

    if (on_side_branch) {
        copy_floats(work->spare_scores + fork, scores + fork, end - fork);
        fill(scores, fork, end, 0);
        for (const Row *ancestor = row; ancestor && ancestor->key >= fork; ancestor = parent_of(pass, ancestor))
            scores[ancestor->key] = ancestor->position < work->first_key ? 0 : work->spare_scores[ancestor->position];
    }
    return total;
}

INLINE void attend_band_of(int64_t dim, const Pass *pass, int64_t item, int thread) {
    const Attention *attention = &pass->layer->attention;
    const Band band = pass->bands[item % pass->band_count];
    const int64_t kv_head = item / pass->band_count;
    const int64_t sharing = heads_per_kv_head(attention);
    const BandWork work = plan_band(dim, pass, band, thread);
    const int64_t padded_dim = work.padded_dim;
    const Reading keys = {stored_head(pass, kv_head), stored_head(pass, attention->kv_heads + kv_head)};
    const Reading values = {keys.next_head, stored_head(pass, kv_head + 1)};

    /* Collect the queries, scaled. */
    const float scale = 1 / sqrtf(dim);
    for (int64_t q = 0; q < work.query_count; q++) {
        const int64_t row = band.first_row + q / sharing;
        const int64_t head = kv_head * sharing + q % sharing;
        const float *query = pass->projected + row * pass->layer->into.outputs + head * dim;
        for (int64_t d = 0; d < dim; d++) work.queries[q * padded_dim + d] = query[d] * scale;
    }

    /* Score them against the keys, a block at a time. */
    for (int64_t key = work.first_key; key < work.end_key; key += LANES) {
        gather_block(&work, keys, key);
        score_block(&work, key);
    }

    /* Turn the scores into weights. The queries are no longer needed, so their memory takes the weights' totals. */
    float *totals = work.queries;
    for (int64_t q = 0; q < work.query_count; q++)
        totals[q] = weigh_scores(&work, pass->rows + band.first_row + q / sharing, work.scores + q * work.score_stride);

    /* Add up the values by those weights. */
    for (int64_t key = work.first_key; key < work.end_key; key += LANES) {
        gather_block(&work, values, key);
        mix_block(&work, key);
    }

    /* Divide by the totals, which completes the softmax. */
    for (int64_t q = 0; q < work.query_count; q++) {
        const int64_t row = band.first_row + q / sharing;
        const int64_t head = kv_head * sharing + q % sharing;
        float *output = pass->mixed + (row * attention->heads + head) * dim;
        const float inverse_total = 1 / totals[q];
        for (int64_t d = 0; d < dim; d++) output[d] = work.sums[q * padded_dim + d] * inverse_total;
    }
}

/* The loops are compiled for each of the common sizes of a head, and once more for all others. */
static void attend_band(const void *argument, int64_t item, int thread) {
    const Pass *pass = argument;
    const int64_t dim = pass->layer->attention.head_dim;
    if (dim == 64) attend_band_of(64, pass, item, thread);
    else if (dim == 128) attend_band_of(128, pass, item, thread);
    else attend_band_of(dim, pass, item, thread);
}

/* ---- Step 3: gate the heads, if the layer does so ---- */

static void gate_heads(const void *argument, int64_t row, int thread) {
    const Pass *pass = argument;
    const Attention *attention = &pass->layer->attention;
    for (int64_t head = row * attention->heads; head < (row + 1) * attention->heads; head++) {
        const float gate = sigmoid(splat(pass->projected[head]))[0];
        for (int64_t d = 0; d < attention->head_dim; d++) pass->mixed[head * attention->head_dim + d] *= gate;
    }
}

void project_and_store(Pass *pass) {
    multiply(&pass->layer->into, pass->residual, pass->row_count, pass->projected, pass->product_scratch);
    parallel_for(prepare_row, pass, pass->row_count, ROW_GRAIN);
}

void attend(Pass *pass) {
    const Layer *layer = pass->layer;
    project_and_store(pass);
    parallel_for(attend_band, pass, layer->attention.kv_heads * pass->band_count, 1);
    if (layer->attention.gated) {
        multiply(&layer->gate, pass->residual, pass->row_count, pass->projected, pass->product_scratch);
        parallel_for(gate_heads, pass, pass->row_count, ROW_GRAIN);
    }
}
