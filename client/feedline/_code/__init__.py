"""Users' Python on its way to a worker, and its results on their way back. Nothing here unpickles."""
