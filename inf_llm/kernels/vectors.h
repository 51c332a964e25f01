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
typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));

/* Within each four lanes, take lanes i and j of `a`, and then the same of `b`. */
#define FOUR(at, i, j) at + i, at + j, at + LANES + i, at + LANES + j
#if LANES == 4
#define PLACES(i, j) FOUR(0, i, j)
#elif LANES == 8
#define PLACES(i, j) FOUR(0, i, j), FOUR(4, i, j)
#else
#define PLACES(i, j) FOUR(0, i, j), FOUR(4, i, j), FOUR(8, i, j), FOUR(12, i, j)
#endif
#ifdef __clang__
#define PICK(a, b, i, j) __builtin_shufflevector(a, b, PLACES(i, j))
#else
#define PICK(a, b, i, j) __builtin_shuffle(a, b, (ivec){PLACES(i, j)})
#endif

static inline vec splat(float x) { return x - (vec){0}; }
static inline vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
static inline vec larger(vec a, vec b) { return choose(a > b, a, b); }
static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static inline quad folded(vec x) {
    union { vec whole; quad parts[LANES / 4]; } split = {x};
    quad sum = split.parts[0];
    UNROLLED(i, LANES / 4 - 1) sum += split.parts[i + 1];
    return sum;
}

static inline float sum_of(vec x) {
    quad sum = folded(x);
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

/* The sums of four vectors, for little more than the cost of one. */
static inline quad sums_of(const vec *x) {
    vec first = PICK(x[0], x[1], 0, 1) + PICK(x[0], x[1], 2, 3);
    vec second = PICK(x[2], x[3], 0, 1) + PICK(x[2], x[3], 2, 3);
    return folded(PICK(first, second, 0, 2) + PICK(first, second, 1, 3));
}

static inline float largest_of(vec x) {
    float largest = x[0];
    EACH(lane, LANES) largest = x[lane] > largest ? x[lane] : largest;
    return largest;
}

/* For x <= 0: 2^n times a Taylor series of the remainder. It is 0 below -60, which keeps subnormal numbers away. */
static inline vec exponential(vec x) {
    static const float terms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
    vec shifted = x * 1.44269504f + 12582912.f, n = shifted - 12582912.f; /* Adding 1.5 * 2^23 rounds. */
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f, series = splat(1.f / 5040);
    UNROLLED(i, 7) series = series * r + terms[i];
    return choose(x < -60.f, splat(0), series * (vec)(((ivec)shifted << 23) + (127 << 23)));
}
