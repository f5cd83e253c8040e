"""From a user's files to B-scans."""
