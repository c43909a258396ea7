"""Links between attention ranks and shards. Nothing here knows vLLM, a model or a connector.

`protocol` is what both ends say. `client` is how attention finds shards and chooses among them,
and `server` is how a shard admits and limits its clients.
"""
