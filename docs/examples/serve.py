"""Reads the skills of a store as an agent should, and prints their digest.

python serve.py TARGET [--storage-option=KEY=VALUE]...
"""

import argparse
import asyncio
import json

import saga_overlay as so


async def main(target, options):
    async with so.open_store(target, storage_options=options, read_only=True) as store:
        files = await store.snapshot("skills")
    print(await so.overlay_digest({p.removeprefix("skills/"): data for p, data in files.items()}))


def option(pair):
    key, _, value = pair.partition("=")
    is_json = value in ("true", "false", "null") or value.startswith(("{", "["))
    return key, json.loads(value) if is_json else value


parser = argparse.ArgumentParser()
parser.add_argument("target")
parser.add_argument("--storage-option", type=option, action="append", default=[])
args = parser.parse_args()
asyncio.run(main(args.target, dict(args.storage_option)))
