"""One request at a time, in the dialect of one kind of storage. Nothing here retries."""
