"""JSON exactly as Go writes it.

The API server keeps a ControllerRevision's `data` as the bytes that it was sent, and forbids
changing them. A patch decodes the whole object and encodes it again. So unless those bytes are what
Go would write, every patch is refused, even the garbage collector's when it removes an owner.
"""

import json
from decimal import Decimal

# Go escapes these, so that its JSON is safe inside HTML and JavaScript.
_ESCAPES = {ord(letter): f"\\u{ord(letter):04x}" for letter in "<>&\u2028\u2029"}


def canonical_json(value: object) -> str:
    if isinstance(value, dict):
        pairs = (f"{canonical_json(key)}:{canonical_json(value[key])}" for key in sorted(value))
        return f"{{{','.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(canonical_json, value))}]"
    if isinstance(value, float):
        # Go uses an exponent only outside this range, and pads it with no zero.
        plain = not value or 1e-6 <= abs(value) < 1e21
        return format(Decimal(repr(value)).normalize(), "f" if plain else "e")
    return json.dumps(value, ensure_ascii=False).translate(_ESCAPES)
