/* Products of 8-bit integers for one token, at the speed of memory. Its twin is torch._int_mm.

INPUTS is defined when it is compiled. */

#include <stdint.h>

#define ROWS 4 /* Of the weights, read side by side. */

typedef struct {
    const int8_t *x, *weight; /* [inputs] and [outputs, inputs] */
    int32_t *out;
    int64_t inputs, outputs, threads;
} Call;

/* A processor multiplies bytes quickly only if one of the two has no sign. */
static inline uint8_t plus_128(int8_t weight) { return weight ^ 0x80; }

/* `outputs` must be a multiple of ROWS, and `inputs` few enough for a sum to fit 32 bits. */
int run(const Call *call) {
    if (call->inputs != INPUTS || INPUTS > 65536 || call->outputs % ROWS) return 1;
    const int8_t *x = call->x;
    int64_t share = call->outputs / ROWS; /* Rows this far apart make long streams, which are fetched ahead. */
    int32_t added = 0;
    for (int i = 0; i < INPUTS; i++) added += 128 * x[i];
#pragma omp parallel for num_threads(call->threads)
    for (int64_t row = 0; row < share; row++) {
        const int8_t *weight = call->weight + row * INPUTS;
        int32_t first = 0, second = 0, third = 0, fourth = 0;
        for (int64_t i = 0; i < INPUTS; i++) {
            first += x[i] * plus_128(weight[i]);
            second += x[i] * plus_128(weight[share * INPUTS + i]);
            third += x[i] * plus_128(weight[2 * share * INPUTS + i]);
            fourth += x[i] * plus_128(weight[3 * share * INPUTS + i]);
        }
        call->out[row] = first - added;
        call->out[share + row] = second - added;
        call->out[2 * share + row] = third - added;
        call->out[3 * share + row] = fourth - added;
    }
    return 0;
}
