"""Tellers who append to one log and move money between a few accounts."""

import functools
import os
import random

import anyio

import saga_overlay as so

ACCOUNTS = [f"accounts/{n}" for n in range(5)]


async def transfer(tx, source, target, note):
    await tx.write(source, str(int(await tx.read(source)) - 7))
    await tx.write(target, str(int(await tx.read(target)) + 7))
    await tx.append("ledger", f"{source} {target} {note}\n")


async def bank(root, process, receipts, *, tasks, rounds, **options):
    async def teller(store, task):
        chance = random.Random(f"{process}.{task}")
        for round in range(rounds):
            note = f"{process}.{task}.{round}"
            async with store.transaction() as tx:
                await tx.append("log", note + "\n")
            os.write(receipts, f"{note}\n".encode())
            source, target = chance.sample(ACCOUNTS, 2)
            await store.run(functools.partial(transfer, source=source, target=target, note=note))

    async with so.open_store(root, **options) as store, anyio.create_task_group() as group:
        for task in range(tasks):
            group.start_soon(teller, store, task)


def audit(files, receipts):
    """Check the books, and return the number of lines in the log."""
    logged = files["log"].split()
    assert len(logged) == len(set(logged))
    assert set(receipts.split()) <= set(logged)
    balances = dict.fromkeys(ACCOUNTS, 1000)
    for line in files["ledger"].decode().splitlines():
        source, target, _ = line.split()
        balances[source] -= 7
        balances[target] += 7
    assert {name: int(files[name]) for name in ACCOUNTS} == balances
    return len(logged)
