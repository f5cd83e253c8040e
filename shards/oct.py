#!/usr/bin/env python3
"""The same as `dist-ad shard oct`."""

from dist_ad.cli import main

if __name__ == "__main__":
    main("shard", "oct")
