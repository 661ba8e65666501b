"""An fsspec filesystem over a transaction, a draft or a store, for libraries that take one."""

from saga_overlay.fsspec._filesystem import SagaFileSystem

__all__ = ["SagaFileSystem"]
