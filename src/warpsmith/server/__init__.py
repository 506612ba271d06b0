"""The HTTP server.

`wire` turns each API's body into one `Request`, and an answer's pieces back into that API's reply. `dialects` knows how
each family writes tool calls and reasoning. The engine has a thread to itself, in `worker`, and deals only in tokens.
"""

from warpsmith.server.service import Service, bind

__all__ = ["Service", "bind"]
