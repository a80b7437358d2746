from common.runtime import process

process.run("prefill_worker.service")
