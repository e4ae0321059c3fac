"""Which records of different ranks stand for each other: collectives, messages, compilations and digests."""
