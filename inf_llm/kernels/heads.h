/* One head's vectors of D numbers: how they are stored, and how they are rotated. A stored number has BYTES bytes:
   4 for float32, 2 for bfloat16, 1 for int8 with a scale for each token. */

#include <math.h>
#include <stdlib.h>

#define HALF (D / 2)
#define RUN HALF
#include "vectors.h"

#define VECS (D / LANES)
#define HIDDEN -1e30f /* Finite, so that a query with no visible key gives 0 and not NaN. */

enum { MISFIT = 1, NO_MEMORY }; /* What a kernel's `run` may return, besides 0. */

typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

static inline vec widened(const char *bfloat16, int i) {
    return (vec)(__builtin_convertvector(((const halves *)bfloat16)[i], ivec) << 16);
}

/* `cos` and `sin` are the rows of rope.py's tables for one position. */
static inline void rotate(const float *x, const float *cos, const float *sin, vec *turned) {
    const vec *in = (const vec *)x, *cosines = (const vec *)cos, *sines = (const vec *)(sin + HALF);
    UNROLLED(i, VECS / 2) {
        turned[i] = in[i] * cosines[i] - in[i + VECS / 2] * sines[i];
        turned[i + VECS / 2] = in[i + VECS / 2] * cosines[i] + in[i] * sines[i];
    }
}

static inline void prefetch(const char *plane, int64_t token) {
    UNROLLED(line, D * BYTES / 64) __builtin_prefetch(plane + token * D * BYTES + 64 * line);
}

/* A stored vector as floats: where it lies if it is that already, or else in `room`. */
static inline const float *decode(const char *plane, const float *scales, int64_t token, float *restrict room) {
    const char *x = plane + token * D * BYTES;
    if (BYTES == 4) return (const float *)x;
    if (BYTES == 2) UNROLLED(i, VECS) ((vec *)room)[i] = widened(x, i);
    else EACH(d, D) room[d] = ((const int8_t *)x)[d] * scales[token];
    return room;
}
