#include "model.h"

static Matrix matrix(const Design *d, int64_t inputs, int64_t outputs, int normed, int gated, int64_t count) {
    Projection p = {.format = d->format, .inputs = inputs, .outputs = outputs, .gated = gated, .count = count};
    if (normed) p.normed = 1, p.eps = 0.01, p.gain = floats(inputs, 1, 0.3);
    if (d->extras && count == 1) p.bias = floats(outputs * (1 + gated), 0, 0.3);
    return random_matrix(p);
}

static Norm extra_norm(const Design *d, int64_t size) {
    return (Norm){.weight = d->extras ? floats(size, 1, 0.3) : NULL, .eps = 0.02};
}

Model *random_model(Design design) {
    Model *m = memset(NEW(Model, 1), 0, sizeof *m);
    const Design *d = &design;
    const int64_t hidden = d->hidden, inner = 41;
    EACH (i, DEPTH) {
        Layer *layer = m->layers + i;
        Weights *w = m->weights + i;
        if (d->mixers[i] == 'c') {
            w->into = matrix(d, hidden, 3 * hidden, 1, 0, 1), w->out = matrix(d, hidden, hidden, 0, 0, 1);
            layer->convolution = (Convolution){.kernel = floats(d->kernel * hidden, 0, 0.3), .size = d->kernel};
            layer->convolution.bias = d->extras ? floats(hidden, 0, 0.3) : NULL;
            layer->mixer = MIXER_CONVOLUTION;
            m->convolutions++;
        } else {
            w->into = matrix(d, hidden, (d->heads + 2 * d->kv_heads) * d->dim, 1, 0, 1);
            w->out = matrix(d, d->heads * d->dim, hidden, 0, 0, 1);
            if (d->extras) w->gate = matrix(d, hidden, d->heads, 1, 0, 1);
            layer->attention = (Attention){.heads = d->heads, .kv_heads = d->kv_heads, .dim = d->dim, .store = i};
            layer->mixer = MIXER_ATTENTION;
            layer->attention.rotary = d->mixers[i] != 'n';
            layer->attention.window = d->mixers[i] == 'w' ? d->window : 0;
            layer->attention.norm = extra_norm(d, (d->heads + d->kv_heads) * d->dim);
            m->stores[i] = reserve(2 * d->kv_heads * CELLS * d->dim * (d->half ? 2 : 4));
        }
        const int64_t count = i && d->experts ? d->experts : 1;
        if (count > 1) {
            layer->feed_forward = FEED_FORWARD_EXPERTS;
            w->router = matrix(d, hidden, count, 1, 0, 1);
            layer->routing = (Routing){.chosen = d->chosen, .normalised = i % 2, .scale = 0.7};
            layer->routing.bias = d->extras ? floats(count, 0, 0.2) : NULL;
        }
        w->up = matrix(d, hidden, inner, 1, 1, count), w->down = matrix(d, inner, hidden, 0, 0, count);
        layer->into = w->into.p, layer->gate = w->gate.p, layer->out = w->out.p;
        layer->router = w->router.p, layer->up = w->up.p, layer->down = w->down.p;
        layer->after_mixer = extra_norm(d, hidden), layer->after_feed_forward = extra_norm(d, hidden);
        layer->tapped = i != 1;
    }
    m->design = design;
    m->table = random_matrix((Projection){.format = d->format, .inputs = hidden, .outputs = VOCABULARY});
    m->angles = (Angles){.table = angle_table(POSITIONS, d->pairs), .length = POSITIONS, .pairs = d->pairs};
    m->backbone.embedding = (Embedding){.table = m->table.p, .mask = floats(hidden, 0, 1)};
    m->backbone.stack = (Stack){.layers = m->layers, .depth = DEPTH, .hidden = hidden};
    m->backbone.norm = (Norm){.weight = floats(hidden, 1, 0.3), .eps = 0.03};
    return m;
}

/* Norm and rotate, and round the keys and values as the cache does. */
static void turn_heads(const Model *m, const Attention *a, int64_t position, double *heads) {
    const int64_t pairs = a->rotary ? m->angles.pairs : 0;
    const float *cosines = m->angles.table + position * 2 * pairs, *sines = cosines + pairs;
    EACH (head, a->heads + a->kv_heads) {
        double *x = heads + head * a->dim;
        if (a->norm.weight) rms_norm(x, a->dim, a->norm.weight + head * a->dim, a->norm.eps);
        EACH (d, pairs) {
            const double low = x[d], high = x[d + pairs];
            x[d] = low * cosines[d] - high * sines[d], x[d + pairs] = high * cosines[d] + low * sines[d];
        }
    }
    double *kept = heads + a->heads * a->dim;
    EACH (k, m->design.half ? 2 * a->kv_heads * a->dim : 0)
        if (kept[k]) kept[k] -= remainder(kept[k], ldexp(1, ilogb(kept[k]) - 10));
}

/* `node` sees `last` and its ancestors. */
static void attend_to(const Model *m, int64_t depth, const Node *node, const Node *last, double *y) {
    const Attention *a = &m->layers[depth].attention;
    const Weights *w = m->weights + depth;
    double mixed[a->heads * a->dim], gates[a->heads];
    if (w->gate.p.count) apply(&w->gate, 0, node->x, gates, NULL);
    EACH (head, a->heads) {
        const int64_t key_at = (a->heads + head / (a->heads / a->kv_heads)) * a->dim;
        double total = 0, *sum = memset(mixed + head * a->dim, 0, a->dim * sizeof *sum);
        for (const Node *it = last; it && (!a->window || node->position - it->position < a->window); it = it->parent) {
            const double *key = it->mixed[depth] + key_at, *value = key + a->kv_heads * a->dim;
            double score = 0;
            EACH (d, a->dim) score += node->mixed[depth][head * a->dim + d] * key[d];
            const double weight = exp(score / sqrt(a->dim));
            EACH (d, a->dim) sum[d] += weight * value[d];
            total += weight;
        }
        if (w->gate.p.count) total *= 1 + exp(-gates[head]);
        EACH (d, a->dim) sum[d] /= total;
    }
    apply(&w->out, 0, mixed, y, NULL);
}

static void convolve_at(const Model *m, int64_t depth, const Node *node, double *y) {
    const Convolution *c = &m->layers[depth].convolution;
    const int64_t hidden = m->design.hidden;
    double mixed[hidden];
    EACH (k, hidden) {
        double sum = c->bias ? c->bias[k] : 0;
        int64_t tap = c->size;
        for (const Node *it = node; it && tap--; it = it->parent)
            sum += c->kernel[tap * hidden + k] * it->mixed[depth][k] * it->mixed[depth][2 * hidden + k];
        mixed[k] = sum * node->mixed[depth][hidden + k];
    }
    apply(&m->weights[depth].out, 0, mixed, y, NULL);
}

static void feed_forward_at(const Model *m, int64_t depth, const double *x, double *y) {
    const Weights *w = m->weights + depth;
    const Routing *routing = &m->layers[depth].routing;
    const int64_t count = w->up.p.count, hidden = m->design.hidden;
    double scores[count], ranks[count], inner[w->up.p.outputs], own[hidden], total = 0;
    if (count > 1) apply(&w->router, 0, x, scores, NULL);
    EACH (e, count) {
        scores[e] = count > 1 ? 1 / (1 + exp(-scores[e])) : 1;
        ranks[e] = scores[e] + (routing->bias ? routing->bias[e] : 0);
    }
    EACH (k, hidden) y[k] = 0;
    EACH (e, count) {
        int64_t better = 0;
        EACH (other, count) better += ranks[other] > ranks[e];
        if (better && better >= routing->chosen) continue;
        apply(&w->up, e, x, inner, NULL), apply(&w->down, e, inner, own, NULL);
        EACH (k, hidden) y[k] += scores[e] * own[k];
        total += scores[e];
    }
    EACH (k, count > 1 ? hidden : 0) y[k] *= routing->scale / (routing->normalised ? total + 1e-6 : 1);
}

static void add_block(double *x, double *y, int64_t hidden, Norm norm) {
    if (norm.weight) rms_norm(y, hidden, norm.weight, norm.eps);
    EACH (k, hidden) x[k] += y[k];
}

void read_nodes(const Model *m, Node *nodes, int64_t count, int64_t canvas) {
    const int64_t hidden = m->design.hidden;
    int64_t taps = 0;
    for (Node *it = nodes; it < nodes + count; it++) {
        const float *row = it->token == MASK ? m->backbone.embedding.mask : it->given;
        it->x = NEW(double, hidden), it->states = NEW(double, STATES *hidden);
        EACH (k, hidden) it->x[k] = it->token < 0 ? row[k] : m->table.weights[it->token * hidden + k];
    }
    EACH (depth, DEPTH) {
        const Layer *layer = m->layers + depth;
        for (Node *it = nodes; it < nodes + count; it++) {
            if (layer->tapped) memcpy(it->states + taps * hidden, it->x, hidden * sizeof(double));
            it->mixed[depth] = NEW(double, layer->into.outputs);
            apply(&m->weights[depth].into, 0, it->x, it->mixed[depth], NULL);
            if (layer->attention.heads) turn_heads(m, &layer->attention, it->position, it->mixed[depth]);
        }
        taps += layer->tapped;
        for (Node *it = nodes; it < nodes + count; it++) {
            double y[hidden];
            if (!layer->attention.heads) convolve_at(m, depth, it, y);
            else attend_to(m, depth, it, it - nodes < count - canvas ? it : nodes + count - 1, y);
            add_block(it->x, y, hidden, layer->after_mixer);
            feed_forward_at(m, depth, it->x, y);
            add_block(it->x, y, hidden, layer->after_feed_forward);
        }
    }
    for (Node *it = nodes; it < nodes + count; it++) {
        double *final = memcpy(it->states + taps * hidden, it->x, hidden * sizeof(double));
        rms_norm(final, hidden, m->backbone.norm.weight, m->backbone.norm.eps);
    }
}
