"""Everything that depends on vLLM's insides. No other package imports vLLM.

Start at `names.py`, the table of what we import, and `patching.py`, which makes each patch check
what it replaces. `releases.py` says which releases are supported. Each other file holds the
patches or private attributes of one part of vLLM. Porting to a new release changes only this
package, unless a CPU kernel is missing.
"""
