"""Talking to Kubernetes: the API client, the cache of its objects, a work queue and a Lease."""
