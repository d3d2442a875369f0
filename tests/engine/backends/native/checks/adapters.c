/* An adapter's calls stay within their memory, and agree with each other. Python's tests check their values. */
#include "model.h"

enum { HIDDEN = 21, CLASSES = 19, CANVAS_LENGTH = 4, TREES = 4, ROWS = 7 };

static Projection plain(int64_t inputs, int64_t outputs) {
    const Projection p = {
        .format = below(FORMAT_COUNT), .inputs = inputs, .outputs = outputs, .normed = 1, .eps = 1e-6};
    return random_matrix(p).p;
}

static Adapter random_adapter(const Model *model) {
    int64_t *vocabulary = shuffled(VOCABULARY);
    int64_t *classes = NEW(int64_t, VOCABULARY);
    EACH (i, VOCABULARY) classes[vocabulary[i]] = i < CLASSES ? i : CLASSES + 1;
    Layer *head = NEW(Layer, 1);
    *head = (Layer){.up = model->layers[0].up, .down = model->layers[0].down};
    Adapter adapter = {
        .embedding = model->backbone.embedding, .body = model->backbone.stack, .canvas_length = CANVAS_LENGTH};
    adapter.head = (Stack){.layers = head, .depth = 1, .hidden = HIDDEN};
    adapter.context = plain(2 * HIDDEN, HIDDEN);
    adapter.token = plain(HIDDEN, HIDDEN);
    adapter.cue = plain(3 * HIDDEN, HIDDEN);
    adapter.readout = plain(HIDDEN, CLASSES);
    adapter.extra = plain(HIDDEN, 3);
    adapter.canvas_embeddings = floats(CANVAS_LENGTH * HIDDEN, 0, 1);
    adapter.matches = floats(MATCH_KINDS * HIDDEN, 0, 1);
    adapter.bias = floats(CLASSES + 2, 0, 1);
    adapter.classes = classes;
    adapter.feature_indices = shuffled(2);
    adapter.vocabulary = memcpy(NEW(int64_t, CLASSES), vocabulary, CLASSES * sizeof *vocabulary);
    return adapter;
}

static float *check_denoise(const Model *model, const Adapter *adapter) {
    int64_t tokens[ROWS] = {3, MASK, 5, 6, MASK, MASK, MASK};
    int64_t parents[ROWS] = {ROOT, 0, ROOT, 0, 1, 2, 3};
    const int64_t *kv_slots = shuffled(KV_SLOTS);
    const Segment segments[] = {{.rows = 2, .canvas = 2, .kv_slots = kv_slots},
                                {.rows = 5, .canvas = 5, .kv_slots = kv_slots + 2}};
    const float *last[] = {floats(2 * HIDDEN, 0, 1), floats(2 * HIDDEN, 0, 1)};
    Batch both = {.segments = segments, .tokens = tokens, .parents = parents, .segment_count = 2, .rows = ROWS};
    both.stores = model->stores;
    both.capacity = KV_SLOTS;
    both.angles = &model->angles;
    Batch second = both;
    second.segments++;
    second.tokens += 2;
    second.parents += 2;
    second.segment_count = 1;
    second.rows = 5;
    float *states = NEW(float, (ROWS * HIDDEN));
    float *alone = NEW(float, 5 * HIDDEN);
    RUN(3, denoise, adapter, &both, last, states);
    RUN(1, denoise, adapter, &second, last + 1, alone);
    EACH (i, ROWS * HIDDEN) REQUIRE(isfinite(states[i]), "float %d", (int)i);
    REQUIRE(!memcmp(alone, states + 2 * HIDDEN, 5 * HIDDEN * 4), "a canvas depends on its neighbour");
    tokens[3] = VOCABULARY;
    REQUIRE(CALL(1, denoise, adapter, &second, last + 1, alone) == BAD_TOKEN, "a token beyond the vocabulary");
    return states;
}

static void check_logits(const Adapter *adapter, const float *states) {
    Cue *cues = NEW(Cue, ROWS);
    EACH (r, ROWS) {
        cues[r].previous = r ? below(VOCABULARY) : MASK;
        cues[r].before_previous = r ? below(VOCABULARY) : MASK;
        cues[r].copy = r ? below(VOCABULARY) : MASK;
        cues[r].match = below(MATCH_KINDS);
    }
    float *logits = NEW(float, ROWS *(CLASSES + 2));
    float *alone = NEW(float, CLASSES + 2);
    RUN(3, adapter_logits, adapter, states, cues, ROWS, logits);
    EACH (r, ROWS) {
        RUN(1, adapter_logits, adapter, states + r * HIDDEN, cues + r, 1, alone);
        EACH (j, CLASSES + 2) REQUIRE(alone[j] == logits[r * (CLASSES + 2) + j], "row %d", (int)r);
    }
    static const Cue bad[] = {{.previous = VOCABULARY},
                              {.before_previous = MASK - 1},
                              {.copy = VOCABULARY},
                              {.match = -1},
                              {.match = MATCH_KINDS}};
    EACH (i, COUNT(bad))
        REQUIRE(CALL(1, adapter_logits, adapter, states, bad + i, 1, alone) == BAD_TOKEN, "cue %d", (int)i);
}

/* Texts that repeat, so that steps look ahead along copies. */
static Tree random_tree(void) {
    Tree tree = {.length = below(3) ? 1 + below(60) : 1, .limit = 1 + below(20), .rows = {below(ROWS), 0, ROWS - 1}};
    const int64_t period = 1 + below(4);
    tree.capacity = 2 + below(CANDIDATES * tree.limit);
    tree.is_sampled = below(2);
    tree.noise = (Noise){.key = below(1000), .position = tree.length, .level = 1.5 + 1.5 * uniform()};
    tree.text = NEW(int32_t, tree.length + tree.limit);
    tree.guesses = NEW(Guess, tree.capacity);
    EACH (i, tree.length) tree.text[i] = i < period ? below(VOCABULARY) : tree.text[i - period];
    return tree;
}

static void check_trees(const Adapter *adapter, const float *states, double floor) {
    const Pace pace = {.floor = floor, .fresh = 0.45, .carried = 0.45};
    Tree *trees = NEW(Tree, TREES);
    EACH (i, TREES) trees[i] = random_tree();
    RUN(1 + below(3), grow_trees, adapter, states, &pace, trees, TREES);
    for (const Tree *tree = trees; tree < trees + TREES; tree++) {
        REQUIRE((floor < 1) <= tree->steps && tree->steps <= tree->count && tree->count <= tree->capacity,
                "its counts");
        REQUIRE(floor >= 0 || tree->count == tree->capacity, "it stopped after %d of %d nodes", (int)tree->count,
                (int)tree->capacity);
        for (int64_t i = 1; i < tree->count; i++) {
            const Guess guess = tree->guesses[i];
            const Guess before = tree->guesses[i - 1];
            REQUIRE(guess.token >= 0 && guess.token < VOCABULARY, "a guess is no token");
            REQUIRE(guess.parent >= 0 && guess.parent < i, "a parent comes after its child");
            const Guess parent = tree->guesses[guess.parent];
            REQUIRE(guess.depth == parent.depth + 1 && guess.depth <= tree->limit && !parent.open, "its depth");
            REQUIRE(guess.reach_probability >= 0 && guess.reach_probability > floor, "a guess is too unlikely");
            REQUIRE(guess.reach_probability <= (before.parent == guess.parent ? before : parent).reach_probability,
                    "the reach probabilities do not fall");
        }
    }
    trees[1].text[trees[1].length - 1] = VOCABULARY;
    REQUIRE(CALL(1, grow_trees, adapter, states, &pace, trees, TREES) == BAD_TOKEN, "a token beyond the vocabulary");
    trees[0].limit = 0;
    REQUIRE(CALL(1, grow_trees, adapter, states, &pace, trees, 1) == BAD_SEGMENT, "a tree without room");
}

void check_adapter(void) {
    EACH (trial, 6) {
        const Model *model =
            random_model((Design){"aaa", trial, HIDDEN, .heads = 2, .kv_heads = 1, .dim = 6, .pairs = 3});
        const Adapter adapter = random_adapter(model);
        const float *states = check_denoise(model, &adapter);
        check_logits(&adapter, states);
        check_trees(&adapter, states, -1);
        check_trees(&adapter, states, 0.01);
        check_trees(&adapter, states, 2); /* nothing is likely enough */
        release();
    }
}
