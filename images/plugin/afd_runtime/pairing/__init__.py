"""Pairs a decode server with its pool's prefill servers, as middleware of vLLM's HTTP server.

A decode server sends each request to a prefill server for one token. The answer says where the
prompt's KV cache lies, and vLLM's NixlConnector fetches it from there. Start with `decode.py`.
Nothing here depends on the split, so either side may be unsplit.
"""
