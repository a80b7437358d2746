"""Workers on Ray. Ray reads its variables as it is imported, so only `connection` may import it first."""
