"""Images, as `text/` is for texts."""
