import sys

from common.runtime import process

# transformers imports torch wherever it finds it, which would cost the router seconds and hundreds of megabytes.
sys.modules["torch"] = None  # type: ignore[assignment]
process.run("router.service", serves_before_ready=True)
