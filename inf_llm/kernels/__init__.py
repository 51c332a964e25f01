"""Tensor routines. Each Triton kernel has a torch twin with the same signature, which is the CPU path.

Shapes: B rows, H query heads, G KV heads, L queries, T keys, D head size, P pages, N blocks, S block size.
"""
