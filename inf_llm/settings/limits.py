"""Sizes that no setting changes."""

CHUNK_SIZE = 1024  # Tokens in one pass, by default.
MAX_TOKENS = 2**25  # Of a row that is searched.
MAX_HEADS = 6  # That a search uses.
TEXT_BYTES = 20  # About what a token's id, text and words take.
_KEY_BYTES = 900  # For a token, of the heads that a search uses.


def max_kv_heads(head_dim: int) -> int:
    return min(max(_KEY_BYTES // (head_dim + 2), 1), MAX_HEADS)
