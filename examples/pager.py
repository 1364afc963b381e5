"""Says when a resource needs someone, and when it no longer does. It needs `pip install nats-py` and NATS_URL."""

import asyncio
import json
import os

import nats

paged = {}


def judge(status):
    """Put your pager's calls in place of the two prints."""
    name = "{kind} {scope} {name}".format(**status)
    if status["state"] in ("stalled", "rejected"):
        if paged.get(name) != status["reason"]:
            paged[name] = status["reason"]
            print(f"PAGE {name}: {status['reason']}: {status['message']}\n  fix: {status['hint']}", flush=True)
    # `reconciling` settles nothing: a retry may well end in the same fault.
    elif status["state"] in ("ready", "deleted") and paged.pop(name, None):
        print(f"RESOLVED {name}", flush=True)


async def main():
    inbox = asyncio.Queue()

    async def catch_up():
        await inbox.put(None)

    nc = await nats.connect(os.environ["NATS_URL"], reconnected_cb=catch_up, max_reconnect_attempts=-1)
    await nc.subscribe("pillion.status.>", cb=inbox.put)
    await catch_up()
    while True:
        if message := await inbox.get():
            judge(json.loads(message.data))
            continue
        # A subject carries only changes, and none from while we were away. The bucket has the present.
        bucket = await nc.jetstream().key_value("pillion_status")
        watcher = await bucket.watchall(ignore_deletes=True)
        while entry := await watcher.updates(timeout=30):
            judge(json.loads(entry.value))
        await watcher.stop()


asyncio.run(main())
