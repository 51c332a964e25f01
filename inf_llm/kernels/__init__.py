"""Tensor routines. Each fused kernel, in Triton or in C, has a torch twin with the same signature.

Shapes: B rows, E spans, H query heads, G KV heads, L queries, T keys, D head size, P pages, N blocks, S block size.
"""
