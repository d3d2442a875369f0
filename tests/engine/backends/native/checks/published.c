/* A published drafter's calls stay within their memory, and a block does not depend on its neighbours. Python's tests
 * check their values. */
#include "dspark.h"
#include "model.h"

enum { HIDDEN = 21, HEADS = 4, KV_HEADS = 2, HEAD_DIM = 6, RANK = 5, BLOCK_SIZE = 4, CONTEXT = 5, BLOCKS = 3 };

static Projection random_projection(int64_t inputs, int64_t outputs) {
    return random_matrix((Projection){.format = below(FORMAT_COUNT), .inputs = inputs, .outputs = outputs}).p;
}

static BlockDrafter random_drafter(const Model *model, int64_t head_size, int has_dsparks_heads) {
    Projection *keys_and_values = NEW(Projection, DEPTH);
    EACH (depth, DEPTH) keys_and_values[depth] = random_projection(HIDDEN, 2 * KV_HEADS * HEAD_DIM);
    BlockDrafter drafter = {
        .features = random_projection(2 * HIDDEN, HIDDEN),
        .feature_indices = shuffled(STATES),
        .states_per_row = STATES,
        .keys_and_values = keys_and_values,
        .embedding = model->backbone.embedding,
        .body = model->backbone.stack,
        .norm = model->backbone.norm,
        .block_size = BLOCK_SIZE,
        .first_position = !has_dsparks_heads,
        .head = random_projection(HIDDEN, head_size),
        .tokens = memcpy(NEW(int64_t, head_size), shuffled(VOCABULARY), head_size * sizeof(int64_t)),
        .max_odds = 19,
    };
    if (has_dsparks_heads) {
        drafter.markov_vectors = random_projection(RANK, VOCABULARY);
        drafter.markov_head = random_projection(RANK, head_size);
        drafter.confidence_weights = floats(HIDDEN + RANK, 0, 0.3);
    }
    return drafter;
}

/* A batch of `count` chains of random tokens, each with KV slots of its own. After a context, they are canvases. */
static Batch chains(const Model *model, const int64_t *kv_slots, int64_t count, int64_t cached, int64_t rows) {
    Segment *segments = NEW(Segment, count);
    int64_t *tokens = NEW(int64_t, (count * rows));
    int64_t *parents = NEW(int64_t, (count * rows));
    EACH (i, count) {
        segments[i] = (Segment){.rows = rows, .cached = cached, .canvas = cached ? rows : 0};
        segments[i].kv_slots = kv_slots + i * (CONTEXT + BLOCK_SIZE);
    }
    EACH (row, count * rows) {
        tokens[row] = below(VOCABULARY);
        parents[row] = row % rows - 1;
    }
    Batch batch = {.segments = segments, .tokens = tokens, .parents = parents, .segment_count = count};
    batch.rows = count * rows;
    batch.stores = model->stores;
    batch.capacity = KV_SLOTS;
    batch.angles = &model->angles;
    return batch;
}

static void check_picks(const Block *block) {
    EACH (position, block->count) {
        const BlockPick *pick = block->picks + position;
        double total = 0;
        EACH (i, CANDIDATES) {
            REQUIRE(pick->tokens[i] >= 0 && pick->tokens[i] < VOCABULARY, "a token beyond the vocabulary");
            REQUIRE(pick->confidences[i] <= pick->confidences[i ? i - 1 : 0], "the candidates are not sorted");
            total += pick->confidences[i];
        }
        REQUIRE(total > 0 && total < 1.0001, "the confidences add up to %g", total);
    }
}

static void check_blocks(const Model *model, const BlockDrafter *drafter) {
    const int64_t *kv_slots = shuffled(KV_SLOTS);
    const Batch context = chains(model, kv_slots, BLOCKS, 0, CONTEXT);
    const float *states = floats(context.rows * STATES * HIDDEN, 0, 1);
    RUN(3, store_context, drafter, &context, states);

    const int64_t positions = BLOCK_SIZE - drafter->first_position;
    const Batch canvases = chains(model, kv_slots, BLOCKS, CONTEXT, BLOCK_SIZE);
    Block blocks[BLOCKS] = {{.floor = 0.999999}, {.floor = 0}, {.noise = {.key = -3, .position = 2, .level = 0.8}}};
    EACH (i, BLOCKS) blocks[i].picks = NEW(BlockPick, positions);
    RUN(3, draft_blocks, drafter, &canvases, blocks);
    EACH (i, BLOCKS) {
        REQUIRE(blocks[i].count == (i ? positions : 1), "block %d has %d picks", (int)i, (int)blocks[i].count);
        check_picks(blocks + i);
        Batch single = canvases;
        single.segments += i;
        single.tokens += i * BLOCK_SIZE;
        single.segment_count = 1;
        single.rows = BLOCK_SIZE;
        Block alone = blocks[i];
        alone.picks = NEW(BlockPick, positions);
        RUN(1, draft_blocks, drafter, &single, &alone);
        REQUIRE(!memcmp(alone.picks, blocks[i].picks, alone.count * sizeof(BlockPick)), "it depends on its neighbours");
    }

    REQUIRE(CALL(1, draft_blocks, drafter, &context, blocks) == BAD_SEGMENT, "rows that are no canvas");
    ((int64_t *)canvases.tokens)[BLOCK_SIZE] = MASK;
    REQUIRE(CALL(1, draft_blocks, drafter, &canvases, blocks) == BAD_TOKEN, "a token without a Markov vector");
}

void check_published(void) {
    const Design design = {.mixers = "awa",
                           .format = Q8_0,
                           .hidden = HIDDEN,
                           .heads = HEADS,
                           .kv_heads = KV_HEADS,
                           .dim = HEAD_DIM,
                           .pairs = HEAD_DIM / 2,
                           .window = 3,
                           .extras = 1};
    Model *model = random_model(design);
    model->layers[1].attention.forward_window = 1;
    const int64_t head_sizes[] = {CANDIDATES - 2, VOCABULARY - 12};
    EACH (i, COUNT(head_sizes)) {
        EACH (has_dsparks_heads, 2) {
            const BlockDrafter drafter = random_drafter(model, head_sizes[i], has_dsparks_heads);
            check_blocks(model, &drafter);
        }
    }
}
