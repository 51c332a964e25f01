/* Tokens times a matrix of integers. Its twin is quantized.py, which says how they are packed. BITS is defined when it
   is compiled. A group's integer sum is exact, and groups are added in order, so no token depends on the others. */
#include <math.h>
#include <stdlib.h>

#if defined(__AVX512VNNI__)
#define RUN 16
#elif defined(__AVX2__)
#define RUN 8
#else
#define RUN 4
#endif
#include "vectors.h"

#define GROUP 64
#define TILE 16
#define VECS (TILE / LANES)
#define TOKENS (LANES == 16 ? 8 : 4) /* Multiplied together. */
#define HALF_LINES 8                 /* They hold half of a group's inputs. */
#define AHEAD 2048                   /* Bytes fetched before they are needed. */

typedef int32_t bytes __attribute__((vector_size(4 * LANES), aligned(4), may_alias)); /* Four in each lane. */
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

/* `dot` adds the products of each lane's four weights and four inputs. `settled` turns up to HALF_LINES of those into
   int32. Where weights must have no sign, RAISED is added to each. */
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#include <immintrin.h>
#define RAISED (BITS == 8 ? 128 : 0)
static inline ivec dot(ivec sums, ivec weights, ivec x) {
    if (RAISED) weights ^= (int32_t)0x80808080;
#if LANES == 16
    return (ivec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)x);
#else
    return (ivec)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)weights, (__m256i)x);
#endif
}
static inline ivec settled(ivec sums) { return sums; }

#elif defined(__AVX2__)
#include <immintrin.h>
#define RAISED 0
static inline ivec paired(__m256i shorts) { return (ivec)_mm256_madd_epi16(shorts, _mm256_set1_epi16(1)); }
static inline ivec dot(ivec sums, ivec weights, ivec x) {
    __m256i w = (__m256i)weights;
    if (BITS == 4) return (ivec)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16(w, (__m256i)x));
    /* Raised weights would overflow 16 bits, so their signs move to the inputs. */
    return sums + paired(_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8((__m256i)x, w)));
}
static inline ivec settled(ivec sums) { return BITS == 4 ? paired((__m256i)sums) : sums; }

#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#define RAISED 0
static inline ivec dot(ivec sums, ivec weights, ivec x) {
    return (ivec)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)x);
}
static inline ivec settled(ivec sums) { return sums; }

#else
#define RAISED 0
typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
static inline ivec dot(ivec sums, ivec weights, ivec x) {
    shorts a = (shorts)weights, b = (shorts)x;
    ivec pairs = (ivec)((a >> 8) * (b >> 8) + (a << 8 >> 8) * (b << 8 >> 8));
    return sums + (pairs >> 16) + (pairs << 16 >> 16);
}
static inline ivec settled(ivec sums) { return sums; }
#endif

typedef struct {
    const float *x; /* [tokens, groups * GROUP] */
    const int8_t *integers;
    const uint16_t *factors;
    float *out; /* [tokens, tiles * TILE] */
    int64_t tokens, groups, tiles, threads;
} Call;

/* One group of a token. `total` is the sum of its rounded numbers, and `start` undoes the raising. */
typedef struct {
    union { int8_t each[GROUP]; int32_t fours[GROUP / 4]; };
    float scale, total;
    int32_t start;
} Rounded;

static void round_group(const float *x, Rounded *restrict group) {
    vec sizes = splat(1e-30f), poison = splat(0); /* NaN must reach the result, and no comparison keeps it. */
    UNROLLED(i, GROUP / LANES) {
        vec own = ((const vec *)x)[i];
        sizes = larger(sizes, larger(own, -own));
        poison += own * 0;
    }
    float scale = largest_of(sizes) / 127 + sum_of(poison), inverse = 1 / scale;
    ivec sums = {0};
    UNROLLED(i, GROUP / LANES) {
        vec scaled = ((const vec *)x)[i] * inverse;
        __asm__("" : "+m"(scaled)); /* Fused with the addition, it would round otherwise than the twin. */
        ivec own = (ivec)(scaled + 12582912.f) - (ivec)splat(12582912.f);
        EACH(lane, LANES) group->each[i * LANES + lane] = own[lane];
        sums += own;
    }
    int32_t sum = 0;
    EACH(lane, LANES) sum += sums[lane];
    group->scale = scale;
    group->total = scale * sum;
    group->start = -RAISED * sum;
}

static inline vec widened(const uint16_t *bfloat16, int i) {
    return (vec)(__builtin_convertvector(((const halves *)bfloat16)[i], ivec) << 16);
}

static inline ivec weights_at(const int8_t *group, int half, int line, int i) {
    if (BITS == 8) return ((const bytes *)group)[(half * HALF_LINES + line) * VECS + i];
    return ((const bytes *)group)[line * VECS + i] >> 4 * half & 0x0f0f0f0f;
}

static inline __attribute__((always_inline)) void multiply(
    const Call *call, const Rounded *rounded, int64_t tile, int64_t token, int count
) {
    vec out[TOKENS][VECS] = {0};
    for (int64_t g = 0; g < call->groups; g++) {
        const int8_t *weights = call->integers + (tile * call->groups + g) * TILE * GROUP * BITS / 8;
        const uint16_t *factors = call->factors + (tile * call->groups + g) * TILE * 8 / BITS;
        const Rounded *x = rounded + g * call->tokens + token;
        if (!token) UNROLLED(line, 2 * BITS) __builtin_prefetch(weights + AHEAD + 64 * line);
        ivec sums[TOKENS][VECS];
        UNROLLED(t, count) UNROLLED(i, VECS) sums[t][i] = (ivec){0} + (RAISED ? x[t].start : 0);
        UNROLLED(half, 2) {
            ivec part[TOKENS][VECS] = {0};
            _Pragma("GCC unroll 1") EACH(line, HALF_LINES) UNROLLED(i, VECS) {
                ivec own = weights_at(weights, half, line, i);
                UNROLLED(t, count) part[t][i] = dot(part[t][i], own, (ivec){0} + x[t].fours[half * HALF_LINES + line]);
            }
            UNROLLED(t, count) UNROLLED(i, VECS) sums[t][i] += settled(part[t][i]);
        }
        UNROLLED(t, count) UNROLLED(i, VECS) {
            out[t][i] += __builtin_convertvector(sums[t][i], vec) * (widened(factors, i) * x[t].scale);
            if (BITS == 4) out[t][i] += widened(factors + TILE, i) * x[t].total;
        }
    }
    UNROLLED(t, count) UNROLLED(i, VECS) ((vec *)call->out)[((token + t) * call->tiles + tile) * VECS + i] = out[t][i];
}

/* Gives 2 if there is no memory. */
int run(const Call *call) {
    int64_t tokens = call->tokens, groups = call->groups;
    Rounded *rounded = malloc(tokens * groups * sizeof(Rounded)); /* [groups, tokens] */
    if (!rounded) return 2;
#pragma omp parallel num_threads(call->threads)
    {
#pragma omp for
        for (int64_t at = 0; at < tokens * groups; at++)
            round_group(call->x + at * GROUP, rounded + at % groups * tokens + at / groups);
#pragma omp for schedule(guided)
        for (int64_t tile = 0; tile < call->tiles; tile++) {
            int64_t token = 0;
            for (; token + TOKENS <= tokens; token += TOKENS) multiply(call, rounded, tile, token, TOKENS);
            for (; token + 2 <= tokens; token += 2) multiply(call, rounded, tile, token, 2);
            if (token < tokens) multiply(call, rounded, tile, token, 1);
        }
    }
    free(rounded);
    return 0;
}
