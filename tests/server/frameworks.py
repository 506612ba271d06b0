"""The first examples of each client in `examples.py`, against trained Granite, which must be downloaded already.

    python -m tests.server.frameworks PYTHON NAME... [--record]

PYTHON is an interpreter that has those clients. --record renews their requests in requests.jsonl, which
test_clients.py sends again.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

from tests.server.helpers import load, serving
from tests.server.isolated import leave_the_network, run_bare
from tests.server.test_trained import GRANITE
from warpsmith.server import Defaults, handler

RECORD = Path(__file__).with_name("requests.jsonl")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=lambda path: Path(path).absolute())
    parser.add_argument("names", nargs="+")
    parser.add_argument("--record", action="store_true")
    given = parser.parse_args()
    leave_the_network(__spec__.name)
    sent, failed, read_body = {}, [], handler.read_body

    async def recording(http):
        raw = await read_body(http)
        body = json.loads(raw)
        shape = name, http.url.path, *body, len(body.get("messages") or body.get("input") or ())
        if body.get("thread", {}).get("type") != "continue":  # which gets a 404, and is sent again whole
            sent.setdefault(shape, {"client": name, "route": http.url.path, "body": body})
        return raw

    defaults = Defaults({"temperature": 0, "max_tokens": 200})
    with serving(load(GRANITE, 2048), defaults=defaults) as server, mock.patch.object(handler, "read_body", recording):
        variables = {"OPENAI_BASE_URL": f"{server.url}/v1", "ANTHROPIC_BASE_URL": server.url}
        variables |= {"OPENAI_API_KEY": "none", "ANTHROPIC_API_KEY": "none"}
        for name in given.names:
            with tempfile.TemporaryDirectory() as folder:
                ran = run_bare([given.python, "-P", RECORD.with_name("examples.py"), name], Path(folder), variables)
            print(f"{name}: {ran.stderr[-3000:] if ran.returncode else 'passed'}", flush=True)
            failed += [name] * bool(ran.returncode)
    if given.record:
        kept = [line for line in RECORD.read_text().splitlines() if json.loads(line)["client"] not in given.names]
        RECORD.write_text("".join(f"{line}\n" for line in [*kept, *map(json.dumps, sent.values())]))
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
