/* Attention over spans of pages, on a CPU: each key is read once, where it lies, and rotated on the way.
   Its twin is spans.py. It is compiled for one geometry, by defining G, GROUP, S, D and BYTES. */

#include "heads.h"

#define WIDE 3                        /* Vectors of (query, head) pairs in a tile. */
#define DEEP (LANES == 16 ? 8 : 4)    /* Keys or channels beside them: WIDE * DEEP sums fill the registers. */
#define PAIRS (WIDE * LANES)
#define KEYS 64                       /* Keys between two rescalings of the sums. */
#define STRIP (GROUP <= 3 && VECS % 4 == 0 ? 4 : GROUP <= 6 ? 2 : 1) /* Vectors of one query's sums in registers. */

typedef struct { int64_t query, queries, keys, front, gap; } Extent; /* See Spans in pages.py. */

typedef struct {
    const char *keys, *values;
    const float *key_scales, *value_scales, *q, *cos, *sin;
    const int64_t *table;
    const Extent *extents;
    float *out, *lse; /* [tokens, H, D] and [tokens, H]. If the call `continues`, they hold a result for other keys. */
    int64_t spans, tokens, pairs, capacity, width, span_stride, head_stride, skip, window, positions;
    int64_t splits, split_size, continues, threads;
    double scale;
} Call;

/* The keys from `first` to `stop` of one span and KV head. The span's first query belongs to key number `past`. */
typedef struct {
    const Call *call;
    const Extent *extent;
    const int64_t *slots;
    float *out, *lse;
    int64_t head, past, first, stop;
} Task;

static inline int64_t token_at(const Task *task, int64_t key) {
    uint64_t place = key + task->call->skip;
    return (task->head * task->call->capacity + task->slots[place / S]) * S + place % S;
}

static inline void load_key(const Task *task, int64_t key, int64_t token, float *room, vec *turned) {
    const Call *call = task->call;
    int64_t row = (key < task->extent->front ? key : key + task->extent->gap) * D;
    rotate(decode(call->keys, call->key_scales, token, room), call->cos + row, call->sin + row, turned);
}

static inline int64_t pair_index(const Task *task, int64_t pair) {
    return ((task->extent->query + pair / GROUP) * G + task->head) * GROUP + pair % GROUP;
}

static inline void load_query(const Task *task, int64_t pair, vec *q) {
    const Call *call = task->call;
    int64_t row = (task->past + pair / GROUP + task->extent->gap) * D;
    rotate(call->q + pair_index(task, pair) * D, call->cos + row, call->sin + row, q);
    EACH(i, VECS) q[i] *= (float)call->scale;
}

static inline void store(const Task *task, int64_t pair, float peak, float total, const float *sums, int stride) {
    int64_t index = pair_index(task, pair);
    total += 1e-30f;
    task->lse[index] = peak + logf(total);
    EACH(d, D) task->out[index * D + d] = sums[d * stride] / total;
}

/* One query. Reading the pages is the cost, so the lanes run along the channels. */
static void attend_one(const Task *task) {
    const Call *call = task->call;
    vec q[GROUP][VECS], sums[GROUP][VECS] = {0}, weights[GROUP][KEYS / LANES];
    float peak[GROUP], total[GROUP] = {0}, room[KEYS + 1][D];
    EACH(h, GROUP) load_query(task, h, q[h]), peak[h] = HIDDEN;
    for (int64_t start = task->first; start < task->stop; start += KEYS) {
        int count = least(KEYS, task->stop - start);
        const vec *values[KEYS];
        for (int j = 0; j < count; j += 4) {
            vec products[GROUP][4];
            EACH(k, 4) {
                vec key[VECS];
                int64_t number = least(start + j + k, task->stop - 1), token = token_at(task, number);
                prefetch(call->values, token);
                prefetch(call->keys, token_at(task, least(number + 16, task->stop - 1)));
                values[j + k] = (const vec *)decode(call->values, call->value_scales, token, room[j + k]);
                load_key(task, number, token, room[KEYS], key);
                UNROLLED(h, GROUP) {
                    vec product = q[h][0] * key[0];
                    UNROLLED(i, VECS - 1) product += q[h][i + 1] * key[i + 1];
                    products[h][k] = product;
                }
            }
            UNROLLED(h, GROUP) ((quad *)weights[h])[j / 4] = sums_of(products[h]);
        }
        EACH(h, GROUP) {
            for (int j = count; j < KEYS; j++) ((float *)weights[h])[j] = 2 * HIDDEN;
            vec top = splat(peak[h]), added = {0};
            EACH(i, KEYS / LANES) top = larger(weights[h][i], top);
            float next = largest_of(top);
            EACH(i, KEYS / LANES) added += weights[h][i] = exponential(weights[h][i] - next);
            vec fade = exponential(splat(peak[h] - next));
            EACH(i, VECS) sums[h][i] *= fade;
            peak[h] = next, total[h] = total[h] * fade[0] + sum_of(added);
        }
        for (int at = 0; at < VECS; at += STRIP) {
            vec mixed[GROUP][STRIP] = {0};
            EACH(j, count) UNROLLED(h, GROUP) UNROLLED(i, STRIP)
                mixed[h][i] += ((float *)weights[h])[j] * values[j][at + i];
            UNROLLED(h, GROUP) UNROLLED(i, STRIP) sums[h][at + i] += mixed[h][i];
        }
    }
    EACH(h, GROUP) store(task, h, peak[h], total[h], (float *)sums[h], 1);
}

/* Many queries. Arithmetic is the cost, so each lane is a (query, head) pair, and nothing is summed across lanes. */
typedef struct {
    vec q[D][WIDE];
    ivec position[WIDE];
    vec weights[KEYS][WIDE]; /* For the keys at hand: first their logits, and then their weights. */
    const float *values[KEYS];
    vec peak[WIDE];          /* The largest logit so far. The next two are relative to it. */
    vec total[WIDE];
    vec sums[D][WIDE];
    float room[KEYS + 1][D]; /* For stored numbers that are not floats. */
} Tile;

/* The pairs from `from` to `to`. Spare lanes repeat the last. */
static inline void begin_tile(const Task *task, Tile *tile, int64_t from, int64_t to) {
    vec query[VECS];
    EACH(p, PAIRS) {
        int64_t pair = least(from + p, to - 1);
        load_query(task, pair, query);
        EACH(d, D) ((float *)tile->q[d])[p] = ((float *)query)[d];
        tile->position[p / LANES][p % LANES] = task->past + pair / GROUP;
    }
    EACH(w, WIDE) {
        tile->peak[w] = splat(HIDDEN);
        tile->total[w] = splat(0);
        EACH(d, D) tile->sums[d][w] = splat(0);
    }
}

/* The logits of `count` keys from `start` on, DEEP at a time. */
static inline void multiply_keys(const Task *task, Tile *tile, int64_t start, int count) {
    const Call *call = task->call;
    vec keys[DEEP][VECS];
    for (int j = 0; j < count; j += DEEP) {
        EACH(i, DEEP) {
            int64_t key = least(start + j + i, task->stop - 1);
            int64_t token = token_at(task, key);
            prefetch(call->values, token);
            tile->values[j + i] = decode(call->values, call->value_scales, token, tile->room[j + i]);
            prefetch(call->keys, token_at(task, least(key + DEEP, task->stop - 1)));
            load_key(task, key, token, tile->room[KEYS], keys[i]);
        }
        vec logits[DEEP][WIDE] = {0};
        EACH(d, D) {
            UNROLLED(i, DEEP) UNROLLED(w, WIDE) logits[i][w] += ((float *)keys[i])[d] * tile->q[d][w];
        }
        UNROLLED(i, DEEP) UNROLLED(w, WIDE) tile->weights[j + i][w] = logits[i][w];
    }
}

/* Keys that come after a query, or lie outside its window. */
static inline void hide_keys(const Task *task, Tile *tile, int64_t start, int count) {
    int32_t window = task->call->window;
    int are_all_earlier = start + count <= tile->position[0][0];
    int are_all_near = tile->position[WIDE - 1][LANES - 1] - start < window;
    if (are_all_earlier && are_all_near) return;
    EACH(j, count) EACH(w, WIDE) {
        ivec distance = tile->position[w] - (int32_t)(start + j);
        ivec is_visible = (distance >= 0) & (distance < window);
        tile->weights[j][w] = choose(is_visible, tile->weights[j][w], splat(2 * HIDDEN));
    }
}

/* One step of a running softmax. `fade` is the factor by which the earlier sums shrink. */
static inline void weigh_keys(Tile *tile, int count, vec *fade) {
    EACH(w, WIDE) {
        vec peak = tile->peak[w];
        EACH(j, count) peak = larger(tile->weights[j][w], peak);
        vec added = {0};
        EACH(j, count) {
            tile->weights[j][w] = exponential(tile->weights[j][w] - peak);
            added += tile->weights[j][w];
        }
        fade[w] = exponential(tile->peak[w] - peak);
        tile->peak[w] = peak;
        tile->total[w] = tile->total[w] * fade[w] + added;
    }
}

static inline void add_values(Tile *tile, int count, const vec *fade) {
    for (int d = 0; d < D; d += DEEP) {
        vec mixed[DEEP][WIDE] = {0};
        EACH(j, count) {
            UNROLLED(i, DEEP) UNROLLED(w, WIDE) mixed[i][w] += tile->values[j][d + i] * tile->weights[j][w];
        }
        UNROLLED(i, DEEP) UNROLLED(w, WIDE) tile->sums[d + i][w] = tile->sums[d + i][w] * fade[w] + mixed[i][w];
    }
}

static void attend_many(const Task *task, int64_t from, int64_t to) {
    Tile tile;
    begin_tile(task, &tile, from, to);
    for (int64_t start = task->first; start < task->stop; start += KEYS) {
        int count = least(KEYS, task->stop - start);
        vec fade[WIDE];
        multiply_keys(task, &tile, start, count);
        hide_keys(task, &tile, start, count);
        weigh_keys(&tile, count, fade);
        add_values(&tile, count, fade);
    }
    EACH(p, to - from) {
        store(task, from + p, ((float *)tile.peak)[p], ((float *)tile.total)[p], (float *)tile.sums + p, PAIRS);
    }
}

/* Whether every span's queries, and the pages and positions that it names, lie inside their tensors. */
static int fits(const Call *call) {
    for (int64_t span = 0; span < call->spans; span++) {
        Extent own = call->extents[span];
        int64_t pages = (call->skip + own.keys + S - 1) / S;
        if (own.query < 0 || own.query + own.queries > call->tokens) return 0;
        if (own.gap < 0 || own.queries > own.keys + own.gap || own.keys + own.gap > call->positions) return 0;
        if (pages > call->width || own.keys > call->splits * call->split_size) return 0;
        EACH(head, call->head_stride ? G : 1) EACH(page, pages) {
            int64_t slot = call->table[span * call->span_stride + head * call->head_stride + page];
            if (slot < 0 || slot >= call->capacity) return 0;
        }
    }
    return 1;
}

/* One KV head comes after the other, so that neighbouring spans find each other's pages in the processor's cache. */
static void attend(const Call *call, int64_t number, int64_t tiles, float *outs, float *lses) {
    int64_t split = number % call->splits, tile = number / call->splits % tiles;
    int64_t span = number / call->splits / tiles % call->spans, head = number / call->splits / tiles / call->spans;
    const Extent *extent = call->extents + span;
    int64_t from = tile * PAIRS, to = least(from + PAIRS, extent->queries * GROUP);
    int64_t earlier = split * call->tokens * G * GROUP;
    if (from >= to) return;
    const int64_t *slots = call->table + span * call->span_stride + head * call->head_stride;
    Task task = {call, extent, slots, outs + earlier * D, lses + earlier, head, extent->keys - extent->queries};
    task.first = -least(-split * call->split_size, call->window - 1 - task.past - from / GROUP);
    task.stop = least((split + 1) * call->split_size, task.past + (to - 1) / GROUP + 1);
    if (extent->queries == 1 && GROUP <= PAIRS) attend_one(&task);
    else attend_many(&task, from, to);
}

/* Weighs one pair's results for each split of the keys by their normalisers. */
static void join(const Call *call, int64_t pair, const float *outs, const float *lses) {
    int64_t pairs = call->tokens * G * GROUP;
    vec *out = (vec *)(call->out + pair * D), sums[VECS] = {0};
    float peak = call->continues ? call->lse[pair] : HIDDEN;
    EACH(split, call->splits) peak = fmaxf(peak, lses[split * pairs + pair]);
    float total = call->continues ? expf(call->lse[pair] - peak) : 0;
    if (call->continues) EACH(i, VECS) sums[i] = total * out[i];
    EACH(split, call->splits) {
        float weight = expf(lses[split * pairs + pair] - peak);
        EACH(i, VECS) sums[i] += weight * ((const vec *)(outs + (split * pairs + pair) * D))[i];
        total += weight;
    }
    EACH(i, VECS) out[i] = sums[i] / total;
    call->lse[pair] = peak + logf(total);
}

int run(const Call *call) {
    if (!fits(call)) return MISFIT;
    int64_t pairs = call->tokens * G * GROUP, tiles = (call->pairs + PAIRS - 1) / PAIRS;
    int is_joined = call->splits > 1 || call->continues;
    float *outs = is_joined ? malloc(call->splits * pairs * (D + 1) * sizeof(float)) : call->out;
    if (!outs) return NO_MEMORY;
    float *lses = is_joined ? outs + call->splits * pairs * D : call->lse;
#pragma omp parallel num_threads(call->threads)
    {
#pragma omp for schedule(dynamic)
        for (int64_t i = 0; i < G * call->spans * tiles * call->splits; i++) attend(call, i, tiles, outs, lses);
#pragma omp for nowait
        for (int64_t pair = 0; pair < is_joined * pairs; pair++) join(call, pair, outs, lses);
    }
    if (is_joined) free(outs);
    return 0;
}
