"""The HTTP server.

`protocols` turns each API's body into one `Request`, and an answer's pieces back into that API's reply. `prepare`
and `handler` pass both through `warpsmith.chat`. The engine has a thread to itself, in `worker`, and deals only in
tokens.
"""

from warpsmith.server.prepare import Defaults
from warpsmith.server.service import Service, bind

__all__ = ["Defaults", "Service", "bind"]
