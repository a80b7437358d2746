from common import process

process.run("prefill_worker.service")
