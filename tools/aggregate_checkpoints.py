#!/usr/bin/env python3
"""The same as `dist-ad aggregate`."""

from dist_ad.cli import main

if __name__ == "__main__":
    main("aggregate")
