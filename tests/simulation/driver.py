"""The driver that the real backend is given: each call is a request over the simulated network."""

import functools
from types import SimpleNamespace

from saga_overlay.backend import OpenOptions, Upload
from saga_overlay_backends.fsspec._backend import FsspecBackend
from saga_overlay_backends.fsspec._drivers.base import BucketDriver
from saga_overlay_backends.fsspec._remote import Remote
from tests.simulation.bucket import LARGE, Bucket
from tests.simulation.kernel import Process, World
from tests.simulation.network import Network


def connect(network, root, memory):
    """``memory`` is from :func:`probed`. If it is empty the server is probed, which blocks."""
    driver = SimulatedDriver(network, root, memory)
    return FsspecBackend(
        Remote(driver, f"sim://{root}", str, network.lease), OpenOptions(lease=network.lease)
    )


@functools.cache
def probed(dialect):
    """What a process remembers once the real probe has run against a kind of server."""
    world, memory = World(0), {}
    network = Network(world, Bucket(world, dialect), lease=1.0)
    world.at(0, Process(world, "probe"), world.spawn, lambda: connect(network, "A", memory))
    world.run()
    assert memory and not world.crashes, world.crashes
    return memory


class SimulatedDriver(BucketDriver):
    joinable = LARGE
    server = "simulation"

    def __init__(self, network, root, memory):
        super().__init__(SimpleNamespace(_saga_memory=memory), f"bucket/{root}")
        self.send, self.store = network.send, network.bucket
        self.deletable = self.store.dialect.deletable
        self.copyable = 4 * LARGE if self.store.dialect.copies else 0
        self._network = network

    def head(self, key):
        key = self.prefix + key
        return self.send("HEAD", key, lambda: self.store.head(key))

    def get(self, key, start, end):
        key = self.prefix + key
        return self.send("GET", key, lambda: self.store.get(key, start, end))

    def page(self, prefix, most, token, skip):
        prefix = self.prefix + prefix
        keys, token = self.send("LIST", prefix, lambda: self.store.page(prefix, most, token))
        return {key.removeprefix(self.prefix): stat for key, stat in keys.items()}, token

    def put(self, key, data, attributes, expect, scratch):
        key = self.prefix + key
        return self.send("PUT", key, lambda: self.store.put(key, data, attributes, expect))

    def copy(self, source, stat, key, attributes):
        source, key = self.prefix + source, self.prefix + key
        return self.send("COPY", key, lambda: self.store.copy(source, stat.version, key))

    def publish_copy(self, source, stat, key, attributes, expect):
        source, key = self.prefix + source, self.prefix + key
        self._network.copies += "/.saga/" not in key
        copy = self.store.publish_copy
        return self.send("PUT", key, lambda: copy(source, stat.version, key, attributes, expect))

    def delete(self, key, expect):
        key = self.prefix + key
        self.send("DELETE", key, lambda: self.store.delete(key, expect))

    def delete_all(self, keys):
        keys = [self.prefix + key for key in keys]
        self.send(
            "DELETE", " ".join(keys), *[functools.partial(self.store.delete, k) for k in keys]
        )

    def start(self, key, attributes, scratch):
        key = self.prefix + key
        return _Upload(self, key, self.send("START", key, lambda: self.store.start(attributes)))

    def abandon(self, key, token):
        self.send("ABANDON", self.prefix + key, lambda: self.store.abandon(token))


class _Upload(Upload):
    def __init__(self, driver, key, token):
        self._send, self._store, self._prefix = driver.send, driver.store, driver.prefix
        self._key, self.token = key, token

    def borrow(self, source, stat, more):
        self.borrowed = stat.size
        copy = functools.partial(
            self._store.borrow, self.token, self._prefix + source, stat.version
        )
        return [lambda: self._send("PART", self._key, copy)]

    def add(self, index, data):
        self._send("PART", self._key, lambda: self._store.add(self.token, index, data))

    def complete(self, expect):
        return self._send(
            "PUT", self._key, lambda: self._store.complete(self.token, self._key, expect)
        )
