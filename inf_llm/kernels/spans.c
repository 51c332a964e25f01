/* Attention over spans of pages, on a CPU: each key is read once, where it lies, and rotated on the way.
   Its twin is spans.py. It is compiled for one geometry, by defining G, GROUP, S, D and the BYTES of a
   stored number: 4 for float32, 2 for bfloat16, 1 for int8 with a scale for each token. */

#include <math.h>

#define HALF (D / 2)
#define RUN HALF
#include "vectors.h"

#define VECS (D / LANES)
#define WIDE 3                        /* Vectors of (query, head) pairs in a tile. */
#define DEEP (LANES == 16 ? 8 : 4)    /* Keys or channels beside them: WIDE * DEEP sums fill the registers. */
#define PAIRS (WIDE * LANES)
#define KEYS 64                       /* Keys between two rescalings of the sums. */
#define HIDDEN -1e30f                 /* Finite, so that a pair with no visible key gives 0 and not NaN. */

typedef struct {
    const char *keys, *values;
    const float *key_scales, *value_scales, *q, *cos, *sin;
    const int64_t *table, *extents;
    float *out, *lse; /* [splits, tokens, H, D] and [splits, tokens, H]. With no `out`, no value is read. */
    int64_t spans, tokens, pairs, capacity, width, span_stride, head_stride, skip, window, splits, split_size, threads;
    double scale;
} Call;

/* The keys from `first` to `stop` of one span and KV head. The span's first query is at position `past`. */
typedef struct {
    const Call *call;
    const int64_t *slots;
    int64_t head, query, past, first, stop, split;
} Task;

static inline void rotate(const Call *call, const float *x, int64_t position, vec *turned) {
    const vec *in = (const vec *)x, *cos = (const vec *)(call->cos + position * D);
    const vec *sin = (const vec *)(call->sin + position * D + HALF);
    UNROLLED(i, VECS / 2) {
        turned[i] = in[i] * cos[i] - in[i + VECS / 2] * sin[i];
        turned[i + VECS / 2] = in[i + VECS / 2] * cos[i] + in[i] * sin[i];
    }
}

static inline int64_t token_at(const Task *task, int64_t key) {
    uint64_t place = key + task->call->skip;
    return (task->head * task->call->capacity + task->slots[place / S]) * S + place % S;
}

static inline void prefetch(const char *plane, int64_t token) {
    UNROLLED(line, D * BYTES / 64) __builtin_prefetch(plane + token * D * BYTES + 64 * line);
}

/* A stored vector as floats: where it lies if it is that already, or else in `room`. */
static inline const float *decode(const char *plane, const float *scales, int64_t token, float *restrict room) {
    const char *x = plane + token * D * BYTES;
    if (BYTES == 4) return (const float *)x;
    EACH(d, D) {
        union { uint32_t bits; float value; } widened = {BYTES == 2 ? (uint32_t)((const uint16_t *)x)[d] << 16 : 0};
        room[d] = BYTES == 2 ? widened.value : ((const int8_t *)x)[d] * scales[token];
    }
    return room;
}

static inline int64_t pair_index(const Task *task, int64_t pair) {
    return ((task->query + pair / GROUP) * G + task->head) * GROUP + pair % GROUP;
}

static inline void load_query(const Task *task, int64_t pair, vec *q) {
    rotate(task->call, task->call->q + pair_index(task, pair) * D, task->past + pair / GROUP, q);
    EACH(i, VECS) q[i] *= (float)task->call->scale;
}

static inline void store(const Task *task, int64_t pair, float peak, float total, const float *sums, int stride) {
    int64_t index = task->split * task->call->tokens * G * GROUP + pair_index(task, pair);
    total += 1e-30f;
    task->call->lse[index] = peak + logf(total);
    if (task->call->out) EACH(d, D) task->call->out[index * D + d] = sums[d * stride] / total;
}

/* One query. Reading the pages is the cost, so the lanes run along the channels. */
static void attend_one(const Task *task) {
    const Call *call = task->call;
    vec q[GROUP][VECS], sums[GROUP][VECS] = {0}, weights[GROUP][KEYS / LANES];
    float peak[GROUP], total[GROUP] = {0}, room[D];
    EACH(h, GROUP) load_query(task, h, q[h]), peak[h] = HIDDEN;
    for (int64_t start = task->first; start < task->stop; start += KEYS) {
        int count = least(KEYS, task->stop - start);
        EACH(h, GROUP) EACH(i, KEYS / LANES) weights[h][i] = splat(2 * HIDDEN);
        EACH(j, count) {
            vec key[VECS];
            int64_t token = token_at(task, start + j);
            if (call->out) prefetch(call->values, token);
            rotate(call, decode(call->keys, call->key_scales, token, room), start + j, key);
            UNROLLED(h, GROUP) {
                vec product = q[h][0] * key[0];
                UNROLLED(i, VECS - 1) product += q[h][i + 1] * key[i + 1];
                ((float *)weights[h])[j] = sum_of(product);
            }
        }
        EACH(h, GROUP) {
            vec top = splat(peak[h]), added = {0};
            EACH(i, KEYS / LANES) top = larger(weights[h][i], top);
            float next = top[0];
            EACH(lane, LANES) next = top[lane] > next ? top[lane] : next;
            EACH(i, KEYS / LANES) added += weights[h][i] = exponential(weights[h][i] - next);
            vec fade = exponential(splat(peak[h] - next));
            EACH(i, VECS) sums[h][i] *= fade;
            peak[h] = next, total[h] = total[h] * fade[0] + sum_of(added);
        }
        if (call->out) EACH(j, count) {
            const vec *value = (const vec *)decode(call->values, call->value_scales, token_at(task, start + j), room);
            prefetch(call->keys, token_at(task, least(start + KEYS + j, task->stop - 1)));
            UNROLLED(h, GROUP) UNROLLED(i, VECS) sums[h][i] += ((float *)weights[h])[j] * value[i];
        }
    }
    EACH(h, GROUP) store(task, h, peak[h], total[h], (float *)sums[h], 1);
}

/* The pairs from `from` to `to`. Arithmetic is the cost, so each lane is a pair, and nothing is summed across lanes. */
static void attend_many(const Task *task, int64_t from, int64_t to) {
    const Call *call = task->call;
    vec q[D][WIDE], sums[D][WIDE] = {0}, weights[KEYS][WIDE], peak[WIDE], total[WIDE] = {0}, keys[DEEP][VECS];
    ivec position[WIDE];
    float room[KEYS + 1][D];
    EACH(p, PAIRS) {
        int64_t pair = least(from + p, to - 1);
        load_query(task, pair, keys[0]);
        EACH(d, D) ((float *)q[d])[p] = ((float *)keys[0])[d];
        position[p / LANES][p % LANES] = task->past + pair / GROUP, ((float *)peak)[p] = HIDDEN;
    }
    for (int64_t start = task->first; start < task->stop; start += KEYS) {
        int count = least(KEYS, task->stop - start);
        const float *values[KEYS];
        for (int j = 0; j < count; j += DEEP) {
            vec z[DEEP][WIDE] = {0};
            EACH(i, DEEP) {
                int64_t key = least(start + j + i, task->stop - 1), token = token_at(task, key);
                prefetch(call->values, token);
                values[j + i] = decode(call->values, call->value_scales, token, room[j + i]);
                prefetch(call->keys, token_at(task, least(key + DEEP, task->stop - 1)));
                rotate(call, decode(call->keys, call->key_scales, token, room[KEYS]), key, keys[i]);
            }
            EACH(d, D) UNROLLED(i, DEEP) UNROLLED(w, WIDE) z[i][w] += ((float *)keys[i])[d] * q[d][w];
            UNROLLED(i, DEEP) UNROLLED(w, WIDE) weights[j + i][w] = z[i][w];
        }
        if (start + count > position[0][0] || position[WIDE - 1][LANES - 1] - start >= call->window)
            EACH(j, count) EACH(w, WIDE) {
                ivec distance = position[w] - (int32_t)(start + j);
                ivec is_visible = (distance >= 0) & (distance < (int32_t)call->window);
                weights[j][w] = choose(is_visible, weights[j][w], splat(2 * HIDDEN));
            }
        vec fade[WIDE];
        EACH(w, WIDE) {
            vec next = peak[w], added = {0};
            EACH(j, count) next = larger(weights[j][w], next);
            EACH(j, count) added += weights[j][w] = exponential(weights[j][w] - next);
            fade[w] = exponential(peak[w] - next), peak[w] = next, total[w] = total[w] * fade[w] + added;
        }
        if (call->out) for (int d = 0; d < D; d += DEEP) {
            vec mixed[DEEP][WIDE] = {0};
            EACH(j, count) UNROLLED(i, DEEP) UNROLLED(w, WIDE) mixed[i][w] += values[j][d + i] * weights[j][w];
            UNROLLED(i, DEEP) UNROLLED(w, WIDE) sums[d + i][w] = sums[d + i][w] * fade[w] + mixed[i][w];
        }
    }
    EACH(p, to - from) store(task, from + p, ((float *)peak)[p], ((float *)total)[p], (float *)sums + p, PAIRS);
}

/* Whether every span's queries, and the pages that it names, lie inside their tensors. */
static int fits(const Call *call) {
    for (int64_t span = 0; span < call->spans; span++) {
        const int64_t *extent = call->extents + 3 * span, pages = (call->skip + extent[2] + S - 1) / S;
        if (extent[0] < 0 || extent[0] + extent[1] > call->tokens || extent[1] > extent[2]) return 0;
        if (pages > call->width || extent[2] > call->splits * call->split_size) return 0;
        EACH(head, call->head_stride ? G : 1) EACH(page, pages) {
            int64_t slot = call->table[span * call->span_stride + head * call->head_stride + page];
            if (slot < 0 || slot >= call->capacity) return 0;
        }
    }
    return 1;
}

int run(const Call *call) {
    if (!fits(call)) return 1;
    int64_t tiles = (call->pairs + PAIRS - 1) / PAIRS, parts = tiles * call->splits;
#pragma omp parallel for schedule(dynamic) num_threads(call->threads)
    for (int64_t i = 0; i < call->spans * G * parts; i++) {
        int64_t span = i / parts / G, head = i / parts % G, split = i % call->splits;
        const int64_t *extent = call->extents + 3 * span, *slots = call->table + span * call->span_stride;
        int64_t from = i % parts / call->splits * PAIRS, to = least(from + PAIRS, extent[1] * GROUP);
        if (from >= to) continue;
        Task task = {call, slots + head * call->head_stride, head, extent[0], extent[2] - extent[1], .split = split};
        task.first = -least(-split * call->split_size, call->window - 1 - task.past - from / GROUP);
        task.stop = least((split + 1) * call->split_size, task.past + (to - 1) / GROUP + 1);
        if (extent[1] == 1 && GROUP <= PAIRS) attend_one(&task);
        else attend_many(&task, from, to);
    }
    return 0;
}
