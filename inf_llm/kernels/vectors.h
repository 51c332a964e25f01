/* Vectors of LANES floats: the widest that the processor has and that divide a RUN of adjacent numbers. */

#include <stdint.h>

#if defined(__AVX512F__) && RUN % 16 == 0
#define LANES 16
#elif defined(__AVX__) && RUN % 8 == 0
#define LANES 8
#else
#define LANES 4
#endif
#define EACH(i, n) for (int i = 0; i < (n); i++)
#define UNROLLED(i, n) _Pragma("GCC unroll 32") EACH(i, n)

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef float quad __attribute__((vector_size(16)));

static inline vec splat(float x) { return x - (vec){0}; }
static inline vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
static inline vec larger(vec a, vec b) { return choose(a > b, a, b); }
static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static inline float sum_of(vec x) {
    union { vec whole; quad parts[LANES / 4]; } split = {x};
    quad sum = split.parts[0];
    UNROLLED(i, LANES / 4 - 1) sum += split.parts[i + 1];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

/* For x <= 0: 2^n times a Taylor series of the remainder. It is 0 below -60, which keeps subnormal numbers away. */
static inline vec exponential(vec x) {
    static const float terms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
    vec shifted = x * 1.44269504f + 12582912.f, n = shifted - 12582912.f; /* Adding 1.5 * 2^23 rounds. */
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f, series = splat(1.f / 5040);
    UNROLLED(i, 7) series = series * r + terms[i];
    return choose(x < -60.f, splat(0), series * (vec)(((ivec)shifted << 23) + (127 << 23)));
}
