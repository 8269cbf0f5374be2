"""How long the client waits, in seconds. Read each as `timing.NAME` on use, so tests can patch it."""

# The default timeout. Kubernetes takes over five minutes to give up a lost node, and then starts its pods elsewhere.
TIMEOUT = 600.0
# How long an address that may be mistyped is tried. That is enough for a service that is just starting.
FIRST_CONTACT = 3.0
# A batch is late after this long, unless its worker always takes longer.
LATE_BATCH = 2.0
# Nothing is known of the time that a worker's first batch takes, or its loading of a version. Compiling does not count.
LATE_FIRST_BATCH = 30.0
# A frozen worker is noticed after the sum of these two.
PING_INTERVAL = 2.0
PING_TIMEOUT = 5.0
CONNECT_TIMEOUT = 4.0
# How often the control plane is asked for its workers, and how long it may take while the last list would do.
WORKER_LIST_INTERVAL = 2.0
WORKER_LIST_TIMEOUT = 2.0
# How long a control plane that has restarted may take to hear from all workers again.
WORKER_LIST_CATCH_UP = 10.0
# How long a loader at first passes over a worker that has failed it.
RETRY_WORKER = 10.0
# How often the control plane is told which versions this process holds.
HOLD_INTERVAL = 30.0
# When a wait for a worker that says nothing is logged, and how often any wait is logged again.
LOG_SILENCE = 15.0
LOG_WAIT = 60.0
