/* Runs one Call of the kernel that it is linked with, so that an emulator can. See tests/emulation.py. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

int run(const void *call);

static int64_t number(void) {
    int64_t x;
    if (!fread(&x, sizeof x, 1, stdin)) exit(9);
    return x;
}

int main(void) {
    int64_t count = number(), sizes[count];
    char *buffers[count]; /* The first is the Call. */
    for (int i = 0; i < count; i++) {
        buffers[i] = malloc((sizes[i] = number()) + 1);
        if (fread(buffers[i], 1, sizes[i], stdin) != (size_t)sizes[i]) return 9;
    }
    for (int64_t pointers = number(); pointers; pointers--) {
        int64_t field = number(), buffer = number(), offset = number();
        ((char **)buffers[0])[field] = buffers[buffer] + offset;
    }
    int status = run(buffers[0]);
    for (int i = 1; i < count; i++) fwrite(buffers[i], 1, sizes[i], stdout);
    return status;
}
