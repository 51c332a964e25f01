"""Batched generation and scoring: one running batch under the searcher, the chat and the server."""
