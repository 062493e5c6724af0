"""Lockstep against its peers: on the same work, in turns, once their results agree."""
