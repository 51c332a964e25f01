/* A linear layer for a few tokens. Its twin is torch's linear. */

#include "products.h"

int run(const Product *call) {
    if (call->inputs % 16 || call->outputs % 4) return 1;
    product(call);
    return 0;
}
