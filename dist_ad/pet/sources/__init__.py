"""From a user's files to scans."""
