"""The Feedline service and engine. Nothing here is public: use the `feedline` package or the command line."""
