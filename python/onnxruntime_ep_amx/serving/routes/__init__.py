"""The requests and replies of each API that the server speaks."""
