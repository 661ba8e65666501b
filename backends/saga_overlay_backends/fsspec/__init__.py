"""A root in any fsspec filesystem, with conditional requests on S3, Azure and GCS."""

from saga_overlay_backends.fsspec._targets import open_backend

__all__ = ["open_backend"]
