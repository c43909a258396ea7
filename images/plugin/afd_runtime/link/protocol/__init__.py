"""What both ends of a link must agree on: messages, framing, the handshake, limits and rows."""
