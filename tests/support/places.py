"""A store on disk or on S3 that several processes can open."""

from saga_overlay import sync
from tests.support.trees import Disk


class Place:
    def __init__(self, storage):
        self.storage, self.fill, self.files = storage, storage.fill, storage.files
        self.is_disk = isinstance(storage, Disk)
        self.target = storage.root if self.is_disk else storage.url
        self.options = {} if self.is_disk else {"storage_options": storage.options, "lease": 2}
        self.flags = [] if self.is_disk else storage.flags()

    def open(self, target=None, **options):
        return sync.open_store(target or self.target, **self.options | options)

    def private(self):
        """The names of the files that drafts and keys have."""
        if not self.is_disk:
            return self.storage.state("private")
        return [str(p) for p in self.target.glob(".saga/private/**/*") if p.is_file()]
