"""The ranks of a worker. A leader plans, and every rank runs each plan, with or without rows."""
