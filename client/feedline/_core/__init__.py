"""Rules that the client and the server share. Nothing here does any I/O."""
