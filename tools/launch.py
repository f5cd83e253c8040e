#!/usr/bin/env python3
"""The same as `dist-ad launch`."""

from dist_ad.cli import main

if __name__ == "__main__":
    main("launch")
