"""One rank's part of the cache's further tiers: host memory, and the store on disk.

The engine decides what moves and when, in `engine/cache/offload.py`. Here are the bytes.
"""
