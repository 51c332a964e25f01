/* Each token's choice of blocks, on a CPU. Its twin is choice.py, which says what is computed.
   It is compiled for one geometry, by defining G, GROUP, S, D, BYTES, and the BITS of the compact index or 0. */

#include "heads.h"

#define TOKENS 16     /* At once. It bounds the memory of their scores. */
#define ESTIMATED 128 /* Blocks in one thread's share of the estimates... */
#define MEASURED 16   /* ...and of the exact masses. */
#define PADDED ((S + LANES - 1) / LANES * LANES)

typedef struct { int64_t row, count, takes, watched; } Token; /* See Blocks in pages.py. */

typedef struct {
    const char *keys;
    const float *scales;  /* Of int8 keys. */
    const uint16_t *low, *step; /* Of the compact index. */
    const char *means, *variances;
    const float *q, *cos, *sin, *near; /* The angles are those of the one far position. */
    const float *earlier;
    const int64_t *slots;
    const Token *tokens;
    int64_t *taken;
    float *scores;
    int64_t num_tokens, rows, width, capacity, moments_capacity;
    int64_t shortlist, most_taken, most_watched, most_passed, threads;
    double scale;
} Call;

/* One token and KV head. `ranks` are its candidates: a score's leading bits, and below them the block's number. */
typedef struct {
    vec q[GROUP][VECS];
    const Token *token;
    const int64_t *slots;
    const float *near, *earlier;
    int64_t *ranks, *passed;
    float (*masses)[GROUP];
    int64_t head, candidates, measured;
} Task;

/* As rank_key does, with 8 bits. */
static inline int64_t rank_of(float score, int64_t block) {
    union { float value; int32_t bits; } size = {fabsf(score)};
    return (int64_t)(score < 0 ? -(size.bits >> 16) : size.bits >> 16) * (1LL << 32) + block;
}

static inline int64_t block_of(int64_t rank) { return rank & 0xffffffff; }
static inline int64_t page_of(const Task *task, int64_t block, int64_t capacity) {
    return task->head * capacity + (task->slots[block] < 0 ? 0 : task->slots[block]);
}

/* Moves the `best` largest of these distinct numbers to the front. Its inner loop has no branch to mispredict. */
static void select_best(int64_t *ranks, int64_t count, int64_t best) {
    for (int64_t low = 0, high = count; low < best && best < high;) {
        int64_t middle = low + (high - low) / 2, pivot = ranks[middle], edge = low;
        ranks[middle] = ranks[high - 1];
        for (int64_t i = low; i < high - 1; i++) {
            int64_t rank = ranks[i];
            ranks[i] = ranks[edge], ranks[edge] = rank, edge += rank > pivot;
        }
        ranks[high - 1] = ranks[edge], ranks[edge] = pivot;
        if (edge < best) low = edge + 1;
        else high = edge;
    }
}

static void estimate(const Call *call, Task *task, int64_t first, int64_t stop) {
    vec squares[GROUP][VECS];
    EACH(h, GROUP) EACH(i, VECS) squares[h][i] = task->q[h][i] * task->q[h][i] * (2 * logf(S));
    for (int64_t block = first; block < stop; block += 4) {
        vec means[GROUP][4], variances[GROUP][4];
        EACH(k, 4) {
            int64_t at = page_of(task, least(block + k, stop - 1), call->moments_capacity) * D * 2;
            int64_t ahead = page_of(task, least(block + k + 16, stop - 1), call->moments_capacity) * D * 2;
            UNROLLED(line, D / 32) {
                __builtin_prefetch(call->means + ahead + 64 * line);
                __builtin_prefetch(call->variances + ahead + 64 * line);
            }
            vec mean[GROUP] = {0}, variance[GROUP] = {0};
            UNROLLED(i, VECS) UNROLLED(h, GROUP) {
                mean[h] += task->q[h][i] * widened(call->means + at, i);
                variance[h] += squares[h][i] * widened(call->variances + at, i);
            }
            UNROLLED(h, GROUP) means[h][k] = mean[h], variances[h][k] = variance[h];
        }
        quad best = {HIDDEN, HIDDEN, HIDDEN, HIDDEN};
        UNROLLED(h, GROUP) {
            quad mean = sums_of(means[h]), variance = sums_of(variances[h]);
            EACH(k, 4) {
                float logit = mean[k] + sqrtf(variance[k]) - task->near[h];
                best[k] = logit > best[k] ? logit : best[k];
            }
        }
        EACH(k, least(4, stop - block)) task->ranks[block + k] = rank_of(best[k], block + k);
    }
}

/* The blocks that earlier layers scored best come before all others. */
static void pass_up(const Call *call, Task *task) {
    int64_t count = 0;
    EACH(block, task->token->count) {
        task->passed[count] = rank_of(task->earlier[block], block);
        count += task->earlier[block] > 0 && task->slots[block] >= 0;
    }
    select_best(task->passed, count, call->most_passed);
    EACH(n, least(count, call->most_passed)) {
        int64_t block = block_of(task->passed[n]);
        task->ranks[block] = rank_of(-HIDDEN, block);
    }
}

/* The candidates become the shortlist, and the watched blocks follow it. */
static void make_shortlist(const Call *call, Task *task) {
    const Token *token = task->token;
    if (token->count > call->shortlist) pass_up(call, task);
    int64_t count = 0;
    EACH(block, token->count) {
        int64_t rank = token->count > call->shortlist ? task->ranks[block] : block;
        if (task->slots[block] >= 0) task->ranks[count++] = rank;
    }
    select_best(task->ranks, count, call->shortlist);
    count = task->candidates = least(count, call->shortlist);
    for (int64_t block = token->count; block < token->watched; block++)
        if (task->slots[block] >= 0) task->ranks[count++] = block;
    task->measured = count;
}

static inline float from_half(uint16_t half) {
    union { uint32_t bits; float value; } wide = {(uint32_t)(half & 0x8000) << 16 | (half & 0x7fff) << 13};
    return wide.value * 0x1p112f;
}

/* A page's keys as floats: where they lie if they are that already, or else in `room`. */
static inline const float *keys_in(const Call *call, int64_t page, float (*restrict room)[D]) {
#if BITS
    enum { WIDTH = D * BITS / 8 };
    float low[D], step[D];
    EACH(d, D) low[d] = from_half(call->low[page * D + d]), step[d] = from_half(call->step[page * D + d]);
    EACH(j, S) UNROLLED(part, 8 / BITS) EACH(i, WIDTH) {
        int code = ((const uint8_t *)call->keys)[(page * S + j) * WIDTH + i] >> part * BITS & ((1 << BITS) - 1);
        room[j][part * WIDTH + i] = low[part * WIDTH + i] + code * step[part * WIDTH + i];
    }
#else
    if (BYTES == 4) return (const float *)call->keys + page * S * D;
    EACH(j, S) decode(call->keys, call->scales, page * S + j, room[j]);
#endif
    return room[0];
}

static void measure(const Call *call, Task *task, int64_t first, int64_t stop) {
    float room[S][D];
    for (int64_t n = first; n < stop; n++) {
        const vec *keys = (const vec *)keys_in(call, page_of(task, block_of(task->ranks[n]), call->capacity), room);
        int64_t next = page_of(task, block_of(task->ranks[least(n + 1, stop - 1)]), call->capacity) * S;
        vec logits[GROUP][PADDED / LANES];
        for (int j = 0; j < S; j += 4) {
            vec products[GROUP][4] = {0};
            if (!BITS) UNROLLED(k, 4) prefetch(call->keys, next + least(j + k, S - 1));
            EACH(i, VECS) UNROLLED(k, 4) UNROLLED(h, GROUP)
                products[h][k] += task->q[h][i] * keys[(S % 4 ? least(j + k, S - 1) : j + k) * VECS + i];
            UNROLLED(h, GROUP) ((quad *)logits[h])[j / 4] = sums_of(products[h]);
        }
        EACH(h, GROUP) {
            for (int j = S; j < PADDED; j++) ((float *)logits[h])[j] = HIDDEN;
            vec top = logits[h][0], total = {0};
            EACH(i, PADDED / LANES) top = larger(logits[h][i], top);
            float peak = largest_of(top);
            EACH(i, PADDED / LANES) total += exponential(logits[h][i] - peak);
            task->masses[n][h] = peak + logf(sum_of(total));
        }
    }
}

/* From masses to shares of each head's attention. */
static void normalise(Task *task) {
    EACH(h, GROUP) {
        float peak = task->near[h];
        EACH(n, task->candidates) peak = task->masses[n][h] > peak ? task->masses[n][h] : peak;
        float total = expf(task->near[h] - peak);
        EACH(n, task->measured) task->masses[n][h] = expf(task->masses[n][h] - peak);
        EACH(n, task->candidates) total += task->masses[n][h];
        EACH(n, task->measured) task->masses[n][h] = task->masses[n][h] < total ? task->masses[n][h] / total : 1;
    }
}

static void take(const Call *call, Task *task, int64_t *taken, float *scores) {
    const Token *token = task->token;
    EACH(n, task->measured) {
        float score = 0;
        int64_t block = block_of(task->ranks[n]);
        EACH(h, GROUP) score += task->masses[n][h] * task->masses[n][h];
        task->ranks[n] = rank_of(score, block);
        scores[block] += score;
    }
    int64_t takes = least(token->takes, task->candidates);
    select_best(task->ranks, task->candidates, takes);
    EACH(n, call->most_taken) taken[n] = 0;
    EACH(n, takes) {
        int place = 0; /* In the text's order. */
        EACH(other, takes) place += block_of(task->ranks[other]) < block_of(task->ranks[n]);
        taken[place] = task->slots[block_of(task->ranks[n])];
    }
}

static void begin(const Call *call, Task *task, int64_t token, int64_t head) {
    int64_t pair = (token * G + head) * GROUP;
    task->token = call->tokens + token;
    task->slots = call->slots + task->token->row * call->width;
    task->near = call->near + pair;
    task->earlier = call->earlier + token * call->width;
    task->head = head;
    EACH(h, GROUP) {
        rotate(call->q + (pair + h) * D, call->cos, call->sin, task->q[h]);
        EACH(i, VECS) task->q[h][i] *= (float)call->scale;
    }
}

/* Whether the blocks that every token names lie inside their tensors. */
static int fits(const Call *call) {
    for (int64_t i = 0; i < call->rows * call->width; i++)
        if (call->slots[i] >= least(call->capacity, call->moments_capacity)) return 0;
    for (int64_t i = 0; i < call->num_tokens; i++) {
        Token own = call->tokens[i];
        if (own.row < 0 || own.row >= call->rows || own.count < 0 || own.takes > call->most_taken) return 0;
        if (own.count > call->width || own.watched > least(call->width, own.count + call->most_watched)) return 0;
    }
    return 1;
}

/* Each phase is shared out in small parts, so that a single token occupies every thread. */
static void choose_for(const Call *call, Task *tasks, int64_t first, int64_t tokens, int64_t most_measured) {
    int64_t count = tokens * G, estimates = call->width > call->shortlist ? call->width / ESTIMATED + 1 : 0;
    int64_t masses = most_measured / MEASURED + 1;
#pragma omp for
    for (int64_t i = 0; i < count; i++) begin(call, tasks + i, first + i % tokens, i / tokens);
#pragma omp for schedule(dynamic)
    for (int64_t i = 0; i < count * estimates; i++) {
        Task *task = tasks + i / estimates;
        int64_t start = i % estimates * ESTIMATED, blocks = task->token->count;
        if (blocks > call->shortlist && start < blocks) estimate(call, task, start, least(start + ESTIMATED, blocks));
    }
#pragma omp for
    for (int64_t i = 0; i < count; i++) make_shortlist(call, tasks + i);
#pragma omp for schedule(dynamic)
    for (int64_t i = 0; i < count * masses; i++) {
        Task *task = tasks + i / masses;
        measure(call, task, i % masses * MEASURED, least((i % masses + 1) * MEASURED, task->measured));
    }
#pragma omp for
    for (int64_t i = 0; i < count; i++) normalise(tasks + i);
#pragma omp for
    for (int64_t token = first; token < first + tokens; token++) EACH(head, G) {
        int64_t *taken = call->taken + (token * G + head) * call->most_taken;
        take(call, tasks + head * tokens + token - first, taken, call->scores + token * call->width);
    }
}

int run(const Call *call) {
    if (!fits(call)) return MISFIT;
    int64_t count = least(call->num_tokens, TOKENS) * G;
    int64_t most_measured = least(call->shortlist + call->most_watched, call->width);
    size_t arrays = 2 * call->width * sizeof(int64_t) + most_measured * sizeof(float[GROUP]);
    Task *tasks = malloc(count * (sizeof(Task) + arrays));
    if (!tasks) return NO_MEMORY;
    int64_t *ranks = (int64_t *)(tasks + count);
    float (*masses)[GROUP] = (float (*)[GROUP])(ranks + 2 * count * call->width);
    EACH(i, count) {
        tasks[i].ranks = ranks + 2 * i * call->width;
        tasks[i].passed = tasks[i].ranks + call->width;
        tasks[i].masses = masses + i * most_measured;
    }
#pragma omp parallel num_threads(call->threads)
    for (int64_t first = 0; first < call->num_tokens; first += TOKENS)
        choose_for(call, tasks, first, least(TOKENS, call->num_tokens - first), most_measured);
    free(tasks);
    return 0;
}
