/* Random backbones, and the reference pass through them in float64. */
#include "model.h"

static Matrix matrix(const Design *d, int64_t inputs, int64_t outputs, int normed, int gated, int64_t count) {
    Projection p = {.format = d->format, .inputs = inputs, .outputs = outputs, .gated = gated, .matrices = count};
    if (normed) {
        p.normed = 1;
        p.eps = 0.01;
        p.gain = floats(inputs, 1, 0.3);
    }
    if (d->extras && count == 1) p.bias = floats(outputs * (1 + gated), 0, 0.3);
    return random_matrix(p);
}

static Norm extra_norm(const Design *d, int64_t size) {
    return (Norm){.enabled = d->extras, .weight = d->extras ? floats(size, 1, 0.3) : NULL, .eps = 0.02};
}

Model *random_model(Design design) {
    Model *model = memset(NEW(Model, 1), 0, sizeof *model);
    const Design *d = &design;
    const int64_t hidden = d->hidden;
    const int64_t inner = 41;
    EACH (i, DEPTH) {
        Layer *layer = model->layers + i;
        Weights *weights = model->weights + i;
        if (d->mixers[i] == 'c') {
            weights->into = matrix(d, hidden, 3 * hidden, 1, 0, 1);
            weights->out = matrix(d, hidden, hidden, 0, 0, 1);
            layer->convolution = (Convolution){.kernel = floats(d->kernel * hidden, 0, 0.3), .size = d->kernel};
            layer->convolution.bias = d->extras ? floats(hidden, 0, 0.3) : NULL;
            layer->mixer = MIXER_CONVOLUTION;
            model->convolutions++;
        } else {
            weights->into = matrix(d, hidden, (d->heads + 2 * d->kv_heads) * d->dim, 1, 0, 1);
            weights->out = matrix(d, d->heads * d->dim, hidden, 0, 0, 1);
            if (d->extras) weights->gate = matrix(d, hidden, d->heads, 1, 0, 1);
            layer->attention =
                (Attention){.heads = d->heads, .kv_heads = d->kv_heads, .head_dim = d->dim, .store_index = i};
            layer->attention.gated = d->extras;
            layer->mixer = MIXER_ATTENTION;
            layer->attention.rotary = d->mixers[i] != 'n';
            layer->attention.window = d->mixers[i] == 'w' ? d->window : 0;
            layer->attention.head_norm = extra_norm(d, (d->heads + d->kv_heads) * d->dim);
            model->stores[i] = reserve(2 * d->kv_heads * KV_SLOTS * d->dim * (d->half ? 2 : 4));
        }
        const int64_t count = i && d->experts ? d->experts : 1;
        if (count > 1) {
            layer->feed_forward = FEED_FORWARD_EXPERTS;
            weights->router = matrix(d, hidden, count, 1, 0, 1);
            layer->routing = (Routing){.chosen = d->chosen, .normalised = i % 2, .scale = 0.7};
            layer->routing.bias = d->extras ? floats(count, 0, 0.2) : NULL;
        }
        weights->up = matrix(d, hidden, inner, 1, 1, count);
        weights->down = matrix(d, inner, hidden, 0, 0, count);
        layer->into = weights->into.p;
        layer->gate = weights->gate.p;
        layer->out = weights->out.p;
        layer->router = weights->router.p;
        layer->up = weights->up.p;
        layer->down = weights->down.p;
        layer->after_mixer = extra_norm(d, hidden);
        layer->after_feed_forward = extra_norm(d, hidden);
        layer->is_feature_layer = i != 1;
    }
    model->design = design;
    model->table = random_matrix((Projection){.format = d->format, .inputs = hidden, .outputs = VOCABULARY});
    model->angles = (Angles){.table = angle_table(POSITIONS, d->pairs), .length = POSITIONS, .pairs = d->pairs};
    model->backbone.embedding = (Embedding){.table = model->table.p, .mask = floats(hidden, 0, 1)};
    model->backbone.stack = (Stack){.layers = model->layers, .depth = DEPTH, .hidden = hidden};
    if (d->conditioned) {
        model->backbone.stack.layer_offsets = floats(DEPTH * 3 * hidden, 0, 0.2);
        model->clean_modulation = floats(3 * hidden, 0, 0.2);
    }
    model->backbone.norm = (Norm){.enabled = 1, .weight = floats(hidden, 1, 0.3), .eps = 0.03};
    return model;
}

/* Norm and rotate, and round the keys and values as the cache does. */
static void turn_heads(const Model *model, const Attention *attention, int64_t position, double *heads) {
    const int64_t pairs = attention->rotary ? model->angles.pairs : 0;
    const float *cosines = model->angles.table + position * 2 * pairs;
    const float *sines = cosines + pairs;
    EACH (head, attention->heads + attention->kv_heads) {
        double *x = heads + head * attention->head_dim;
        if (attention->head_norm.enabled)
            rms_norm(x, attention->head_dim, attention->head_norm.weight + head * attention->head_dim,
                     attention->head_norm.eps);
        EACH (d, pairs) {
            const double low = x[d];
            const double high = x[d + pairs];
            x[d] = low * cosines[d] - high * sines[d];
            x[d + pairs] = high * cosines[d] + low * sines[d];
        }
    }
    double *kept = heads + attention->heads * attention->head_dim;
    EACH (k, model->design.half ? 2 * attention->kv_heads * attention->head_dim : 0)
        if (kept[k]) kept[k] -= remainder(kept[k], ldexp(1, ilogb(kept[k]) - 10));
}

/* `node` sees `last` and its ancestors. */
static void attend_to(const Model *model, int64_t depth, const Node *node, const Node *last, double *y) {
    const Attention *attention = &model->layers[depth].attention;
    const Weights *weights = model->weights + depth;
    double mixed[attention->heads * attention->head_dim];
    double gates[attention->heads];
    if (attention->gated) apply(&weights->gate, 0, node->x, gates, NULL);
    EACH (head, attention->heads) {
        const int64_t key_offset =
            (attention->heads + head / (attention->heads / attention->kv_heads)) * attention->head_dim;
        double total = 0;
        double *sum = memset(mixed + head * attention->head_dim, 0, attention->head_dim * sizeof *sum);
        for (const Node *seen = last; seen; seen = seen->parent) {
            if (attention->window && node->position - seen->position >= attention->window) break;
            const double *key = seen->mixed[depth] + key_offset;
            const double *value = key + attention->kv_heads * attention->head_dim;
            double score = 0;
            EACH (d, attention->head_dim) score += node->mixed[depth][head * attention->head_dim + d] * key[d];
            const double weight = exp(score / sqrt(attention->head_dim));
            EACH (d, attention->head_dim) sum[d] += weight * value[d];
            total += weight;
        }
        if (attention->gated) total *= 1 + exp(-gates[head]);
        EACH (d, attention->head_dim) sum[d] /= total;
    }
    apply(&weights->out, 0, mixed, y, NULL);
}

static void convolve_at(const Model *model, int64_t depth, const Node *node, double *y) {
    const Convolution *convolution = &model->layers[depth].convolution;
    const int64_t hidden = model->design.hidden;
    double mixed[hidden];
    EACH (k, hidden) {
        double sum = convolution->bias ? convolution->bias[k] : 0;
        int64_t kernel_row = convolution->size;
        for (const Node *seen = node; seen && kernel_row--; seen = seen->parent)
            sum += convolution->kernel[kernel_row * hidden + k] * seen->mixed[depth][k] *
                   seen->mixed[depth][2 * hidden + k];
        mixed[k] = sum * node->mixed[depth][hidden + k];
    }
    apply(&model->weights[depth].out, 0, mixed, y, NULL);
}

static void feed_forward_at(const Model *model, int64_t depth, const double *x, double *y) {
    const Weights *weights = model->weights + depth;
    const Routing *routing = &model->layers[depth].routing;
    const int64_t count = weights->up.p.matrices;
    const int64_t hidden = model->design.hidden;
    double scores[count];
    double ranks[count];
    double inner[weights->up.p.outputs];
    double output[hidden];
    double total = 0;
    if (count > 1) apply(&weights->router, 0, x, scores, NULL);
    EACH (e, count) {
        scores[e] = count > 1 ? 1 / (1 + exp(-scores[e])) : 1;
        ranks[e] = scores[e] + (routing->bias ? routing->bias[e] : 0);
    }
    EACH (k, hidden) y[k] = 0;
    EACH (e, count) {
        int64_t better = 0;
        EACH (other, count) better += ranks[other] > ranks[e];
        if (better && better >= routing->chosen) continue;
        apply(&weights->up, e, x, inner, NULL);
        apply(&weights->down, e, inner, output, NULL);
        EACH (k, hidden) y[k] += scores[e] * output[k];
        total += scores[e];
    }
    EACH (k, count > 1 ? hidden : 0) y[k] *= routing->scale / (routing->normalised ? total + 1e-6 : 1);
}

static void add_block(double *x, double *y, int64_t hidden, Norm norm) {
    if (norm.enabled) rms_norm(y, hidden, norm.weight, norm.eps);
    EACH (k, hidden) x[k] += y[k];
}

/* Part 0 of a modulation is the scale, part 1 the shift, and part 2 the gate. */
static double modulation_at(const Model *model, int64_t depth, const Node *node, int part, int64_t k) {
    const int64_t hidden = model->design.hidden;
    return node->modulation[part * hidden + k] + model->backbone.stack.layer_offsets[(3 * depth + part) * hidden + k];
}

static void modulate_node(const Model *model, int64_t depth, Node *node) {
    const int64_t hidden = model->design.hidden;
    node->layer_input = memcpy(NEW(double, hidden), node->x, hidden * sizeof(double));
    EACH (k, hidden)
        node->x[k] =
            node->x[k] * (1 + modulation_at(model, depth, node, 0, k)) + modulation_at(model, depth, node, 1, k);
    node->modulated_input = memcpy(NEW(double, hidden), node->x, hidden * sizeof(double));
}

static void gate_node(const Model *model, int64_t depth, Node *node) {
    EACH (k, model->design.hidden) {
        const double update = node->x[k] - node->modulated_input[k];
        node->x[k] = node->layer_input[k] + (1 + modulation_at(model, depth, node, 2, k)) * update;
    }
}

void read_nodes(const Model *model, Node *nodes, int64_t count, int64_t canvas) {
    const int64_t hidden = model->design.hidden;
    int64_t features = 0;
    for (Node *node = nodes; node < nodes + count; node++) {
        const float *row = node->token == MASK ? model->backbone.embedding.mask : node->embedding;
        node->x = NEW(double, hidden);
        node->states = NEW(double, (STATES * hidden));
        EACH (k, hidden) node->x[k] = node->token < 0 ? row[k] : model->table.weights[node->token * hidden + k];
        EACH (k, node->feedback ? hidden : 0) node->x[k] = (float)node->x[k] + node->feedback[k];
    }
    EACH (depth, DEPTH) {
        const Layer *layer = model->layers + depth;
        for (Node *node = nodes; node < nodes + count; node++) {
            if (layer->is_feature_layer) memcpy(node->states + features * hidden, node->x, hidden * sizeof(double));
            if (node->modulation) modulate_node(model, depth, node);
            node->mixed[depth] = NEW(double, layer->into.outputs);
            apply(&model->weights[depth].into, 0, node->x, node->mixed[depth], NULL);
            if (layer->mixer == MIXER_ATTENTION)
                turn_heads(model, &layer->attention, node->position, node->mixed[depth]);
        }
        features += layer->is_feature_layer;
        for (Node *node = nodes; node < nodes + count; node++) {
            double y[hidden];
            if (layer->mixer == MIXER_CONVOLUTION) convolve_at(model, depth, node, y);
            else attend_to(model, depth, node, node - nodes < count - canvas ? node : nodes + count - 1, y);
            add_block(node->x, y, hidden, layer->after_mixer);
            feed_forward_at(model, depth, node->x, y);
            add_block(node->x, y, hidden, layer->after_feed_forward);
            if (node->modulation) gate_node(model, depth, node);
        }
    }
    for (Node *node = nodes; node < nodes + count; node++) {
        double *final = memcpy(node->states + features * hidden, node->x, hidden * sizeof(double));
        rms_norm(final, hidden, model->backbone.norm.weight, model->backbone.norm.eps);
    }
}
