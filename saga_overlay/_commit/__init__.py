"""Takes a transaction through the protocol: claims, publishing and the decision."""
