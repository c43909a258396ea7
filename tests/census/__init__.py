"""Compares every MoE architecture in vLLM's registry, split, with the same model unsplit.

`make census` runs it, and writes the table of docs/models.md. Start at `cases.py`.
"""
