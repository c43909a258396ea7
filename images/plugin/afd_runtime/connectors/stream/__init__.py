"""Connectors in which the host sends each call and waits for its answer: tcp, gloo, nccl, hccl.

They differ only in the carrier that moves rows. Each call and answer is announced on the link's
socket, so a carrier never idles in a receive, and a lost peer always shows in the same way.
"""
