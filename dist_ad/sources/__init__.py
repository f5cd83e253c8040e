"""What a user's folders and manifests say, whatever the modality."""
