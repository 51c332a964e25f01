/* All of a Llama's layer but attention, for a few tokens. Its twin is the model's own layer. */

#include <math.h>

#include "products.h"

typedef struct {
    const float *weight, *bias; /* There may be no bias. */
    int64_t outputs, inputs;
} Linear;

typedef struct {
    const float *weight;
    double epsilon;
} Norm;

typedef struct {
    Norm first, second;
    Linear q, k, v, o, gate, up, down;
    const float *x, *attended; /* With nothing attended yet, the call is for the half before attention. */
    float *outs[3], *scratch;  /* The first half gives q, k and v; the second, one output. */
    int64_t tokens, threads;
} Call;

static void apply(const Call *call, Linear layer, const float *x, float *out) {
    product(&(Product){x, layer.weight, out, call->tokens, layer.inputs, layer.outputs, call->threads});
    if (layer.bias) EACH(t, call->tokens) EACH(i, layer.outputs) out[t * layer.outputs + i] += layer.bias[i];
}

static void normalise(const Call *call, Norm norm, const float *x, float *out) {
    int64_t width = call->q.inputs;
    for (int64_t t = 0; t < call->tokens; t++, x += width, out += width) {
        double squares = 0;
        EACH(i, width) squares += x[i] * x[i];
        float scale = 1 / sqrt(squares / width + norm.epsilon);
        EACH(i, width) out[i] = norm.weight[i] * (x[i] * scale);
    }
}

static vec silu(vec x) {
    vec small = exponential(-larger(x, -x));
    return x * choose(x < 0, small, splat(1)) / (1 + small);
}

static void before_attention(const Call *call) {
    float *normed = call->scratch;
    normalise(call, call->first, call->x, normed);
    apply(call, call->q, normed, call->outs[0]);
    apply(call, call->k, normed, call->outs[1]);
    apply(call, call->v, normed, call->outs[2]);
}

static void after_attention(const Call *call) {
    int64_t size = call->tokens * call->q.inputs, inner_size = call->tokens * call->gate.outputs;
    float *out = call->outs[0], *branch = call->scratch, *gate = branch + size, *up = gate + inner_size;
    apply(call, call->o, call->attended, out);
    EACH(i, size) out[i] += call->x[i];

    normalise(call, call->second, out, branch);
    apply(call, call->gate, branch, gate);
    apply(call, call->up, branch, up);
    for (int64_t i = 0; i < inner_size; i += LANES) *(vec *)(up + i) *= silu(*(vec *)(gate + i));
    apply(call, call->down, up, branch);
    EACH(i, size) out[i] += branch[i];
}

int run(const Call *call) {
    (call->attended ? after_attention : before_attention)(call);
    return 0;
}
