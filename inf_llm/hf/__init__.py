"""Everything that depends on how transformers works, in every version that we support."""
