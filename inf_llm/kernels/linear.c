/* A linear layer of fp32 weights for a few tokens, which reads each weight once. Its twin is torch's linear. */

#define RUN 16
#include "vectors.h"

#define ROWS (LANES == 16 ? 4 : 2) /* Of the weights: ROWS times 4 tokens' sums fill half of the registers. */
#define AHEAD 4096                 /* Weights fetched before they are needed. */

typedef struct {
    const float *x, *weight; /* [tokens, inputs] and [outputs, inputs] */
    float *out;
    int64_t tokens, inputs, outputs, threads;
} Call;

static inline __attribute__((always_inline)) void multiply(const Call *call, int64_t row, int64_t token, int count) {
    const float *x = call->x + token * call->inputs, *weight = call->weight + row * call->inputs;
    vec sums[4][ROWS] = {0};
    for (int64_t i = 0; i < call->inputs; i += LANES) {
        if (!token) UNROLLED(line, (ROWS * LANES + 15) / 16) __builtin_prefetch(weight + AHEAD + ROWS * i + 16 * line, 0, 2);
        UNROLLED(r, ROWS) UNROLLED(t, count)
            sums[t][r] += *(const vec *)(weight + r * call->inputs + i) * *(const vec *)(x + t * call->inputs + i);
    }
    UNROLLED(t, count) UNROLLED(r, ROWS) call->out[(token + t) * call->outputs + row + r] = sum_of(sums[t][r]);
}

int run(const Call *call) {
    if (call->inputs % 16 || call->outputs % 4) return 1;
#pragma omp parallel for num_threads(call->threads)
    for (int64_t row = 0; row < call->outputs; row += ROWS) {
        int64_t token = 0;
        for (; token + 4 <= call->tokens; token += 4) multiply(call, row, token, 4);
        for (; token < call->tokens; token++) multiply(call, row, token, 1);
    }
    return 0;
}
